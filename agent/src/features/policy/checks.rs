//! The checks of `doctor` for policies.

use anyhow::Result;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::dns_forwarder::ForwarderTable;
use nodeweir_link::packet_path;

use crate::declaration::Examination;
use crate::declaration::examination::{Assessment, Ignored, fault, ok};
use crate::sources::Facts;
use crate::sources::api::{ResourceKind, objects};

pub fn examine(examination: &mut Examination) {
    examination.check_if_served::<objects::ClusterNetworkPolicy>("domain-names", domain_names);
    examination.ignored.push(Ignored {
        check: "older-policy-kinds",
        kinds: vec![
            ResourceKind::of::<objects::AdminNetworkPolicy>(),
            ResourceKind::of::<objects::BaselineAdminNetworkPolicy>(),
        ],
        fix: "write them anew as ClusterNetworkPolicies; see docs/cluster-policy.md",
    });
}

pub fn examine_while_off(facts: &Facts, examination: &mut Examination) {
    const CHECK: &str = "unenforced-policies";
    // Another pod network may enforce them, and its agents have no right to list them.
    if !facts.pod_network.is_published() {
        return examination.check(CHECK, || ok("nodeweir enforces no policies here; that is up to the other CNI"));
    }
    examination.ignored.push(Ignored {
        check: CHECK,
        kinds: vec![ResourceKind::of::<objects::NetworkPolicy>(), ResourceKind::of::<objects::ClusterNetworkPolicy>()],
        fix: "pass --network-policy (the chart's networkPolicy.enabled), unless another program enforces them",
    });
}

fn domain_names() -> Result<Assessment> {
    let nftables = Nftables::open()?;
    if packet_path::families().any(|family| ForwarderTable::is_supported(&nftables, family).is_err()) {
        let detail = "the kernel cannot take queries to the DNS forwarder, so domainNames allow nothing";
        return fault(detail.into(), "use a kernel with the module nft_tproxy");
    }
    ok("the kernel has what rules with domainNames need")
}
