//! The checks of `doctor` for cluster policies.

use anyhow::Result;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::dns_forwarder::ForwarderTable;
use nodeweir_link::packet_path;

use crate::declaration::Examination;
use crate::declaration::examination::{Assessment, Ignored, ok, warning};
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

fn domain_names() -> Result<Assessment> {
    let nftables = Nftables::open()?;
    if packet_path::families().any(|family| ForwarderTable::is_supported(&nftables, family).is_err()) {
        let detail = "the kernel cannot take queries to the DNS forwarder, so domainNames allow nothing";
        return warning(detail.into(), "use a kernel with the module nft_tproxy");
    }
    ok("the kernel has what rules with domainNames need")
}
