//! The pods that use a claim.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaimConsumerReference;
use kube::ResourceExt;
use kube::api::ListParams;
use nodeweir_model::dra::Consumer;
use nodeweir_model::services::Name;

use super::client::Client;
use crate::sources::api::{Query, call};

#[derive(Clone)]
pub struct ClaimingPod {
    pub uid: String,
    pub claims: Vec<Name>,
}

pub fn claiming_pods(node_name: &str) -> Query<Pod, ClaimingPod> {
    let convert = |pod: Pod, _: &mut _| {
        let claims = claims_of(&pod);
        pod.metadata.uid.filter(|_| !claims.is_empty()).map(|uid| ClaimingPod { uid, claims })
    };
    Query::new("claiming-pods", convert).fields(&unfinished_on(node_name))
}

impl Client {
    /// A PodGroup stands for its pods, which the claim does not list. All that use a NIC are on the NIC's node.
    pub(super) async fn consumers(
        &self,
        claim: &Name,
        reserved_for: Vec<ResourceClaimConsumerReference>,
    ) -> Result<Vec<Consumer>> {
        let is_group = |it: &ResourceClaimConsumerReference| {
            it.api_group.as_deref() == Some("scheduling.k8s.io") && it.resource == "podgroups"
        };
        let (groups, others): (Vec<_>, Vec<_>) = reserved_for.into_iter().partition(is_group);
        let named = others.into_iter().map(|it| Consumer { is_pod: it.resource == "pods", name: it.name, uid: it.uid });
        let mut consumers: Vec<Consumer> = named.collect();
        if groups.is_empty() {
            return Ok(consumers);
        }
        let fields = unfinished_on(&self.node_name);
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), claim.namespace());
        let pods = call(pods.list(&ListParams::default().fields(&fields))).await;
        for pod in pods.context("cannot list the pods of the claim's PodGroup")? {
            let uid = pod.uid().unwrap_or_default();
            if claims_of(&pod).contains(claim) && consumers.iter().all(|consumer| consumer.uid != uid) {
                consumers.push(Consumer { is_pod: true, name: pod.name_any(), uid });
            }
        }
        Ok(consumers)
    }
}

fn unfinished_on(node_name: &str) -> String {
    format!("spec.nodeName={node_name},status.phase!=Succeeded,status.phase!=Failed")
}

/// The status names a claim that was made from a template.
fn claims_of(pod: &Pod) -> Vec<Name> {
    let namespace = pod.namespace().unwrap_or_default();
    let in_spec = pod.spec.iter().flat_map(|it| &it.resource_claims).flatten().map(|it| &it.resource_claim_name);
    let statuses = pod.status.iter().flat_map(|it| &it.resource_claim_statuses).flatten();
    in_spec
        .chain(statuses.map(|it| &it.resource_claim_name))
        .flatten()
        .map(|name| Name::new(&namespace, name))
        .collect()
}
