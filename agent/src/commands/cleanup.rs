//! `nodeweir cleanup`: removes what nodeweir keeps on a node.

use anyhow::{Result, ensure};
use nodeweir_cni::store::Store;
use nodeweir_kernel::kube_proxy_leftovers::ipvs_mode::{self, Connections};
use nodeweir_kernel::{Nftables, bpf, kube_proxy_leftovers};
use nodeweir_model::Family;

use super::client::{Output, aligned};
use crate::declaration::{Cleanup, CleanupReport, Feature, Occasion};
use crate::options::{Flags, Folders, NodeAccess};
use crate::runtime::{net, presence};

#[derive(Debug, clap::Args)]
#[command(after_help = "It refuses while an agent runs. deploy/cleanup.yaml runs it on every node.

Examples:
  nodeweir cleanup
  nodeweir cleanup --kubeconfig /etc/kubernetes/kubelet.conf
  nodeweir cleanup --leases --output json")]
pub struct Arguments {
    /// Also take live pods off the network, and delete their leases
    #[arg(long)]
    leases: bool,
    #[command(flatten)]
    folders: Folders,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: NodeAccess,
}

/// What becomes of the pods that still run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LivePods {
    Keep,
    Unplug,
}

pub fn run(Arguments { leases, folders, output, access }: Arguments, features: &[Box<dyn Feature>]) -> Result<()> {
    let live_pods = if leases { LivePods::Unplug } else { LivePods::Keep };
    clean(&Flags::with(folders, access), live_pods, output, features, |_| ())
}

/// `agent --cleanup`, which also does what kube-proxy's flag does.
pub fn run_as_kube_proxy(flags: &Flags, features: &[Box<dyn Feature>]) -> Result<()> {
    clean(flags, LivePods::Keep, Output::default(), features, |cleanup| {
        for family in Family::ALL {
            let tables = kube_proxy_leftovers::remove(cleanup.nftables, family);
            cleanup.step(|| Ok(tables?.into_iter().map(|table| format!("kube-proxy's rules in {table}"))));
        }
        cleanup.step(|| {
            let was_present = ipvs_mode::is_present()?;
            ipvs_mode::remove(cleanup.nftables, Connections::Cut)?;
            Ok(was_present.then(|| format!("kube-proxy's virtual servers, ipsets and {}", ipvs_mode::LINK)))
        });
    })
}

fn clean(
    flags: &Flags,
    live_pods: LivePods,
    output: Output,
    features: &[Box<dyn Feature>],
    more: fn(&mut Cleanup),
) -> Result<()> {
    let folders = &flags.folders;
    let nftables = &Nftables::open()?;
    let agent_runs: bool = net::is_served(&nodeweir_cni::agent::socket_path(&folders.state_dir))
        || features.iter().any(|feature| presence::runs(feature.declaration().name));
    ensure!(!agent_runs, "an agent runs on this node, and would put everything back; stop it first");
    let mut cleanup = Cleanup::new(flags, nftables, Occasion::Uninstall);
    for feature in features {
        feature.clean_up(&mut cleanup);
        feature.declaration().remove_from_kernel(&mut cleanup);
        if let Some(marker) = feature.declaration().marker(&folders.state_dir) {
            cleanup.file(marker);
        }
    }
    more(&mut cleanup);
    cleanup.step(|| Ok(bpf::unmount(&folders.bpf_dir).map(|()| None)?));
    remove_leases(&mut cleanup, live_pods);
    cleanup.file(nodeweir_cni::agent::socket_path(&folders.state_dir));
    output.print(&cleanup.report, text)?;
    ensure!(cleanup.report.failed.is_empty(), "some of it could not be removed");
    Ok(())
}

/// The database stays for as long as it has the lease of a live pod.
fn remove_leases(cleanup: &mut Cleanup, live_pods: LivePods) {
    let state_dir = &cleanup.folders.state_dir;
    let mut remaining = None;
    cleanup.netlink_step(|netlink| {
        let unplugged = if live_pods == LivePods::Unplug { nodeweir_cni::unplug_all(netlink)? } else { Vec::new() };
        let store = state_dir.join("leases.db").exists().then(|| Store::open(state_dir, netlink)).transpose()?;
        remaining =
            Some(store.map_or(Ok(Vec::new()), |mut store| store.reclaim(netlink).and_then(|()| store.leases()))?);
        Ok(unplugged.into_iter().map(|link| format!("link {link}")).collect())
    });
    let Some(leases) = remaining else { return };
    cleanup
        .report
        .kept
        .extend(leases.iter().map(|it| format!("lease {} of a live pod, on link {}", it.address, it.link)));
    if leases.is_empty() {
        for extension in ["db", "db-wal", "db.damaged", "db.damaged-wal"] {
            cleanup.file(state_dir.join("leases").with_extension(extension));
        }
    }
}

fn text(CleanupReport { removed, kept, failed }: &CleanupReport) -> String {
    let rows = [("removed", removed), ("kept", kept), ("FAILED", failed)].into_iter();
    let text = aligned(0, rows.flat_map(|(verb, all)| all.iter().map(move |it| [verb.into(), it.clone()])));
    if text.is_empty() { "Nothing of nodeweir's is on this node.\n".into() } else { text }
}
