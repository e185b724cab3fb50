//! Random clusters, as one of their nodes sees them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_model::Family;
use nodeweir_model::arbitrary::ip;
use nodeweir_model::links::Target;
use nodeweir_model::pod_network::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

/// Nodes on this subnet share a link with the first, which is the one that plans.
pub const NEAR: u8 = 1;

#[derive(Clone, Debug)]
pub struct Cluster {
    pub settings: NetworkSettings,
    pub nodes: BTreeMap<String, Peer>,
    pub mtu: u32,
}

pub fn range(family: Family, network: u8) -> IpNet {
    IpNet::new_assert(ip(family, network, 0), if family == Family::V4 { 24 } else { 64 })
}

prop_compose! {
    /// Some pod ranges are given twice, and some hold the nodes' own addresses.
    pub fn cluster()(
        nodes in vec((NEAR..NEAR + 3, select(vec![&[Family::V4][..], &[Family::V6], &Family::ALL]), prop_oneof![1 => Just(2), 9 => 100..110_u8]), 1..7),
        underlay in select(&[Underlay::Auto, Underlay::Direct, Underlay::Vxlan][..]),
        (tunnel_port, mtu) in (4789..4791_u16, select(&[1500, 9000][..])),
        excluded in vec((select(&Family::ALL[..]), NEAR..NEAR + 3).prop_map(|(family, subnet)| range(family, subnet)), 0..3),
    ) -> Cluster {
        let peer = |(number, (subnet, families, pods)): (u8, (u8, &[Family], u8))| {
            let (subnet, pods) = if number == 1 { (NEAR, pods.max(100)) } else { (subnet, pods) };
            let addresses = families.iter().map(|&family| ip(family, subnet, number)).collect();
            (number.to_string(), Peer { addresses, pod_ranges: Family::ALL.map(|it| range(it, pods)).into(), created: number.into(), ..Peer::default() })
        };
        let settings = NetworkSettings { node_name: "1".into(), underlay, tunnel_port, excluded, ..NetworkSettings::default() };
        Cluster { settings, nodes: (1..).zip(nodes).map(peer).collect(), mtu }
    }
}

impl Cluster {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.nodes.values().flat_map(|peer| peer.addresses.clone())
    }

    pub fn plan(&self) -> Plan {
        self.plan_over(&Network::default())
    }

    pub fn plan_over(&self, present: &Network) -> Plan {
        let route = |address| match Family::of(address) {
            family if range(family, NEAR).contains(&address) => NodeRoute::new(range(family, NEAR), Target::Link(2)),
            family => NodeRoute::new(family.everything(), Target::Gateway { address: ip(family, NEAR, 254), link: 2 }),
        };
        let routes = self.addresses().map(|it| (it, route(it))).collect();
        let uplinks = Uplinks { mtu: self.mtu, routes, ..Uplinks::default() };
        let own = &self.nodes[&self.settings.node_name];
        let gateways: Vec<_> = own.pod_ranges.iter().filter_map(|range| range.hosts().nth(1)).collect();
        plan(&self.settings, NodeState { own, gateways: &gateways, uplinks: &uplinks, present }, &self.nodes)
    }
}
