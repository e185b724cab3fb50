//! `nodeweir controller`: gives LoadBalancer Services their addresses. No packet depends on it.

mod allocation;
mod leadership;
mod metrics;
mod objects;
mod pacing;
mod view;
mod writes;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use tracing::{error, info};

use self::leadership::Leadership;
use self::view::View;
use crate::options::LogFormat;
use crate::runtime::{logging, process, threads};
use crate::sources::api::{Api, configuration};

#[derive(Debug, clap::Args)]
#[command(after_help = "Any number may run, and one of them leads.

Example:
  nodeweir controller --kubeconfig /etc/kubernetes/admin.conf")]
pub struct Arguments {
    /// Credentials for the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The namespace of the Lease by which the controllers elect their leader
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    lease_namespace: String,
    /// Serve /metrics and /livez here [default: nowhere]
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics_bind_address: Option<SocketAddr>,
    /// 4 logs each round, 6 the libraries too
    #[arg(short = 'v', long = "v", value_name = "LEVEL", default_value_t = 0)]
    verbosity: u32,
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    logging_format: LogFormat,
}

pub fn main(arguments: Arguments) -> ExitCode {
    threads::exit_on_panic();
    logging::start(arguments.logging_format, arguments.verbosity);
    let outcome = process::block_on(serve(arguments));
    outcome.inspect_err(|error| error!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn serve(arguments: Arguments) -> Result<()> {
    let stop = process::stop_signal()?;
    let host = nix::unistd::gethostname().context("cannot read the host name")?.to_string_lossy().into_owned();
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let kubeconfig = arguments.kubeconfig.as_deref();
    let api = Api::open(configuration::of_ordinary_pod(kubeconfig).await?, kubeconfig, &host)?;
    let view = View::watch(&api);
    let leadership = Leadership::new(&api, &arguments.lease_namespace, &host);
    if let Some(address) = arguments.metrics_bind_address {
        metrics::serve(address, view.clone(), leadership.clone())?;
    }
    tokio::select! {
        never = leadership.keep_campaigning() => match never {},
        never = allocation::keep_allocating(&api, &view, &leadership) => match never {},
        () = stop => {}
    }
    leadership.resign().await;
    info!("exiting; the addresses stay as they are");
    Ok(())
}
