//! ResourceClaims: what is allocated to them, and their status.

use anyhow::{Context, Result};
use k8s_openapi::api::resource::v1::{
    DeviceAllocationConfiguration, DeviceRequestAllocationResult, ResourceClaim, ResourceClaimSpec,
};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PatchParams};
use nodeweir_model::dra::{Allocation, Attachment, Claim, ClaimCondition, DRIVER, Prepared};
use nodeweir_model::services::Name;
use serde_json::{Value, json};

use super::client::Client;
use crate::sources::api::objects::claims::DeviceHolder;
use crate::sources::api::{call, code};

/// The annotation in which a claim from a template has the name by which its pod knows it.
const NAME_IN_POD: &str = "resource.kubernetes.io/pod-claim-name";

/// What the API server says of a claim that has or had something on this node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Gone,
    /// It has lost its devices, and will go with its pod.
    Ending,
    /// It has no device of this node, and may serve another pod.
    NotHere,
    Here,
}

pub fn network_data(attachment: &Attachment) -> Value {
    json!({"interfaceName": attachment.name, "ips": attachment.all_addresses(), "hardwareAddress": attachment.mac})
}

fn is_generated(claim: &ObjectMeta) -> bool {
    claim.owner_references.iter().flatten().any(|owner| owner.kind == "Pod")
}

impl Client {
    pub async fn claim(&self, namespace: &str, name: &str) -> Result<Option<Claim>> {
        let claims = kube::Api::<ResourceClaim>::namespaced(self.client.clone(), namespace);
        let Some(ResourceClaim { metadata, spec, status }) =
            call(claims.get_opt(name)).await.context("cannot read the claim")?
        else {
            return Ok(None);
        };
        let status = status.unwrap_or_default();
        let devices = status.allocation.and_then(|it| it.devices).context("the claim is not allocated")?;
        let config = devices.config.as_deref().unwrap_or_default();
        let allocation = |result: DeviceRequestAllocationResult| {
            // The scheduler gives the whole capacity to a request that names no bandwidth. We set no limit for it.
            let Asked { class, has_capacity } = asked(&spec, &result.request).unwrap_or_default();
            let bandwidth = if has_capacity { consumed_bandwidth(&result) } else { None };
            Allocation {
                class,
                bandwidth,
                of_class: opaque_parameters(config, "FromClass", &result.request),
                of_claim: opaque_parameters(config, "FromClaim", &result.request),
                request: result.request,
                device: result.device,
                share_id: result.share_id,
            }
        };
        let results =
            devices.results.iter().flatten().filter(|it| it.driver == DRIVER && it.admin_access != Some(true));
        let consumers = self.consumers(&Name::new(namespace, name), status.reserved_for.unwrap_or_default()).await?;
        Ok(Some(Claim {
            is_generated: is_generated(&metadata),
            name_in_pod: metadata.annotations.and_then(|mut all| all.remove(NAME_IN_POD)),
            uid: metadata.uid.unwrap_or_default(),
            namespace: namespace.into(),
            name: name.into(),
            consumers,
            allocations: results.cloned().map(allocation).collect(),
        }))
    }

    pub async fn standing(&self, name: &Name, uid: &str) -> Result<Standing> {
        let claims = kube::Api::<ResourceClaim>::namespaced(self.client.clone(), name.namespace());
        let found = call(claims.get_opt(name.name())).await.with_context(|| format!("cannot read claim {name}"))?;
        let Some(claim) = found.filter(|claim| claim.metadata.uid.as_deref() == Some(uid)) else {
            return Ok(Standing::Gone);
        };
        let results = claim.status.and_then(|status| status.allocation?.devices?.results).unwrap_or_default();
        Ok(if results.iter().any(|result| result.driver == DRIVER && result.pool == self.node_name) {
            Standing::Here
        } else if results.is_empty() && (is_generated(&claim.metadata) || claim.metadata.deletion_timestamp.is_some()) {
            Standing::Ending
        } else {
            Standing::NotHere
        })
    }

    /// `conditions` are in the order of the claim's attachments.
    pub async fn write_claim_status(&self, claim: &Prepared, conditions: &[ClaimCondition]) -> Result<()> {
        let device = |(it, condition): (&Attachment, _)| {
            let mut device = self.device_status(&it.device.name, &it.share_id, condition);
            device["networkData"] = network_data(it);
            device["data"] = json!(DeviceHolder { pod: claim.pod_name.clone(), pod_uid: claim.pod_uid.clone() });
            device
        };
        let devices = claim.attachments.iter().zip(conditions).map(device).collect();
        self.write_devices(&Name::new(&claim.namespace, &claim.name), &claim.uid, devices).await
    }

