//! The command line, which also accepts kube-proxy's arguments.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::commands::client::Output;
use crate::commands::{cleanup, doctor, explain, find_api_server, flows, status};
use crate::controller;
use crate::features::Features;
use crate::options::Flags;

/// A Kubernetes node dataplane: pod network, Services, node-local DNS, secondary NICs and NetworkPolicy
#[derive(Parser)]
#[command(name = "nodeweir", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run on a node. Takes kube-proxy's flags; with no others it is only a Service proxy.
    Agent {
        #[command(flatten)]
        features: Features,
        #[command(flatten)]
        flags: Box<Flags>,
    },
    /// Give LoadBalancer Services their addresses, from the cluster's AddressPools
    Controller(controller::Arguments),
    /// Show each feature's state, and the node's leases, routes, DNS path and claimed NICs
    Status(status::Arguments),
    /// Show where connections to a Service or an address go, and why
    Explain(explain::Arguments),
    /// Show what the node has dropped, refused and allowed, one flow a line
    Flows(flows::Arguments),
    /// Check the node for what breaks traffic, and say how to fix it
    Doctor {
        #[command(flatten)]
        features: Features,
        #[command(flatten)]
        arguments: Box<doctor::Arguments>,
    },
    /// Remove what nodeweir keeps on this node
    Cleanup(cleanup::Arguments),
    /// Print this program's version
    Version(Output),
    /// Print a script that completes commands and flags, as in `source <(nodeweir completion bash)`
    Completion { shell: Shell },
    /// Save the API server's address from the kubelet's kubeconfig, for the agent in the same pod
    #[command(hide = true)]
    FindApiServer(find_api_server::Arguments),
    /// Wait until the node has these addresses, for the DNS cache in the same pod
    #[command(hide = true)]
    AwaitAddresses { addresses: Vec<IpAddr> },
    /// Wait for a signal. The image has no other program that could keep the clean-up's pod alive.
    #[command(hide = true)]
    Pause,
}

pub fn parse(arguments: impl Iterator<Item = OsString>) -> Command {
    let mut arguments: Vec<_> = arguments.map(dashed).collect();
    if arguments.first().is_some_and(|program| Path::new(program).ends_with("kube-proxy")) {
        arguments.insert(1, "agent".into());
    }
    Cli::parse_from(arguments).command
}

pub fn completion(shell: Shell) -> Result<String> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "nodeweir", &mut script);
    Ok(String::from_utf8(script)?)
}

/// Kubernetes components accept `--log_dir` for `--log-dir`, so we do too.
fn dashed(argument: OsString) -> OsString {
    let Some(flag) = argument.to_str().filter(|text| text.starts_with("--")) else { return argument };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    (name.replace('_', "-") + value).into()
}

#[test]
fn under_kube_proxys_name_it_is_the_agent_and_takes_underscores() {
    let command = parse(["/usr/bin/kube-proxy", "--hostname_override=node_1"].into_iter().map(Into::into));
    assert!(matches!(command, Command::Agent { flags, .. } if flags.hostname_override.as_deref() == Some("node_1")));
}
