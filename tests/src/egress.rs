//! EgressAddresses, and a host outside the cluster that notes the source of every packet.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::wait::stretched;
use crate::{Background, Cluster, Family, Host, PORT, Protocol, Server, Subnet, eventually_eq, merge};

pub const EGRESS_ADDRESSES: &str = "/apis/nodeweir.io/v1alpha1/egressaddresses";

/// One of each family, in the subnet [`Near`](Subnet::Near).
pub fn near_addresses(host: u8) -> [IpAddr; 2] {
    Family::ALL.map(|family| Subnet::Near.address(family, host))
}

/// It selects the namespace of its own name; `more` is merged into its spec.
pub fn egress_address(name: &str, addresses: &[IpAddr], more: Value) -> Value {
    let namespaces = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
    let spec = merge(json!({"addresses": addresses, "namespaceSelector": namespaces}), more);
    json!({"apiVersion": "nodeweir.io/v1alpha1", "kind": "EgressAddress", "metadata": {"name": name}, "spec": spec})
}

/// A part of a spec that lets only these nodes be the gateway.
pub fn on_nodes(names: &[&str]) -> Value {
    let zones = Vec::from_iter(names.iter().map(|name| format!("zone-{name}")));
    let in_zones = json!({"key": "topology.kubernetes.io/zone", "operator": "In", "values": zones});
    json!({"nodeSelector": {"matchExpressions": [in_zones]}})
}

impl Cluster {
    /// As [`egress_address`], and it makes the namespace too.
    pub fn egress_address(&self, name: &str, addresses: &[IpAddr], more: Value) {
        self.namespace(name, json!({}));
        self.api.apply(&egress_address(name, addresses, more));
    }

    pub fn egress_status(&self, name: &str) -> Value {
        self.api.get(&format!("{EGRESS_ADDRESSES}/{name}"))["status"].take()
    }
}

/// It serves on [`PORT`]. As behind a firewall, it sends no reset, so any that a pod gets is from a node.
pub struct Partner {
    host: Host,
    _server: Server,
}

impl Partner {
    pub fn of(host: Host) -> Self {
        host.sh("nft 'add table inet seen
                 add set inet seen v4 { typeof th dport . ip saddr; flags dynamic; }
                 add set inet seen v6 { typeof th dport . ip6 saddr; flags dynamic; }
                 add table inet errors
                 add set inet errors v4 { typeof ip saddr; flags dynamic; }
                 add set inet errors v6 { typeof ip6 saddr; flags dynamic; }
                 add chain inet errors arrival { type filter hook prerouting priority -500; }
                 add rule inet errors arrival ip saddr 192.168.10.0/24 ip ttl 63 accept
                 add rule inet errors arrival ip6 saddr fd00:10::/64 ip6 hoplimit 63 accept
                 add rule inet errors arrival icmp type destination-unreachable icmp code 3 add @v4 { ip saddr }
                 add rule inet errors arrival icmpv6 type destination-unreachable icmpv6 code 4 add @v6 { ip6 saddr }
                 add chain inet seen leaving { type filter hook output priority 0; }
                 add rule inet seen leaving tcp flags rst drop
                 add chain inet seen arrival { type filter hook prerouting priority -500; }
                 add rule inet seen arrival meta l4proto { tcp, udp } add @v4 { th dport . ip saddr }
                 add rule inet seen arrival meta l4proto { tcp, udp } add @v6 { th dport . ip6 saddr }'");
        Self { _server: host.serve(PORT), host }
    }

    /// The sources of all packets that have come for this port.
    pub fn sources(&self, port: u16) -> BTreeSet<IpAddr> {
        let elements = self.elements("seen");
        let keys = elements.iter().map(|element| &element["concat"]).filter(|key| key[0] == port);
        keys.map(|key| key[1].as_str().unwrap().parse().unwrap()).collect()
    }

    /// The sources of all "port unreachable" errors. A pod sends one for each answer to a socket that it has closed.
    /// It leaves out a gateway's own refusals of late answers, which have made only one hop.
    pub fn sources_of_errors(&self) -> BTreeSet<IpAddr> {
        self.elements("errors").iter().map(|source| source.as_str().unwrap().parse().unwrap()).collect()
    }

    fn elements(&self, table: &str) -> Vec<Value> {
        let listing: Value = serde_json::from_str(&self.sh(&format!("nft --json list table inet {table}"))).unwrap();
        let sets = listing["nftables"].as_array().unwrap().iter().filter_map(|item| item["set"]["elem"].as_array());
        sets.flatten().cloned().collect()
    }

    /// Waits until the pod's new connections come from these addresses.
    #[track_caller]
    pub fn sees(&self, pod: &Host, addresses: &[IpAddr]) {
        for &address in addresses {
            for protocol in [Protocol::Udp, Protocol::Tcp] {
                pod.is_seen_as(protocol, self.at(Family::of(address), PORT), self, address);
            }
        }
    }

    /// The pod sends to this port in both families from now on: in old flows and in new ones, by UDP and by TCP.
    pub fn stream_from(&self, pod: &Host, port: u16) -> Stream<'_> {
        let targets = Family::ALL.map(|family| self.at(family, port));
        let old_flows = targets.map(|to| pod.udp(Family::of(to.ip())));
        let pod = pod.clone();
        let server = self.serve(port);
        let background = Background::start(move |()| {
            for (flow, to) in old_flows.iter().zip(targets) {
                let _ = flow.send_to(b"\n", to);
                pod.enter(|| begin_connections(to));
            }
            thread::sleep(stretched(Duration::from_millis(2)));
        });
        Stream { partner: self, port, background, _server: server }
    }
}

fn begin_connections(to: SocketAddr) {
    for kind in [Type::DGRAM, Type::STREAM] {
        let socket = Socket::new(Domain::for_address(to), kind.nonblocking(), None).unwrap();
        let _ = socket.set_linger(Some(Duration::ZERO));
        let _ = socket.connect(&to.into()).and_then(|()| socket.send(b"\n"));
    }
}

impl Deref for Partner {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// It stops when dropped.
pub struct Stream<'a> {
    partner: &'a Partner,
    port: u16,
    background: Background<()>,
    _server: Server,
}

impl Stream<'_> {
    /// After some more packets, all that have come since the last call have had just these sources.
    #[track_caller]
    pub fn has_come_from(&self, addresses: &[IpAddr]) {
        self.background.advance(30);
        assert_eq!(self.take(), BTreeSet::from_iter(addresses.iter().copied()));
    }

    /// Waits until the packets have just these sources. Meanwhile they may have the `earlier` ones, and no others.
    #[track_caller]
    pub fn moves(&self, earlier: &[IpAddr], addresses: &[IpAddr]) {
        let latest = || {
            self.background.advance(30);
            let sources = self.take();
            assert!(sources.iter().all(|it| earlier.contains(it) || addresses.contains(it)), "{sources:?}");
            sources
        };
        eventually_eq(latest, BTreeSet::from_iter(addresses.iter().copied()));
    }

    /// It deletes only what it has read, so no source goes unseen.
    fn take(&self) -> BTreeSet<IpAddr> {
        let sources = self.partner.sources(self.port);
        for source in &sources {
            let set = if source.is_ipv4() { "v4" } else { "v6" };
            self.partner.sh(&format!("nft 'delete element inet seen {set} {{ {} . {source} }}'", self.port));
        }
        sources
    }
}
