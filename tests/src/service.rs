//! Services and their EndpointSlices. No controller runs in the lab, so tests write both.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::{Api, Cluster, Family, Host, PORT, PROTOCOLS, Pod};

/// Objects are merged by key; all else in `more` replaces.
pub fn merge(base: Value, more: Value) -> Value {
    let (Value::Object(mut base), Value::Object(more)) = (base, more.clone()) else { return more };
    for (key, value) in more {
        let old = base.remove(&key).unwrap_or_default();
        base.insert(key, merge(old, value));
    }
    base.into()
}

pub struct Service<'a> {
    api: &'a Api,
    pub name: String,
    /// As the API server has it.
    pub object: Value,
}

impl Cluster {
    /// A dual-stack Service on port 80 of each protocol; `more` is merged into the object.
    pub fn service(&self, name: &str, more: Value, pods: &[&Pod]) -> Service<'_> {
        let object = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "namespace": "default"},
            "spec": {"ipFamilyPolicy": "PreferDualStack", "ports": ports(80)},
        });
        let service = Service { api: &self.api, name: name.into(), object: self.api.apply(&merge(object, more)) };
        service.set_pods(pods);
        service
    }
}

fn ports(port: u16) -> Value {
    json!(PROTOCOLS.map(|it| json!({"name": it.name().to_lowercase(), "protocol": it.name(), "port": port})))
}

impl Service<'_> {
    pub fn set_pods(&self, pods: &[&Pod]) {
        self.set_slice("main", &pods.iter().map(|pod| pod.endpoint(json!({}))).collect::<Vec<_>>());
    }

    /// Writes a slice for each family, with the endpoints' addresses of that family. Ports but DNS's lead to [`PORT`].
    pub fn set_slice(&self, slice: &str, endpoints: &[Value]) {
        let target = |port: &Value| {
            let number = if port["port"] == 53 { 53 } else { PORT };
            json!({"name": port["name"], "protocol": port["protocol"], "port": number})
        };
        let ports: Vec<_> = self.object["spec"]["ports"].as_array().unwrap().iter().map(target).collect();
        for family in Family::ALL {
            let in_family = |endpoint: &Value| {
                let mut addresses = endpoint["addresses"].as_array()?.iter();
                let address = addresses.find(|ip| family.has(ip.as_str().unwrap().parse().unwrap()))?;
                Some(merge(endpoint.clone(), json!({"addresses": [address]})))
            };
            self.api.apply(&json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": {
                    "name": format!("{}-{slice}-{}", self.name, family.name().to_lowercase()),
                    "namespace": self.object["metadata"]["namespace"],
                    "labels": {"kubernetes.io/service-name": self.name},
                },
                "addressType": family.name(), "ports": ports,
                "endpoints": endpoints.iter().filter_map(in_family).collect::<Vec<_>>(),
            }));
        }
    }

    pub fn patch(&self, patch: Value) {
        self.api.patch(&Api::path(&self.object), patch);
    }

    pub fn current(&self) -> Value {
        self.api.get(&Api::path(&self.object))
    }

    pub fn delete(&self) {
        self.api.delete(&Api::path(&self.object));
    }

    pub fn cluster_ip(&self, family: Family) -> SocketAddr {
        let ip = self.object["spec"]["clusterIPs"][family as usize].as_str().unwrap();
        SocketAddr::new(ip.parse().unwrap(), self.number("/spec/ports/0/port"))
    }

    /// The API server gives one number to ports that differ only in protocol.
    pub fn node_port(&self, node: &Host, family: Family) -> SocketAddr {
        node.at(family, self.number("/spec/ports/0/nodePort"))
    }

    pub fn number(&self, pointer: &str) -> u16 {
        self.object.pointer(pointer).and_then(Value::as_u64).unwrap() as u16
    }
}
