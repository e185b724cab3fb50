//! The life of `nodeweir agent`, from its settings to its exit.

mod control;
mod host;
mod launcher;
mod switches;

use std::path::Path;
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nodeweir_kernel::Nftables;
use nodeweir_link::Events;
use tokio::sync::mpsc;
use tracing::{error, info, warn};

use self::control::Control;
use self::launcher::Launcher;
use crate::commands::cleanup;
use crate::declaration::{Feature, agree_on_facts, firewall};
use crate::flows;
use crate::options::{Flags, Loaded, Options};
use crate::runtime::firewall::Openings;
use crate::runtime::routes::Routes;
use crate::runtime::{Runtime, allocator, logging, presence, process, threads};
use crate::sources::api::{Api, Update, queries};
use crate::sources::{Facts, Sources};

pub fn main(flags: Flags, features: Arc<[Box<dyn Feature>]>) -> ExitCode {
    allocator::tune();
    threads::exit_on_panic();
    run(flags, features).inspect_err(|error| error!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(flags: Flags, features: Arc<[Box<dyn Feature>]>) -> Result<()> {
    let loaded = flags.configuration();
    let logging = loaded.as_ref().map(|loaded| loaded.configuration.logging).unwrap_or_default();
    logging::start(flags.logging_format.unwrap_or(logging.format), logging.verbosity);
    let Loaded { configuration, unknown_fields } = loaded?;
    for field in unknown_fields {
        warn!(?field, "ignoring an unknown field in the configuration file");
    }
    if let (Some(scheduler), Err(cause)) = (&configuration.ipvs.scheduler, configuration.scheduler()) {
        warn!(?scheduler, "ignoring the IPVS scheduler, as {cause}; the default scheduler is random");
    }
    let options = Options::new(flags, configuration)?;
    let facts = agree_on_facts(&features, &options)?;
    if let Some(path) = &options.flags.write_config_to {
        let text = serde_saphyr::to_string(&options.configuration)?;
        return std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()));
    }
    if options.flags.cleanup {
        return cleanup::run_as_kube_proxy(&options.flags, &features);
    }
    let nftables = Nftables::open()?;
    if options.flags.init_only {
        return prepare_node(&options, &features, &nftables);
    }
    process::block_on(serve(options.into(), features, facts, nftables))
}

async fn serve(
    options: Arc<Options>,
    features: Arc<[Box<dyn Feature>]>,
    facts: Facts,
    nftables: Nftables,
) -> Result<()> {
    let mut stop = pin!(process::stop_signal()?);
    info!(version = env!("CARGO_PKG_VERSION"), node = options.node_name, "starting");
    let flags = &options.flags;
    let enabled: Vec<_> = features.iter().filter(|feature| feature.is_on(flags)).map(|it| it.declaration()).collect();
    let names: Vec<&str> = enabled.iter().map(|feature| feature.name).collect();
    tokio::select! {
        () = presence::claim(&names) => {}
        () = &mut stop => return Ok(()),
    }
    prepare_node(&options, &features, &nftables)?;
    let _markers = switches::apply(&features, flags, &nftables);
    if enabled.iter().any(|feature| feature.locks_tables(flags)) && !nftables.lock_tables() {
        info!("this kernel cannot lock a table, so after a flush of the ruleset pods lose packets until the repair");
    }

    let api = Api::connect(&options).await?;
    let mut runtime = Runtime::new(nftables, options.sync_period);
    if enabled.iter().any(|feature| !feature.openings.is_empty()) {
        let openings = if options.opens_firewall { Openings::Written } else { Openings::LeftToOperator };
        runtime = runtime.with_firewall(openings)?;
        firewall::watch::start(options.clone(), facts.clone(), &runtime)?;
    }
    runtime.metrics.on_scrape(host::conntrack_samples);
    let Runtime { health, proxy_health, metrics, .. } = &runtime;
    Routes::new(options.clone(), health.clone(), proxy_health.clone(), metrics.clone()).serve()?;
    let table_events = runtime.monitor_tables()?;
    // Subscribed before anything reads the kernel's links, so that no change falls in between.
    let link_events = Events::open()?;
    let sources = Sources::new(api.clone(), facts, &options, &runtime)?;
    let launcher = Launcher::new(options.clone(), features.clone(), runtime.clone(), sources.clone());
    launcher.start_all()?;
    let proxy_health = proxy_health.clone();
    sources.subscribe(queries::own_node(&options.node_name), move |update| {
        if let Update::Set(_, node) = update {
            proxy_health.set_eligible(node.is_some_and(|node| !node.leaving));
        }
    });
    api.events.starting(&options.node_name);
    let drops = enabled.iter().filter_map(|feature| feature.drops).collect();
    let journal = flows::start(&options, &runtime, drops, launcher.running.clone(), sources.address_resolver())?;
    let control = Control {
        options: options.clone(),
        features,
        running: launcher.running.clone(),
        sources: sources.clone(),
        journal,
        health: health.clone(),
        firewall: runtime.firewall.clone(),
    };
    control.start();
    sources.start_watches();
    tokio::spawn(sources.clone().check_server());

    let (table_events_failed, mut failures) = mpsc::unbounded_channel::<anyhow::Error>();
    let link_events_failed = table_events_failed.clone();
    threads::spawn("table-events", move || drop(table_events_failed.send(table_events.run().into())))?;
    threads::spawn("link-events", move || {
        drop(link_events_failed.send(sources.deliver_link_events(link_events).into()))
    })?;
    let outcome = tokio::select! {
        () = stop => Ok(()),
        never = launcher.keep_retrying() => match never {},
        Some(error) = failures.recv() => Err(error),
        path = changed(flags.config.as_deref()) => {
            Err(anyhow!("{} changed; exiting to be restarted with it", path.display()))
        }
    };
    launcher.stop_all().await;
    outcome.inspect(|()| info!("exiting; the rules stay in place"))
}

fn prepare_node(options: &Options, features: &[Box<dyn Feature>], nftables: &Nftables) -> Result<()> {
    host::prepare(options)?;
    for feature in features {
        if let Err(error) = feature.prepare_node(options, nftables) {
            warn!(feature = feature.declaration().name, "{error:#}");
        }
    }
    Ok(())
}

/// Polls the file, because the kubelet updates a mounted ConfigMap by swapping symlinks.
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
