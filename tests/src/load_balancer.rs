//! AddressPools, their controller, and a machine that watches who answers on a link.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::bgp::PEERS;
use crate::egress::EGRESS_ADDRESSES;
use crate::{Api, Cluster, Family, Host, Node, Pod, Process, Service, binary, eventually, merge};

pub const POOLS: &str = "/apis/nodeweir.io/v1alpha1/addresspools";
pub const LEASES: &str = "/apis/nodeweir.io/v1alpha1/addressleases";
/// In the subnet [`Near`](crate::Subnet::Near).
pub const NEAR_RANGES: [&str; 2] = ["192.168.10.200-192.168.10.219", "fd00:10::1:0/112"];

impl Cluster {
    /// Installs the definitions and the controller's rights.
    pub fn allow_load_balancers(&self) {
        self.apply_file("deploy/crds.yaml");
        self.apply_file("deploy/controller.yaml");
        eventually("the kinds are served", || {
            [POOLS, LEASES, PEERS, EGRESS_ADDRESSES].iter().all(|it| self.api.send("GET", it, "", "").is_ok())
        });
    }

    /// It runs on the router, with the rights that the manifest gives it.
    pub fn controller(&self, flags: &[&str]) -> Process {
        let mut command = self.router.command(binary("nodeweir"));
        command.args(["controller", "--kubeconfig"]).arg(Api::kubeconfig("controller", Api::URL)).args(flags);
        self.router.spawn("controller-nodeweir", &mut command)
    }

    /// `more` is merged into its spec.
    pub fn pool(&self, name: &str, addresses: &[&str], more: Value) {
        self.api.apply(&pool(name, addresses, more));
    }

    /// As [`service`](Self::service), of type LoadBalancer.
    pub fn balancer(&self, name: &str, more: Value, pods: &[&Pod]) -> Service<'_> {
        self.service(name, merge(json!({"spec": {"type": "LoadBalancer"}}), more), pods)
    }

    /// Runs `ip link set` on the switch's end of the host's first link.
    pub fn set_port(&self, host: &Host, change: &str) {
        let number = host.address(Family::V4).to_string().rsplit('.').next().unwrap().to_owned();
        self.router.ip(&format!("link set port{number} {change}"));
    }
}

pub fn pool(name: &str, addresses: &[&str], more: Value) -> Value {
    let spec = merge(json!({"addresses": addresses}), more);
    json!({"apiVersion": "nodeweir.io/v1alpha1", "kind": "AddressPool", "metadata": {"name": name}, "spec": spec})
}

/// Those in a Service's status.
pub fn addresses_in(service: &Value) -> Vec<IpAddr> {
    let ingress = service["status"]["loadBalancer"]["ingress"].as_array().into_iter().flatten();
    ingress.filter_map(|entry| entry["ip"].as_str()?.parse().ok()).collect()
}

impl Service<'_> {
    pub fn addresses(&self) -> Vec<IpAddr> {
        addresses_in(&self.current())
    }

    /// Waits until it has an address of each family, and returns those with its first port.
    #[track_caller]
    pub fn frontends(&self) -> [SocketAddr; 2] {
        eventually(&format!("{} has two addresses", self.name), || self.addresses().len() == 2);
        let addresses = self.addresses();
        [0, 1].map(|place| SocketAddr::new(addresses[place], self.number("/spec/ports/0/port")))
    }
}

impl Host {
    pub fn mac(&self, link: &str) -> String {
        self.sh(&format!("ip -o link show {link} | grep -o 'ether [^ ]*' | cut -d' ' -f2"))
    }

    /// Where this host sends the packets for `address` now.
    pub fn neighbour(&self, address: IpAddr) -> String {
        self.sh(&format!("ip neighbour show {address} | grep -o 'lladdr [^ ]*' | cut -d' ' -f2"))
    }
}

/// The names of those nodes whose kernels have an entry to answer for `address`.
pub fn holders<'a>(nodes: impl IntoIterator<Item = &'a Node>, address: IpAddr) -> BTreeSet<String> {
    let has_entry = |node: &&Node| !node.sh(&format!("ip neighbour show proxy {address}")).is_empty();
    nodes.into_iter().filter(has_entry).map(|node| node.name.clone()).collect()
}

/// Gives the nodes `a` and `b` a link `eth1` in 172.30.0.0/24 and fd00:30::/64, still down and without addresses.
/// Returns that link's router, and a client behind it to which no other link leads.
pub fn second_link() -> (Host, Host) {
    let edge = Host::bare("edge");
    let mut client = Host::bare("client");
    client.addresses = ["198.51.100.2", "fd00:100::2"].map(|text| text.parse().unwrap()).into();
    for (host, settings) in [(&edge, &["accept_dad", "forwarding"][..]), (&client, &["accept_dad"])] {
        settings
            .iter()
            .for_each(|it| host.sysctl(&format!("net/ipv6/conf/default/{it}"), u8::from(*it == "forwarding")));
    }
    edge.sysctl("net/ipv4/ip_forward", 1);
    edge.sysctl("net/ipv6/conf/all/forwarding", 1);
    edge.ip("link add inner address 02:00:00:00:00:30 up type bridge mcast_snooping 0
             link add to-a master inner up type veth peer name eth1 netns a
             link add to-b master inner up type veth peer name eth1 netns b
             link add outer up type veth peer name eth0 netns client
             address add 172.30.0.1/24 dev inner
             address add fd00:30::1/64 dev inner
             address add 198.51.100.1/24 dev outer
             address add fd00:100::1/64 dev outer");
    client.ip("link set eth0 up
               address add 198.51.100.2/24 dev eth0
               address add fd00:100::2/64 dev eth0
               route add default via 198.51.100.1
               route add default via fd00:100::1");
    (edge, client)
}
