//! The pod network's metrics, which are read from the kernel at each scrape.

use std::path::PathBuf;

use nodeweir_cni::{Pool, failed_adds};
use nodeweir_kernel::pod_network::{Forgery, PodNetworkTable};
use nodeweir_model::Family;

use super::encryption::report;
use super::observations::{Observations, Protected};
use crate::runtime::Runtime;
use crate::runtime::metrics::Sample;
use crate::sources::local_pods::LocalPods;
use crate::sources::nodes::Nodes;

/// Each agent vouches for this many others, so that a Node is still named when its neighbour's agent is gone too.
const EXPECTED_AGENTS: usize = 2;

pub fn register(runtime: &Runtime, observations: Observations) {
    let nftables = runtime.nftables.clone();
    runtime.metrics.on_scrape(move || {
        Sample::per_family(&Forgery::ALL, |family, forgery| {
            let count = PodNetworkTable::drops(&nftables, family, forgery).ok()?;
            let sample = Sample::counter("forged_packets", "Packets dropped for where they claim to come from", count);
            Some(sample.by("ip_family", family.name()).by("kind", forgery.name()))
        })
    });
    let nftables = runtime.nftables.clone();
    runtime.metrics.on_scrape(move || {
        Sample::per_family(&[()], |family, ()| {
            let count = PodNetworkTable::invalid_drops(&nftables, family).ok()?;
            let help = "Packets dropped since conntrack found them invalid, and so could not masquerade them";
            Some(Sample::counter("masquerade_invalid_packets", help, count).by("ip_family", family.name()))
        })
    });
    runtime.metrics.on_scrape(move || {
        let plan = observations.lock().plan.clone();
        report::peers(plan.as_deref()).map(|peers| report::samples(&peers)).unwrap_or_default()
    });
}

pub fn register_addresses(runtime: &Runtime, observations: Observations, local_pods: LocalPods, state_dir: PathBuf) {
    runtime.metrics.on_scrape(move || {
        let help = "Calls of the CNI plugin's ADD that have failed on this node";
        let mut samples = vec![Sample::counter("cni_add_failures", help, failed_adds::count(&state_dir))];
        let Protected::Ranges(ranges) = observations.lock().protected.clone() else { return samples };
        let Ok(pods) = local_pods.latest_blocking() else { return samples };
        for pool in ranges.into_iter().filter_map(|range| Pool::try_from(range).ok()) {
            let size = pool.size().min(u32::MAX.into()) as u64;
            let held = pods.live_pods().flat_map(|(_, pod)| &pod.addresses).filter(|ip| pool.range().contains(*ip));
            let free = size.saturating_sub(held.count() as u64);
            let both = [
                Sample::gauge("pod_addresses", "The addresses that the node's range has for pods", size),
                Sample::gauge("pod_addresses_free", "Those that no pod holds", free),
            ];
            samples.extend(both.map(|sample| sample.by("ip_family", Family::of(pool.gateway()).name())));
        }
        samples
    });
}

/// An agent that is gone cannot say so, and its Node may have been deleted. So the others say whom to expect.
pub fn register_agents(runtime: &Runtime, own_name: String, nodes: Nodes) {
    runtime.metrics.on_scrape(move || {
        let others = nodes.next_after(&own_name, EXPECTED_AGENTS, |node| node.peer.on_link.is_some());
        let expected = others.iter().map(|name| {
            Sample::gauge("expected_agent", "Another Node on which an agent has run", 1).by("node_name", name)
        });
        expected.chain([Sample::gauge("agent_info", "This agent's Node", 1).by("node_name", &own_name)]).collect()
    });
}
