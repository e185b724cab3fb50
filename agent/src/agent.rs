//! The life of `nodeweir agent`, from its settings to its exit.

use std::path::Path;
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nodeweir_kernel::Nftables;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use crate::api::Api;
use crate::commands::cleanup;
use crate::observe::{self, Health, Metrics};
use crate::options::{Flags, Loaded, Options};
use crate::{features, host, presence, switches};

/// What the features share.
pub struct Agent {
    pub options: Options,
    pub api: Api,
    pub nftables: Nftables,
    pub health: Health,
    pub metrics: Metrics,
    pub runtime: tokio::runtime::Handle,
}

impl Agent {
    pub fn repairing(&self, table: &'static str) {
        warn!(table, "another program may have changed our nftables table; writing it again");
        self.metrics.repairing(table);
    }
}

pub fn main(flags: Flags) -> ExitCode {
    // A worker that died would leave the agent looking healthy, so it takes the process with it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(2);
    }));
    run(flags).inspect_err(|error| error!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(flags: Flags) -> Result<()> {
    let loaded = flags.configuration();
    let logging = loaded.as_ref().map(|loaded| loaded.configuration.logging).unwrap_or_default();
    observe::start_logging(flags.logging_format.unwrap_or(logging.format), logging.verbosity);
    let Loaded { configuration, unknown_fields } = loaded?;
    for field in unknown_fields {
        warn!(?field, "ignoring an unknown field in the configuration file");
    }
    if let Some(scheduler) = &configuration.ipvs.scheduler {
        warn!(?scheduler, "ignoring the IPVS scheduler: endpoints are chosen at random");
    }
    let options = Options::new(flags, configuration)?;
    if let Some(path) = &options.flags.write_config_to {
        let text = serde_saphyr::to_string(&options.configuration)?;
        return std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()));
    }
    if options.flags.cleanup {
        return cleanup::run_as_kube_proxy(&options.flags);
    }
    let nftables = Nftables::open()?;
    if options.flags.init_only {
        return host::prepare(&options);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(options, nftables));
    // A name lookup in progress must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn serve(options: Options, nftables: Nftables) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    info!(version = env!("CARGO_PKG_VERSION"), node = options.node_name, "starting");
    tokio::select! {
        claimed = presence::claim(&options.flags) => claimed?,
        () = &mut stop => return Ok(()),
    }
    host::prepare(&options)?;
    let _markers = switches::apply(&options.flags, &nftables);
    if options.flags.wants_table_locks() && !nftables.lock_tables() {
        info!("this kernel cannot lock a table, so after a flush of the ruleset pods are open until the repair");
    }
    let agent = Arc::new(Agent {
        api: Api::connect(&options).await?,
        health: Health::new(2 * options.sync_period),
        metrics: Metrics::new(),
        runtime: tokio::runtime::Handle::current(),
        nftables,
        options,
    });
    observe::serve(&agent)?;
    let (features, failure) = features::start(&agent)?;
    agent.api.announce_start();
    tokio::select! {
        () = stop => {}
        error = failure => return Err(error),
        path = changed(agent.options.flags.config.as_deref()) => bail!("{} changed; exiting to be restarted with it", path.display()),
    }
    if let Some(dra) = &features.dra {
        dra.wind_down().await;
    }
    info!("exiting; the rules stay in place");
    Ok(())
}

/// Polled, since a ConfigMap's file changes through a swap of links that lead to it.
async fn changed(path: Option<&Path>) -> &Path {
    let Some(path) = path else { return std::future::pending().await };
    let content = || std::fs::read(path).ok();
    let first = content();
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if content() != first {
            return path;
        }
    }
}
