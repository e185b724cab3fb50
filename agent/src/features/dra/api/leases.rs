//! Leases addresses for claims. Nodes share a range, so each lease is an IPAddress object, whose name is unique.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::networking::v1::{IPAddress, IPAddressSpec, ParentReference};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use nodeweir_model::dra::{Attachment, DRIVER, Prepared, Range};
use nodeweir_model::services::Name;

use super::claims::Standing;
use super::client::Client;
use crate::sources::api::{Query, ResourceKind, call, code, objects};

const MANAGER: &str = "ipaddress.kubernetes.io/managed-by";
const CLAIM: &str = "dra.nodeweir.io/claim";
const ATTACHMENT: &str = "dra.nodeweir.io/attachment";
/// A conflict means that someone else leased the address just before we tried to.
const MAX_CONFLICTS: usize = 50;

/// In the place of an attachment's id: a machine outside the cluster has the address.
const TAKEN: &str = "taken";
/// How long a claim waits for the address of one that is ending. The lease keepers need up to ten seconds for it.
const PATIENCE: Duration = Duration::from_secs(15);

/// The claim that a lease belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    pub name: Name,
    pub uid: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leased {
    Now(IpAddr),
    Earlier(IpAddr),
}

pub fn leases() -> Query<objects::IPAddress, Holder> {
    let holder = |lease: objects::IPAddress, _: &mut _| {
        let name = Name::new(&lease.spec.parent_ref.namespace, &lease.spec.parent_ref.name);
        Some(Holder { name, uid: lease.metadata.labels?.remove(CLAIM)? })
    };
    Query::new("ipaddresses", holder).labels(&format!("{MANAGER}={DRIVER}")).optional()
}

fn of_claim(uid: &str) -> ListParams {
    ListParams::default().labels(&format!("{MANAGER}={DRIVER},{CLAIM}={uid}"))
}

impl Client {
    fn addresses(&self) -> kube::Api<IPAddress> {
        kube::Api::all(self.client.clone())
    }

    /// An attachment that asks again, on any node, gets the same address.
    pub async fn lease_any(&self, range: &Range, claim: &Prepared, attachment: &Attachment) -> Result<Leased> {
        let ours = ListParams::default().labels(&format!("{MANAGER}={DRIVER}"));
        let leases = call(self.addresses().list_metadata(&ours)).await;
        ensure!(code(&leases) != Some(404), "ranges: the cluster has no {}", ResourceKind::of::<IPAddress>());
        let own = HashSet::<_>::from_iter(attachment.ips());
        let mut taken = BTreeSet::new();
        for lease in leases.context("cannot list leased addresses")? {
            let Some(ip) = lease.name_any().parse().ok().filter(|&ip| range.leases(ip)) else { continue };
            if lease.labels().get(ATTACHMENT) == Some(&attachment.id) && !own.contains(&ip) {
                return Ok(Leased::Earlier(ip));
            }
            taken.insert(ip);
        }
        // Start after the highest address in use, so that neighbour cache entries for a freed one have time to expire.
        let free = range.candidates(taken.last().copied()).filter(|ip| !taken.contains(ip));
        for ip in free.take(MAX_CONFLICTS) {
            if self.try_lease(ip, claim, attachment).await? {
                return Ok(Leased::Now(ip));
            }
        }
        // The other machines may have left by the next attempt.
        let set_aside = ListParams::default().labels(&format!("{CLAIM}={},{ATTACHMENT}={TAKEN}", claim.uid));
        let ended = call(self.addresses().delete_collection(&DeleteParams::default(), &set_aside)).await;
        ended.context("cannot end the claim's leases")?;
        bail!("ranges: {} has no free address", range.cidr)
    }

    /// Fails if another holds the address. It waits for a claim that is ending, since the kubelet would need a minute
    /// to try again.
    pub async fn lease(&self, ip: IpAddr, claim: &Prepared, attachment: &Attachment) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.try_lease(ip, claim, attachment).await {
                // In a cluster without the kind, nothing can be leased, and only the probes check pinned addresses.
                outcome if code(&outcome) == Some(404) => return Ok(()),
                Ok(false) => {}
                outcome => return outcome.map(drop),
            }
            let by_name = ListParams::default().fields(&format!("metadata.name={ip}"));
            let found = call(self.addresses().list(&by_name)).await;
            let lease = found.with_context(|| format!("cannot read the lease of {ip}"))?.items.pop();
            let is_late = Instant::now() >= deadline;
            let Some(lease) = lease else {
                ensure!(!is_late, "the lease of {ip} is just ending");
                continue;
            };
            let holder = lease.labels().get(CLAIM).cloned();
            let ParentReference { resource, namespace, name, .. } = lease.spec.unwrap_or_default().parent_ref;
            let name = Name::new(&namespace.unwrap_or_default(), &name);
            let is_ending = match holder {
                Some(uid) if uid == claim.uid => return Ok(()),
                Some(uid) => matches!(self.standing(&name, &uid).await?, Standing::Gone | Standing::Ending),
                None => false,
            };
            ensure!(is_ending && !is_late, "interface.addresses: {ip} is held by {resource} {name}");
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// Returns `false` if the address has a lease.
    pub async fn try_lease(&self, ip: IpAddr, claim: &Prepared, attachment: &Attachment) -> Result<bool> {
        self.create_lease(ip, claim, &attachment.id).await
    }

    /// Keeps all claims from trying the address, until this one has no leases or finds no free address.
    pub async fn set_aside(&self, ip: IpAddr, claim: &Prepared) -> Result<()> {
        let own = of_claim(&claim.uid).fields(&format!("metadata.name={ip}"));
        let ended = call(self.addresses().delete_collection(&DeleteParams::default(), &own)).await;
        ended.with_context(|| format!("cannot end the lease of {ip}"))?;
        self.create_lease(ip, claim, TAKEN).await.map(drop)
    }

    async fn create_lease(&self, ip: IpAddr, claim: &Prepared, attachment_id: &str) -> Result<bool> {
        let labels = [(MANAGER, DRIVER), (CLAIM, &claim.uid), (ATTACHMENT, attachment_id)];
        let lease = IPAddress {
            metadata: ObjectMeta {
                name: Some(ip.to_string()),
                labels: Some(labels.map(|(key, value)| (key.into(), value.into())).into()),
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
        match call(self.addresses().create(&PostParams::default(), &lease)).await {
            outcome if code(&outcome) == Some(409) => Ok(false),
            outcome => outcome.map(|_| true).with_context(|| format!("cannot lease {ip}")),
        }
    }

    pub async fn end_leases(&self, claim_uid: &str) -> Result<()> {
        match call(self.addresses().delete_collection(&DeleteParams::default(), &of_claim(claim_uid))).await {
            // A cluster without the kind has no leases.
            outcome if code(&outcome) == Some(404) => Ok(()),
            outcome => outcome.map(drop).context("cannot end the claim's leases"),
        }
    }
}
