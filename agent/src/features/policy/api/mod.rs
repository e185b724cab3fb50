//! The policies that the API server has.

mod cluster;
mod namespaced;
#[cfg(test)]
mod tests;

use nodeweir_model::policy::Policy;

pub use self::cluster::ReadPolicy;
pub use self::namespaced::AuditAnnotation;
use crate::sources::api::{Query, objects};

pub fn network_policies(audit: AuditAnnotation) -> Query<objects::NetworkPolicy, Policy> {
    Query::new("networkpolicies", move |policy, problems| namespaced::policy(policy, audit, problems))
}

pub fn cluster_network_policies(
    remembered: Vec<objects::ClusterNetworkPolicy>,
) -> Query<objects::ClusterNetworkPolicy, ReadPolicy> {
    Query::new("clusternetworkpolicies", cluster::policy).custom(remembered)
}
