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
        let lookup = |&ip: &IpAddr| {
            let &(destination, target) = table.iter().find(|route| route.0.contains(&ip)).unwrap();
            (ip, NodeRoute::new(destination, target))
        };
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
    fn every_range_is_routed_or_reported_and_no_route_captures_an_older_node(cluster in cluster()) {
        let Plan { network, problems, .. } = cluster.plan();
        for range in cluster.nodes.values().flat_map(|peer| &peer.pod_ranges) {
            prop_assert!(network.routes.contains_key(range) || problems.iter().any(|it| it.0 == *range));
        }
        for range in &cluster.nodes["1"].pod_ranges {
            prop_assert_eq!(&network.routes[range], &Hop::Plain(Target::Unreachable));
        }
        for range in network.routes.keys() {
            let owner = cluster.nodes.values().filter(|peer| peer.pod_ranges.contains(range)).map(|it| it.created).max();
            let mut older = cluster.nodes.values().filter(|peer| Some(peer.created) <= owner);
            prop_assert!(!older.any(|peer| peer.addresses.iter().any(|ip| range.contains(ip))));
        }
    }

    #[test]
    fn a_node_with_a_pods_address_changes_no_route_of_another(
        mut cluster in cluster(),
        (network, created) in (100..110_u8, 0..9_i64),
        (has_ranges, is_running) in any::<(bool, bool)>(),
    ) {
        cluster.nodes.values_mut().for_each(|peer| peer.on_link = Some(Vec::new()));
        let before = cluster.plan();
        let addresses: Vec<_> = Family::ALL.map(|family| ip(family, network, 7)).into();
        let pod_ranges = if has_ranges { Family::ALL.map(|family| range(family, 200)).into() } else { Vec::new() };
        cluster.nodes.insert("odd".into(), Peer { addresses: addresses.clone(), pod_ranges, created, ..Peer::default() });
        let after = if is_running { cluster.plan_over(&before.network) } else { cluster.plan() };
        for (range, hop) in &before.network.routes {
            prop_assert_eq!(after.network.routes.get(range), Some(hop));
            let senders = &after.table_inputs[Family::of(range.addr())].as_ref().unwrap().nodes;
            prop_assert!(!addresses.iter().any(|&ip| range.contains(&ip) && senders.contains(&ip.into())));
        }
    }

    #[test]
    fn ipv6_keeps_its_least_mtu_on_any_uplink(mut cluster in cluster(), mtu in 1200..1400_u32) {
        cluster.mtu = mtu;
        let Plan { network, pod_mtu, narrow_path, .. } = cluster.plan();
        prop_assert!(pod_mtu >= 1280 && network.tunnels.iter().flatten().all(|it| it.mtu >= pod_mtu));
        for family in Family::ALL.into_iter().filter(|&family| network.tunnels[family].is_some()) {
            prop_assert!(narrow_path.unwrap_or(pod_mtu) + tunnel::overhead(family) <= mtu);
        }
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
