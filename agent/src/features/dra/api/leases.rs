//! Leases addresses for claims. Nodes share a range, so each lease is an IPAddress object, whose name is unique.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::networking::v1::{IPAddress, IPAddressSpec, ParentReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use nodeweir_cni::Pool;

use super::client::Client;
use crate::features::dra::claim::{DRIVER, Prepared};
use crate::sources::api::{Kind, Query, call, code};

const MANAGER: &str = "ipaddress.kubernetes.io/managed-by";
const CLAIM: &str = "dra.nodeweir.io/claim";
const HOLDER: &str = "dra.nodeweir.io/attachment";
/// A conflict means that someone else leased the address just before we tried to.
const MAX_CONFLICTS: usize = 50;

/// For `doctor`. Leases are listed when one is needed, and never watched.
pub fn leases() -> Query<IPAddress, ()> {
    Query::new("ipaddresses", |_, _| Some(())).optional()
}

impl Client {
    /// A `holder` that asks again gets the same address.
    pub async fn lease(&self, pool: Pool, claim: &Prepared, holder: &str, node_uid: &str) -> Result<IpAddr> {
        let addresses = kube::Api::<IPAddress>::all(self.client.clone());
        let ours = ListParams::default().labels(&format!("{MANAGER}={DRIVER}"));
        let (leases, mut taken) = (call(addresses.list_metadata(&ours)).await, HashSet::new());
        ensure!(code(&leases) != Some(404), "ranges: the cluster has no {}", Kind::of::<IPAddress>());
        for lease in leases.context("cannot list leased addresses")? {
            let Some(ip) = lease.name_any().parse().ok().filter(|ip: &IpAddr| pool.range().contains(ip)) else {
                continue;
            };
            if lease.labels().get(HOLDER).is_some_and(|it| it == holder) {
                return Ok(ip);
            }
            taken.insert(ip);
        }
        // Start after the highest address in use, so that neighbour cache entries for a freed one have time to expire.
        let free = pool.candidates(taken.iter().max().copied(), &[]).filter(|ip| !taken.contains(ip));
        for ip in free.take(MAX_CONFLICTS) {
            let labels = [(MANAGER, DRIVER), (CLAIM, &claim.uid), (HOLDER, holder)];
            let lease = IPAddress {
                metadata: ObjectMeta {
                    name: Some(ip.to_string()),
                    labels: Some(labels.map(|(key, value)| (key.into(), value.into())).into()),
                    // The Node owns the lease, because nothing would unprepare the claims of a deleted Node.
                    owner_references: Some(vec![OwnerReference {
                        api_version: "v1".into(),
                        kind: "Node".into(),
                        name: self.node_name.clone(),
                        uid: node_uid.into(),
                        ..OwnerReference::default()
                    }]),
                    ..ObjectMeta::default()
                },
                spec: Some(IPAddressSpec {
                    parent_ref: ParentReference {
                        group: Some("resource.k8s.io".into()),
                        resource: "resourceclaims".into(),
                        namespace: Some(claim.namespace.clone()),
                        name: claim.name.clone(),
                    },
                }),
            };
            let outcome = call(addresses.create(&PostParams::default(), &lease)).await;
            if code(&outcome) != Some(409) {
                return outcome.map(|_| ip).with_context(|| format!("cannot lease {ip}"));
            }
        }
        bail!("ranges: {} has no free address", pool.range())
    }

    pub async fn end_leases(&self, claim_uid: &str) -> Result<()> {
        let addresses = kube::Api::<IPAddress>::all(self.client.clone());
        let of_claim = ListParams::default().labels(&format!("{MANAGER}={DRIVER},{CLAIM}={claim_uid}"));
        match call(addresses.delete_collection(&DeleteParams::default(), &of_claim)).await {
            // A cluster without the kind has no leases.
            outcome if code(&outcome) == Some(404) => Ok(()),
            outcome => outcome.map(drop).context("cannot end the claim's leases"),
        }
    }
}
