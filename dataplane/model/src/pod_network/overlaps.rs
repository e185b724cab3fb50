//! Decides who gives way when a Node's address lies in a pod range.
//!
//! The range may be wrong, and its route would then cut this node off from that Node. Or the address may really be a
//! pod's, as a virtual kubelet's is. Either way, the Node that is likelier to be odd loses, and no other.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::network::Network;
use super::peers::Peer;

pub(super) struct Overlaps {
    /// The ranges that get no route, each with an address that prevails over it.
    pub refused: BTreeMap<IpNet, IpAddr>,
    /// The Nodes' addresses that are taken for pods'.
    pub of_pods: BTreeSet<IpAddr>,
}

/// A Node with pods comes before one without, then one that has had an agent, and then the older.
fn standing(peer: &Peer) -> impl Ord {
    (!peer.pod_ranges.is_empty(), peer.on_link.is_some(), Reverse(peer.created))
}

fn has_run_pods(peer: &Peer) -> bool {
    !peer.pod_ranges.is_empty() && peer.on_link.is_some()
}

impl Overlaps {
    /// `owners` has the ranges of other Nodes to which there is a path.
    pub fn find(
        own: &Peer,
        nodes: &BTreeMap<String, Peer>,
        owners: &BTreeMap<IpNet, &Peer>,
        present: &Network,
    ) -> Self {
        let mut holders = BTreeMap::<IpAddr, Vec<&Peer>>::new();
        for peer in nodes.values() {
            peer.addresses.iter().for_each(|&ip| holders.entry(ip).or_default().push(peer));
        }
        let within = |range: &IpNet| holders.range(range.network()..=range.broadcast());

        let mut refused = BTreeMap::new();
        for (range, owner) in owners {
            let is_guarded = present.guards.contains_key(range);
            // No other Node can take away a route that is in use, unless no agent has ever served the range.
            let is_in_use = is_guarded || present.routes.contains_key(range);
            let prevails = |(address, peers): &(&IpAddr, &Vec<&Peer>)| {
                own.addresses.contains(address)
                    || !is_guarded && owner.addresses.contains(address)
                    || !is_guarded && owner.on_link.is_none() && peers.iter().any(|peer| has_run_pods(peer))
                    || !is_in_use && peers.iter().any(|peer| standing(peer) >= standing(owner))
            };
            if let Some((&address, _)) = within(range).find(prevails) {
                refused.insert(*range, address);
            }
        }
        let routed = owners.keys().filter(|range| !refused.contains_key(range)).chain(&own.pod_ranges);
        let of_pods = routed.flat_map(within).map(|(&ip, _)| ip).filter(|ip| !own.addresses.contains(ip)).collect();
        Self { refused, of_pods }
    }
}
