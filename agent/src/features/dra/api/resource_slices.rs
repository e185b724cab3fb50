//! ResourceSlices, which offer the node's devices to the scheduler.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{DeleteParams, Patch, PatchParams};
use nodeweir_model::dra::{DRIVER, Device, StayReason};
use serde_json::{Value, json};

use super::client::Client;
use crate::sources::api::{Query, call, code, objects};

/// Watches this node's ResourceSlices, of which we need only the names.
pub fn own_slices(node_name: &str) -> Query<objects::ResourceSlice, ()> {
    Query::new("resourceslices", |_, _| Some(()))
        .fields(&format!("spec.nodeName={node_name},spec.driver={DRIVER}"))
        .optional()
}

/// What all of the node's slices have in common.
#[derive(Clone, Copy)]
pub struct SlicePool {
    pub generation: i64,
    pub slice_count: usize,
}

impl Client {
    pub async fn write_resource_slice(
        &self,
        name: &str,
        node_uid: &str,
        pool: SlicePool,
        devices: &[Device],
    ) -> Result<()> {
        let node = &self.node_name;
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice",
            "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid, "controller": true}]},
            "spec": {
                "driver": DRIVER, "nodeName": node,
                "pool": {"name": node, "generation": pool.generation, "resourceSliceCount": pool.slice_count},
                "devices": devices.iter().map(device).collect::<Vec<_>>(),
            },
        });
        let slices = kube::Api::<ResourceSlice>::all(self.client.clone());
        let outcome = call(slices.patch(name, &PatchParams::apply(DRIVER).force(), &Patch::Apply(slice))).await;
        outcome.map(drop).with_context(|| format!("cannot write ResourceSlice {name}"))
    }

    pub async fn delete_resource_slice(&self, name: &str) -> Result<()> {
        match call(kube::Api::<ResourceSlice>::all(self.client.clone()).delete(name, &DeleteParams::default())).await {
            outcome if code(&outcome) == Some(404) => Ok(()),
            outcome => outcome.map(drop).with_context(|| format!("cannot delete ResourceSlice {name}")),
        }
    }
}

pub fn attributes(device: &Device) -> BTreeMap<&'static str, Value> {
    let text = |value: Option<&String>| value.map(|value| json!({"string": value}));
    let number = |value: Option<u32>| value.map(|value| json!({"int": value}));
    let attributes = [
        ("ifName", text(Some(&device.link))),
        ("mac", text(Some(&device.mac))),
        ("mtu", number(Some(device.mtu))),
        ("kind", text(Some(&device.kind))),
        ("movable", Some(json!({"bool": device.stays.is_none()}))),
        ("uplink", Some(json!({"bool": device.stays == Some(StayReason::Uplink)}))),
        ("speedMbps", number(device.megabits)),
        ("driver", text(device.driver.as_ref())),
        ("sriov", Some(json!({"bool": device.virtual_functions.is_some_and(|count| count > 0)}))),
        ("sriovTotalVfs", number(device.virtual_functions)),
        ("isSriovVf", Some(json!({"bool": device.is_virtual_function}))),
        ("rdma", Some(json!({"bool": device.rdma.is_some()}))),
        ("rdmaDevice", text(device.rdma.as_ref())),
        ("resource.kubernetes.io/pciBusID", text(device.pci_bus_id.as_ref())),
        ("resource.kubernetes.io/pcieRoot", text(device.pcie_root.as_ref())),
        ("resource.kubernetes.io/numaNode", number(device.numa_node)),
    ];
    attributes.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn device(device: &Device) -> Value {
    let taint = device.lost_carrier.then(|| json!({"key": format!("{DRIVER}/no-carrier"), "effect": "NoSchedule"}));
    // A claim that asks for no bandwidth gets all of it, so one entry serves whole and shared use alike. What can only
    // be shared gives such a claim a token share instead.
    let mut bandwidth = json!({"value": device.bandwidth().to_string()});
    if device.stays.is_some() {
        bandwidth["requestPolicy"] = json!({"default": "1k", "validRange": {"min": "1"}});
    }
    json!({
        "name": device.name,
        "attributes": attributes(device),
        "allowMultipleAllocations": true,
        "capacity": {"bandwidth": bandwidth},
        "taints": taint.as_slice(),
    })
}
