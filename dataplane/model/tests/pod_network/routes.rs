use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_model::Family;
use nodeweir_model::arbitrary::{ip, seeded};
use nodeweir_model::links::Target;
use nodeweir_model::pod_network::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::cluster::{NEAR, cluster, range};
use crate::kernel::apply;

/// One node's own view of a few addresses: its families, its underlay, and routes that may overlap in any way.
#[derive(Clone, Debug)]
struct View {
    families: &'static [Family],
    forces_tunnel: bool,
    /// The first that matches wins, as with routing rules. Each is an address, its host bits, and "on-link".
    routes: Vec<(u8, u8, bool)>,
}

fn view() -> impl Strategy<Value = View> {
    let families = select(vec![&[Family::V4][..], &[Family::V6], &Family::ALL]);
    (families, prop::bool::weighted(0.1), vec((0..8_u8, 0..5_u8, prop::bool::weighted(0.7)), 0..5))
        .prop_map(|(families, forces_tunnel, routes)| View { families, forces_tunnel, routes })
}

impl View {
    fn plan(&self, name: &str, nodes: &BTreeMap<String, Peer>) -> Plan {
        let own = &nodes[name];
        let prefix = |family: Family, host, bits: u8| {
            IpNet::new_assert(ip(family, NEAR, host), family.everything().max_prefix_len() - bits).trunc()
        };
        let table = Family::ALL.into_iter().flat_map(|family| {
            let router = Target::Gateway { address: ip(family, NEAR, 254), link: 2 };
            let route = move |&(host, bits, on_link)| {
                (prefix(family, host, bits), if on_link { Target::Link(2) } else { router })
            };
            self.routes.iter().map(route).chain([(family.everything(), router)])
        });
        let table: Vec<_> = own.addresses.iter().map(|&ip| (IpNet::from(ip), Target::Local)).chain(table).collect();
        let lookup = |&ip: &IpAddr| (ip, *table.iter().find(|route| route.0.contains(&ip)).unwrap());
        let subnets =
            table.iter().filter(|it| it.1 == Target::Link(2) && own.addresses.iter().any(|ip| it.0.contains(ip)));
        let uplinks = Uplinks {
            routes: nodes.values().flat_map(|peer| &peer.addresses).map(lookup).collect(),
            subnets: subnets.map(|route| route.0).collect(),
            ..Uplinks::default()
        };
        let underlay = if self.forces_tunnel { Underlay::Vxlan } else { Underlay::Auto };
        let state = NodeState { own, gateways: &[], uplinks: &uplinks, present: &Network::default() };
        plan(&NetworkSettings { node_name: name.into(), underlay, ..NetworkSettings::default() }, state, nodes)
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_two_nodes_that_have_published_choose_the_same_path(views in vec(view(), 2..6)) {
        let peer = |(number, view): (u8, &View)| {
            let addresses = view.families.iter().map(|&family| ip(family, NEAR, number)).collect();
            let pod_ranges = Family::ALL.map(|family| range(family, 100 + number)).into();
            (number.to_string(), Peer { addresses, pod_ranges, ..Peer::default() })
        };
        let mut nodes: BTreeMap<_, _> = (0..).zip(&views).map(peer).collect();
        let plans = |nodes: &BTreeMap<String, Peer>| -> Vec<_> {
            nodes.keys().zip(&views).map(|(name, view)| view.plan(name, nodes)).collect()
        };
        let alone = plans(&nodes);
        nodes.values_mut().zip(&alone).for_each(|(peer, plan)| peer.on_link = Some(plan.on_link.clone()));
        let agreed = plans(&nodes);
        let tunnel = |plans: &[Plan], family, from: usize, to: usize| {
            let hop = plans[from].network.routes.get(&range(family, 100 + to as u8));
            hop.map(|hop| Family::ALL.into_iter().find(|&underlay| hop.uses_tunnel(underlay)))
        };
        let pairs = (0..views.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        for (family, (a, b)) in pairs.flat_map(|pair| Family::ALL.map(|family| (family, pair))) {
            prop_assert_eq!(tunnel(&agreed, family, a, b), tunnel(&agreed, family, b, a));
            // A pair that agreed before keeps its path, so an upgrade moves no traffic.
            if tunnel(&alone, family, a, b) == tunnel(&alone, family, b, a) {
                prop_assert_eq!(tunnel(&agreed, family, a, b), tunnel(&alone, family, a, b));
            }
        }
    }

    #[test]
    fn the_steps_lead_from_any_plan_to_the_next_and_then_end(clusters in vec(cluster(), 1..5)) {
        let mut network = Network::default();
        for wanted in clusters.iter().map(|cluster| cluster.plan().network) {
            diff(&network, &wanted).into_iter().for_each(|step| apply(&mut network, step));
            prop_assert_eq!(&network, &wanted);
            prop_assert_eq!(diff(&network, &wanted), []);
        }
    }

    #[test]
    fn every_range_is_routed_or_reported_and_no_route_captures_a_node(cluster in cluster()) {
        let Plan { network, problems, .. } = cluster.plan();
        for range in cluster.nodes.values().flat_map(|peer| &peer.pod_ranges) {
            prop_assert!(network.routes.contains_key(range) || problems.iter().any(|it| it.0 == *range));
        }
        for range in &cluster.nodes["1"].pod_ranges {
            prop_assert_eq!(network.routes[range], Hop::Plain(Target::Unreachable));
        }
        prop_assert!(cluster.addresses().all(|node| network.routes.keys().all(|range| !range.contains(&node))));
    }

    #[test]
    fn pods_fit_each_tunnel_and_the_table_knows_each_route(cluster in cluster()) {
        let Plan { network, table_inputs, pod_mtu, .. } = cluster.plan();
        for (range, hop) in &network.routes {
            let table_inputs = table_inputs[Family::of(range.addr())].as_ref().unwrap();
            prop_assert!(table_inputs.pods.contains(range), "traffic between pods would be masqueraded");
            prop_assert_eq!(table_inputs.tunnelled.contains(range), matches!(hop, Hop::Tunnel { .. }));
            if let Hop::Tunnel { underlay, .. } = *hop {
                prop_assert!(pod_mtu + tunnel::overhead(underlay) <= cluster.mtu);
            }
        }
        prop_assert_eq!(pod_mtu == cluster.mtu, network.tunnels == Default::default());
    }

    #[test]
    fn a_node_that_joins_changes_no_route_of_another(mut cluster in cluster(), subnet in select(&[NEAR, NEAR + 2][..])) {
        let before = cluster.plan().network;
        let pod_ranges = Family::ALL.map(|family| range(family, 200)).to_vec();
        let addresses = Family::ALL.map(|family| ip(family, subnet, 99)).into();
        cluster.nodes.insert("new".into(), Peer { addresses, pod_ranges: pod_ranges.clone(), created: 99, ..Peer::default() });
        for step in diff(&before, &cluster.plan().network) {
            match step {
                Step::SetRoute(RouteTable::Main, range, _) => prop_assert!(pod_ranges.contains(&range)),
                Step::DeleteRoute(..) | Step::DeleteTunnel(_) | Step::DeleteNeighbour(..) => prop_assert!(false, "{step:?}"),
                _ => {}
            }
        }
    }
}
