//! The plugin, the tables and the eBPF programs against the kernel, with no API server.

mod cni_leases;
mod cni_loopback;
mod cni_protocol;
mod cni_shaping;
mod fast_path;
mod packets;
mod path_events;
mod pod_network_table;
mod policy_table;
mod proxy;
mod route_expiry;
mod schedulers;
mod service_table;
mod source_ranges;
mod stream;
mod untie;
mod wireguard;

use nodeweir_lab::*;

/// A node with no agent, on which the plugin is called directly.
pub struct Rig {
    pub lab: Lab,
    pub node: Host,
    ranges: Value,
}

impl Rig {
    pub fn new(ranges: &[&str]) -> Self {
        let lab = Lab::enter();
        Self { node: lab.host("node", Subnet::Near), lab, ranges: json!(ranges) }
    }

    /// A new namespace, and the call that attaches it.
    pub fn sandbox(&self, name: &str) -> (Host, Call) {
        let pod = Host::bare(name);
        let call = Call::new(&self.node, &pod, json!({"ranges": self.ranges, "stateDir": self.lab.path("state")}));
        (pod, call)
    }

    pub fn add(&self, name: &str) -> (Host, Call) {
        let (mut pod, call) = self.sandbox(name);
        pod.addresses = Call::addresses(&call.run("ADD").unwrap());
        (pod, call)
    }

    pub fn pod_links(&self) -> usize {
        self.node.ip("link show").matches(": nwp").count()
    }
}

pub const DUAL: [&str; 2] = ["10.244.1.0/24", "fd00:244:0:1::/64"];
