//! ResourceClaims, allocated as the scheduler would.

use serde_json::{Value, json};

use crate::{Api, Cluster, Node, eventually_eq};

const DRIVER: &str = "dra.nodeweir.io";

pub struct Claim<'a> {
    api: &'a Api,
    pub name: String,
    pub uid: String,
    /// At first, the claim's name.
    pub pod: String,
    /// The devices, each with the parameters of its class and of the claim.
    requests: Vec<(String, Value, Value)>,
}

impl Cluster {
    #[track_caller]
    pub fn has_no_leases(&self) {
        let leases = || self.api.get("/apis/networking.k8s.io/v1/ipaddresses?labelSelector=dra.nodeweir.io/claim");
        eventually_eq(|| leases()["items"].take(), json!([]));
    }

    /// A claim for `eth1`.
    pub fn claim(&self, node: &Node, name: &str, of_class: Value, of_claim: Value) -> Claim<'_> {
        self.claim_of(node, name, &[("eth1", of_class, of_claim)])
    }

    pub fn claim_of(&self, node: &Node, name: &str, devices: &[(&str, Value, Value)]) -> Claim<'_> {
        self.claim_on("any", node, name, devices)
    }

    pub fn claim_on(&self, class: &str, node: &Node, name: &str, devices: &[(&str, Value, Value)]) -> Claim<'_> {
        let request = |index| json!({"name": format!("nic{index}"), "exactly": {"deviceClassName": class}});
        let stored = self.api.apply(&json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"namespace": "default", "name": name},
            "spec": {"devices": {"requests": Vec::from_iter((0..devices.len()).map(request))}},
        }));
        let requests = devices.iter().map(|(device, class, own)| (device.to_string(), class.clone(), own.clone()));
        let uid = stored["metadata"]["uid"].as_str().unwrap().into();
        let mut claim =
            Claim { api: &self.api, name: name.into(), uid, pod: String::new(), requests: requests.collect() };
        claim.allocate(node, name);
        claim
    }
}

impl Claim<'_> {
    pub fn path(&self) -> String {
        format!("/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/{}", self.name)
    }

    fn set_status(&self, status: Value) {
        self.api.patch(&(self.path() + "/status"), json!({"status": status}));
    }

    /// Replaces any earlier allocation.
    pub fn allocate(&mut self, node: &Node, pod: &str) {
        let mut results = Vec::new();
        let mut config = Vec::new();
        for (index, (device, of_class, of_claim)) in self.requests.iter().enumerate() {
            let request = format!("nic{index}");
            results.push(json!({"request": request, "driver": DRIVER, "pool": node.name, "device": device}));
            config.extend([("FromClass", of_class), ("FromClaim", of_claim)].map(|(source, parameters)| {
                json!({"source": source, "requests": [request], "opaque": {"driver": DRIVER, "parameters": parameters}})
            }));
        }
        self.set_status(json!({"allocation": null, "reservedFor": null, "devices": null}));
        self.set_status(json!({"allocation": {"devices": {"results": results, "config": config}}}));
        self.reserve_for(&[pod]);
    }

    pub fn reserve_for(&mut self, pods: &[&str]) {
        let consumer = |pod| json!({"resource": "pods", "name": pod, "uid": format!("uid-{pod}")});
        self.set_status(json!({"reservedFor": Vec::from_iter(pods.iter().map(consumer))}));
        self.pod = pods[0].into();
    }

    pub fn delete(self) {
        self.api.delete(&self.path());
    }

    /// The status of the first device.
    pub fn status(&self) -> Value {
        self.api.get(&self.path())["status"]["devices"][0].clone()
    }

    /// Waits until that has this reason, and returns it.
    #[track_caller]
    pub fn says(&self, reason: &str) -> Value {
        let condition = || ["status", "reason"].map(|key| self.status()["conditions"][0][key].clone());
        eventually_eq(condition, [if reason == "Attached" { "True" } else { "False" }, reason]);
        self.status()
    }

    /// The first device's addresses, once it is ready.
    #[track_caller]
    pub fn addresses(&self) -> Vec<String> {
        serde_json::from_value(self.says("Attached")["networkData"]["ips"].take()).unwrap()
    }
}
