//! `nodeweir cleanup`: removes what nodeweir keeps on a node.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nodeweir_cni::store::Store;
use nodeweir_kernel::{Nftables, STANDBY_TABLES, TABLES, bpf, rivals};
use nodeweir_link::Netlink;
use nodeweir_model::Family;
use serde::Serialize;

use super::{Place, aligned};
use crate::options::{DEFAULT_BPF_DIR, DEFAULT_CNI_BIN_DIR, DEFAULT_CNI_CONF_DIR, Flags};
use crate::pod_network::{self, install};
use crate::switches::Switch;
use crate::{dns, dra, presence};

#[derive(Debug, clap::Args)]
#[command(after_help = "It refuses while an agent runs. deploy/cleanup.yaml runs it on every node.

Examples:
  nodeweir cleanup
  nodeweir cleanup --leases --output json")]
pub struct Arguments {
    /// Also take live pods off the network, and delete their leases
    #[arg(long)]
    leases: bool,
    /// As given to the agent
    #[arg(long, value_name = "DIR", default_value = DEFAULT_BPF_DIR)]
    bpf_dir: PathBuf,
    /// As given to the agent
    #[arg(long, value_name = "DIR", default_value = DEFAULT_CNI_CONF_DIR)]
    cni_conf_dir: PathBuf,
    /// As given to the agent
    #[arg(long, value_name = "DIR", default_value = DEFAULT_CNI_BIN_DIR)]
    cni_bin_dir: PathBuf,
    #[command(flatten)]
    place: Place,
}

#[derive(Default, Serialize)]
struct Report {
    removed: Vec<String>,
    kept: Vec<String>,
    failed: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    clean(arguments, false)
}

/// `agent --cleanup`, which also does what kube-proxy's flag does.
pub fn run_as_kube_proxy(flags: &Flags) -> Result<()> {
    let (cni_conf_dir, cni_bin_dir) = (flags.pod_network.cni_conf_dir.clone(), flags.pod_network.cni_bin_dir.clone());
    let place = Place { state_dir: flags.state_dir.clone(), output: Default::default() };
    clean(&Arguments { leases: false, bpf_dir: flags.bpf_dir.clone(), cni_conf_dir, cni_bin_dir, place }, true)
}

fn clean(arguments: &Arguments, kube_proxy_too: bool) -> Result<()> {
    ensure!(!presence::agent_runs(), "an agent runs on this node, and would put everything back; stop it first");
    let (nftables, mut netlink, mut report) = (Nftables::open()?, Netlink::open()?, Report::default());
    let state_dir = &arguments.place.state_dir;
    // One failure does not stop the rest. The configuration goes first, so that no new pod gets our network.
    let outcomes = [
        files([arguments.cni_conf_dir.join(install::CONFLIST), arguments.cni_bin_dir.join(nodeweir_cni::NAME)]),
        dra::return_all(state_dir, &arguments.bpf_dir),
        programs(&mut netlink, &arguments.bpf_dir),
        tables(&nftables, kube_proxy_too),
        network(&mut netlink),
        leases(&mut netlink, state_dir, arguments.leases, &mut report.kept),
        files(Switch::ALL.map(|switch| switch.marker(state_dir))),
        files([nodeweir_cni::agent::socket_path(state_dir)]),
    ];
    for outcome in outcomes {
        match outcome {
            Ok(removed) => report.removed.extend(removed),
            Err(error) => report.failed.push(format!("{error:#}")),
        }
    }
    arguments.place.output.print(&report, text)?;
    ensure!(report.failed.is_empty(), "some of it could not be removed");
    Ok(())
}

fn files(paths: impl IntoIterator<Item = PathBuf>) -> Result<Vec<String>> {
    let remove = |path: PathBuf| match fs::remove_file(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        outcome => Some(
            outcome
                .map(|()| format!("file {}", path.display()))
                .with_context(|| format!("cannot remove {}", path.display())),
        ),
    };
    paths.into_iter().filter_map(remove).collect()
}

fn programs(netlink: &mut Netlink, bpf_dir: &Path) -> Result<Vec<String>> {
    dns::detach(netlink)?;
    Ok(Vec::from_iter(bpf::remove_pins(bpf_dir)?.then(|| format!("eBPF pins under {}", bpf_dir.display()))))
}

fn tables(nftables: &Nftables, kube_proxy_too: bool) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for family in Family::ALL {
        for table in TABLES.into_iter().chain(STANDBY_TABLES) {
            removed.extend(nftables.remove(family, table)?.then(|| format!("nftables table {table} ({family})")));
        }
        if kube_proxy_too {
            removed.extend(
                rivals::kube_proxy(nftables, family, true)?
                    .iter()
                    .map(|place| format!("kube-proxy's rules in {place}")),
            );
        }
    }
    Ok(removed)
}

fn network(netlink: &mut Netlink) -> Result<Vec<String>> {
    let mut removed: Vec<_> =
        netlink.delete_passive_addresses()?.iter().map(|it| format!("address {}", it.net.addr())).collect();
    for route in netlink.routes()?.into_iter().filter(|route| route.protocol == pod_network::ROUTE_PROTOCOL) {
        netlink.delete_route(route)?;
        removed.push(format!("route to {}", route.destination));
    }
    for name in Family::ALL.map(pod_network::tunnel_name) {
        removed.extend(netlink.link(&name)?.map(|_| format!("link {name}")));
        netlink.delete_link(&name)?;
    }
    Ok(removed)
}

fn leases(netlink: &mut Netlink, state_dir: &Path, of_live_pods: bool, kept: &mut Vec<String>) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    if of_live_pods {
        removed.extend(nodeweir_cni::unplug_all(netlink)?.into_iter().map(|link| format!("link {link}")));
    }
    if state_dir.join("leases.db").exists() {
        let mut store = Store::open(state_dir, netlink)?;
        store.reclaim(netlink)?;
        kept.extend(
            store
                .leases()?
                .into_iter()
                .map(|lease| format!("lease {} of a live pod, on link {}", lease.address, lease.link)),
        );
    }
    if kept.is_empty() {
        removed.extend(files(
            ["db", "db-wal", "db.damaged", "db.damaged-wal"].map(|it| state_dir.join("leases").with_extension(it)),
        )?);
    }
    Ok(removed)
}

fn text(Report { removed, kept, failed }: &Report) -> String {
    let rows = [("removed", removed), ("kept", kept), ("FAILED", failed)].into_iter();
    let text = aligned(0, rows.flat_map(|(verb, all)| all.iter().map(move |it| [verb.into(), it.clone()])));
    if text.is_empty() { "Nothing of nodeweir's is on this node.\n".into() } else { text }
}
