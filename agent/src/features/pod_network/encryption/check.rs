//! `doctor`'s check `encryption`. A blocked port is for the check `reachability` to find.

use anyhow::Result;
use nodeweir_link::wireguard::WireGuard;
use nodeweir_model::pod_network::Encryption;

use super::protection::ProtectionState as State;
use super::report::{self, PeerStatus};
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::features::pod_network::observations::Observed;

/// The most Nodes that a finding names.
const SHOWN: usize = 6;

pub fn assess(encryption: Encryption, observed: &Observed) -> Result<Assessment> {
    if encryption == Encryption::None {
        return without_encryption(observed);
    }
    if WireGuard::open()?.is_none() {
        return fault(
            "the kernel module wireguard is missing, so pods' traffic to Nodes that encrypt is dropped".into(),
            "install the kernel's extra modules and run `modprobe wireguard` on the node, or boot a kernel that has it",
        );
    }
    if observed.plan.is_none() {
        return ok("the kernel has WireGuard");
    }
    if let Some(problem) = &observed.link_problem {
        return fault(
            problem.clone(),
            "if another program has the port, give every node another --wireguard-port (the chart's \
             podNetwork.wireguardPort)",
        );
    }
    if let Some(problem) = &observed.publishing_problem {
        return fault(problem.clone(), "let the agent patch nodes/status, with the token of its own pod");
    }
    let peers = report::peers(observed.plan.as_deref())?;
    let dropped = in_state(&peers, State::Dropped);
    let clear = in_state(&peers, State::Clear);
    if !dropped.is_empty() {
        let names = || dropped.iter().map(|peer| peer.node.as_str());
        let down = observed.nodes.as_ref().map(|nodes| nodes.down_among(names())).unwrap_or_default();
        let grade = if names().all(|name| down.contains(name)) { warning } else { fault };
        grade(
            format!("pods' traffic is dropped for {}", listed(&dropped)),
            "run `doctor` on that Node; if it runs no agent, annotate it with nodeweir.io/settings=encryption=none",
        )
    } else if !clear.is_empty() {
        warning(
            format!("pods' traffic is in the clear for {}", listed(&clear)),
            "give every node --encryption=wireguard (the chart's podNetwork.encryption)",
        )
    } else {
        ok(format!("pods' traffic to all {} other Nodes is encrypted", peers.len()))
    }
}

fn without_encryption(observed: &Observed) -> Result<Assessment> {
    match observed.all_nodes().iter().find(|named| named.object.peer.encryption_state.encrypts()) {
        None => ok("off, since the agent runs without --encryption"),
        Some(node) => warning(
            format!("Node {} encrypts, but all of this node's traffic is in the clear", node.name),
            "give every node the same --encryption (the chart's podNetwork.encryption)",
        ),
    }
}

fn in_state(peers: &[PeerStatus], state: State) -> Vec<&PeerStatus> {
    peers.iter().filter(|peer| peer.protection.state == state).collect()
}

fn listed(peers: &[&PeerStatus]) -> String {
    let phrase =
        |it: &&PeerStatus| format!("Node {} ({})", it.node, it.protection.reason.as_deref().unwrap_or_default());
    let more = (peers.len() > SHOWN).then(|| format!("and {} more", peers.len() - SHOWN));
    Vec::from_iter(peers.iter().take(SHOWN).map(phrase).chain(more)).join(", ")
}
