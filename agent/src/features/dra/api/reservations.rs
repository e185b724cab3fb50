//! What we keep of each claim in the cluster.

use std::sync::Arc;

use ipnet::IpNet;
use nodeweir_model::directory::LeaseHolder;
use nodeweir_model::dra::{ClaimCondition, DRIVER};
use nodeweir_model::policy::PeerNic;
use nodeweir_model::services::Name;

use crate::sources::api::objects::claims::{AllocatedDevice, ClaimSpec, DeviceHolder, DeviceStatus};
use crate::sources::api::{Query, objects};

#[derive(Clone)]
pub struct Reservation {
    pub claim_uid: String,
    pub pod_uids: Vec<String>,
    /// It is reserved for a PodGroup, whose pods it does not list.
    pub is_of_group: bool,
    /// The Node that has our devices.
    pub node_name: Option<String>,
    /// The class of each of our devices, in the order of their attachments.
    pub classes: Vec<String>,
    /// Those of our devices that have addresses.
    pub nics: Arc<[PeerNic]>,
}

pub fn reservations() -> Query<objects::ResourceClaim, Reservation> {
    Query::new("resourceclaims", |claim, _: &mut _| reservation(claim)).optional()
}

fn reservation(objects::ResourceClaim { metadata, spec, status }: objects::ResourceClaim) -> Option<Reservation> {
    let namespace = metadata.namespace?;
    let consumers = status.reserved_for.unwrap_or_default();
    let pods: Vec<_> = consumers.iter().filter(|consumer| consumer.resource == "pods").collect();
    let mut results = status.allocation.devices.results.unwrap_or_default();
    results.retain(|result| result.driver == DRIVER && result.admin_access != Some(true));
    let statuses = status.devices.unwrap_or_default();

    let nic = |result: &AllocatedDevice| {
        let status = statuses.iter().find(|status| is_about(status, result) && !is_released(status))?;
        let named = serde_json::from_value::<DeviceHolder>(status.data.clone()).ok();
        let only = if let [pod] = pods[..] { Some((pod.name.clone(), pod.uid.clone())) } else { None };
        let (pod, uid) = named.map(|it| (it.pod, it.pod_uid)).or(only)?;
        let ips = status.network_data.ips.iter().flatten();
        Some(PeerNic {
            holder: LeaseHolder { pod: Name::new(&namespace, &pod), uid: Some(uid.into()) },
            class: class_of(&spec, &result.request).into(),
            addresses: ips.filter_map(|text| text.parse().ok()).map(|net: IpNet| net.addr()).collect(),
        })
    };
    Some(Reservation {
        claim_uid: metadata.uid?,
        pod_uids: pods.iter().map(|pod| pod.uid.clone()).collect(),
        is_of_group: consumers.iter().any(|consumer| consumer.resource == "podgroups"),
        node_name: results.first().map(|result| result.pool.clone()),
        classes: results.iter().map(|result| class_of(&spec, &result.request)).collect(),
        nics: results.iter().filter_map(nic).filter(|nic| !nic.addresses.is_empty()).collect(),
    })
}

fn is_about(status: &DeviceStatus, result: &AllocatedDevice) -> bool {
    (&status.driver, &status.pool, &status.device) == (&result.driver, &result.pool, &result.device)
        && status.share_id == result.share_id
}

fn is_released(status: &DeviceStatus) -> bool {
    status.conditions.iter().flatten().any(|it| it.reason == ClaimCondition::Released.reason())
}

/// `request` is `name` or `name/subrequest`. The API server has checked that the spec has it.
fn class_of(spec: &ClaimSpec, request: &str) -> String {
    let (name, alternative) = request.split_once('/').unwrap_or((request, ""));
    let found = spec.devices.requests.iter().flatten().find(|it| it.name == name);
    let chosen = found.and_then(|it| it.first_available.iter().flatten().find(|it| it.name == alternative));
    chosen.or(found.map(|it| &it.exactly)).map(|it| it.device_class_name.clone()).unwrap_or_default()
}