    pub async fn write_claim_failure(&self, claim: &Claim, cause: String) -> Result<()> {
        let condition = ClaimCondition::PrepareFailed(cause);
        let devices = claim.allocations.iter().map(|it| self.device_status(&it.device, &it.share_id, &condition));
        self.write_devices(&Name::new(&claim.namespace, &claim.name), &claim.uid, devices.collect()).await
    }

    fn device_status(&self, device: &str, share_id: &Option<String>, condition: &ClaimCondition) -> Value {
        let ready = json!({
            "type": "Ready", "status": if condition.is_ready() { "True" } else { "False" },
            "reason": condition.reason(), "message": condition.to_string(), "lastTransitionTime": Timestamp::now(),
        });
        let mut status = json!({"driver": DRIVER, "pool": self.node_name, "device": device, "conditions": [ready]});
        if let Some(id) = share_id {
            status["shareID"] = id.as_str().into();
        }
        status
    }

    async fn write_devices(&self, name: &Name, uid: &str, devices: Vec<Value>) -> Result<()> {
        let patch = json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name.name(), "uid": uid},
            "status": {"devices": devices},
        });
        let claims = kube::Api::<ResourceClaim>::namespaced(self.client.clone(), name.namespace());
        let outcome =
            call(claims.patch_status(name.name(), &PatchParams::apply(DRIVER).force(), &Patch::Apply(patch))).await;
        // If the claim was deleted, recreated or deallocated, there is no status to report.
        if outcome.is_err() {
            let is_obsolete = match self.claim(name.namespace(), name.name()).await {
                Ok(current) => current.is_none_or(|claim| claim.uid != uid),
                Err(_) => code(&outcome) == Some(422),
            };
            if is_obsolete {
                return Ok(());
            }
        }
        outcome.map(drop).with_context(|| format!("cannot write the status of claim {name}"))
    }
}

/// This driver's parameters from `source` that apply to the request. An entry that names no request applies to all.
fn opaque_parameters(config: &[DeviceAllocationConfiguration], source: &str, request: &str) -> Vec<Value> {
    let main_request = request.split_once('/').map_or(request, |(name, _)| name);
    let mut parameters = Vec::new();
    for entry in config.iter().filter(|entry| entry.source == source) {
        let named = entry.requests.as_deref().unwrap_or_default();
        let applies = named.is_empty() || named.iter().any(|name| name == request || name == main_request);
        if applies
            && let Some(opaque) = &entry.opaque
            && opaque.driver == DRIVER
        {
            parameters.push(opaque.parameters.0.clone());
        }
    }
    parameters
}

fn consumed_bandwidth(result: &DeviceRequestAllocationResult) -> Option<u64> {
    let capacities = result.consumed_capacity.as_ref()?;
    capacities.iter().filter(|(name, _)| name.ends_with("bandwidth")).find_map(|(_, amount)| quantity(&amount.0))
}

/// What a claim's spec says of one request.
#[derive(Default)]
struct Asked {
    class: String,
    has_capacity: bool,
}

/// `request` is `name` or `name/subrequest`.
fn asked(spec: &ResourceClaimSpec, request: &str) -> Option<Asked> {
    let (name, alternative) = request.split_once('/').unwrap_or((request, ""));
    let request = spec.devices.as_ref()?.requests.as_ref()?.iter().find(|it| it.name == name)?;
    if let Some(it) = &request.exactly {
        return Some(Asked { class: it.device_class_name.clone(), has_capacity: it.capacity.is_some() });
    }
    let it = request.first_available.as_ref()?.iter().find(|it| it.name == alternative)?;
    Some(Asked { class: it.device_class_name.clone(), has_capacity: it.capacity.is_some() })
}

/// A quantity in the API server's canonical form.
fn quantity(text: &str) -> Option<u64> {
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power = |letter: &str| ["", "k", "m", "g", "t", "p", "e"].iter().position(|it| it.eq_ignore_ascii_case(letter));
    let scale = match suffix.strip_suffix('i') {
        _ if suffix == "m" => 1e-3,
        Some(letter) => 1024_f64.powi(power(letter)? as i32),
        None => 1000_f64.powi(power(suffix)? as i32),
    };
    Some((number.parse::<f64>().ok()? * scale) as u64)
}

#[test]
fn quantities_are_read_in_every_notation() {
    let read = ["8000", "20M", "1500k", "1Gi", "2e9", "5000m", "fast"].map(quantity);
    assert_eq!(
        read,
        [Some(8000), Some(20_000_000), Some(1_500_000), Some(1 << 30), Some(2_000_000_000), Some(5), None]
    );
}
