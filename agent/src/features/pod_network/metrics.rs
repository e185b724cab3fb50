//! The pod network's metrics, which are read from the kernel at each scrape.

use nodeweir_kernel::pod_network::{Forgery, PodNetworkTable};

use super::encryption::report;
use super::observations::Observations;
use crate::runtime::Runtime;
use crate::runtime::metrics::Sample;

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
