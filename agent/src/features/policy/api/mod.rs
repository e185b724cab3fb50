//! The policies that the API server has.

mod cluster;
#[cfg(test)]
mod tests;

use nodeweir_model::policy::Policy;

pub use self::cluster::ReadPolicy;
use crate::sources::api::policies::{self, AuditAnnotation};
use crate::sources::api::{Query, objects};

pub fn network_policies(audit: AuditAnnotation) -> Query<objects::NetworkPolicy, Policy> {
    Query::new("networkpolicies", move |policy, problems| policies::policy(policy, audit, problems))
}

pub fn cluster_network_policies(
    remembered: Vec<objects::ClusterNetworkPolicy>,
) -> Query<objects::ClusterNetworkPolicy, ReadPolicy> {
    Query::new("clusternetworkpolicies", cluster::policy).custom(remembered)
}
