//! Claimed NICs without kind. The API server, the kernel and the CNI plugins are real, and the test plays the
//! scheduler, the kubelet and the runtime.

mod claims;
mod kubelet;
mod policy;
mod runtime;

use std::ops::{Deref, DerefMut};

use serde_json::{Value, json};

pub use self::claims::Claim;
pub use self::policy::{POLICY_DEFINITION, policy, policy_definition};
pub use self::runtime::Runtime;
use crate::{Cluster, Host, Node, Pod, Subnet, eventually_eq};

/// The other end of each node's spare link, `eth1`: a bridge named `switch`, with these addresses.
pub const SWITCH: [&str; 2] = ["172.19.0.1", "fd00:19::1"];

pub fn switch() -> Host {
    let mut switch = Host::new("switch");
    switch.ip("link add switch address 02:00:00:00:19:01 up type bridge mcast_snooping 0
         address add 172.19.0.1/24 dev switch
         address add fd00:19::1/64 dev switch");
    switch.addresses = SWITCH.map(|ip| ip.parse().unwrap()).into();
    switch
}

pub struct NicNode {
    pub node: Node,
    pub runtime: Runtime,
}

impl NicNode {
    /// No agent runs yet. Its `eth1` is down.
    pub fn new(cluster: &Cluster, name: &str, switch: &Host) -> Self {
        let mut node = cluster.idle_node(name, Subnet::Near);
        switch.ip(&format!("link add port-{name} master switch up type veth peer name eth1 netns {name}"));
        node.keep_mounts();
        Self { runtime: Runtime::serve(&node.folder("nri.sock")), node }
    }

    /// Replaces the agent, and waits until it can prepare claims.
    pub fn start(&mut self, flags: &[&str]) {
        self.node.start_agent(&[&["--dra"], flags].concat());
        self.agent().logs("connected through NRI");
    }

    /// Prepares the claim, and starts its pod on our pod network.
    #[track_caller]
    pub fn run_pod(&self, claim: &Claim) -> Pod {
        self.prepare(claim).unwrap();
        let pod = self.pod(&claim.pod);
        self.runtime.run(&pod);
        self.runtime.create_container(&pod).unwrap();
        pod
    }

    pub fn end_pod(&self, pod: Pod, claim: &Claim) {
        self.runtime.stop(&pod);
        pod.remove();
        self.unprepare(claim).unwrap();
    }

    /// All that an administrator can see of the node's links, apart from pods' veths.
    pub fn links(&self) -> Value {
        let mut all: Vec<Value> = serde_json::from_str(&self.sh("ip -json address")).unwrap();
        all.retain(|link| !link["ifname"].as_str().unwrap().starts_with("nwp"));
        all.sort_by_key(|link| link["ifname"].to_string());
        let describe = |link: &Value| {
            let is_up = link["flags"].as_array().unwrap().contains(&json!("UP"));
            let global = link["addr_info"].as_array().unwrap().iter().filter(|it| it["scope"] == "global");
            let addresses: Vec<_> = global.map(|it| json!([it["local"], it["prefixlen"]])).collect();
            let shown = self.ip(&format!("link show {}", link["ifname"].as_str().unwrap()));
            json!([
                link["ifname"],
                is_up,
                link["address"],
                link["mtu"],
                shown.split_once("alias ").map(|it| it.1),
                addresses,
                self.static_routes(link["ifname"].as_str().unwrap())
            ])
        };
        all.iter().map(describe).collect()
    }

    /// Those that `ip route add` has made, and that have a hop on the link.
    fn static_routes(&self, link: &str) -> String {
        let list = |family: u8| format!("ip -{family} -o route show table all proto boot");
        self.sh(&format!("({}; {}) | grep 'dev {link} ' | sort", list(4), list(6)))
    }

    /// Waits until the links are as `before`, and the agent keeps nothing for any claim.
    #[track_caller]
    pub fn is_as(&self, before: &Value) {
        eventually_eq(|| self.links(), before.clone());
        let kept =
            "find state-dir/netns state-dir/claimed state-dir/metadata bpf-dir/dra cdi -mindepth 1 2>/dev/null || true";
        eventually_eq(|| self.sh(&format!("cd {}; {kept}", self.folder("").display())), "");
    }
}

impl Deref for NicNode {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl DerefMut for NicNode {
    fn deref_mut(&mut self) -> &mut Node {
        &mut self.node
    }
}
