use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;
use nodeweir_model::arbitrary::{ip, seeded, slice};
use nodeweir_model::policy::{Labels, Lease, Namespace, Peer, Planner, Pod, Policy, Port, Requirement, Rule, Selector};
use nodeweir_model::services::{Name, Service, ServicePort, Slice};
use nodeweir_model::{Family, Protocol};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

#[derive(Clone, Debug)]
enum Change {
    Pod(Name, Option<Pod>),
    Namespace(String, Namespace),
    Policy(Name, Option<Policy>),
    Lease(Option<(u8, Name)>),
    DnsService(Option<Service>),
    DnsSlice(Name, Option<Slice>),
}

fn apply(planner: &mut Planner, change: &Change) {
    match change.clone() {
        Change::Pod(name, pod) => planner.set_pod(name, pod),
        Change::Namespace(name, namespace) => planner.set_namespace(&name, Some(namespace)),
        Change::Policy(name, Some(policy)) => planner.set_policy(name, policy),
        Change::Policy(name, None) => {
            planner.delete_policy(&name);
            planner.settle_policy(&name, false);
        }
        Change::Lease(lease) => planner.set_leases(
            lease.map(|(host, pod)| (ip(Family::V4, 244, host), Lease { pod, uid: None })).into_iter().collect(),
        ),
        Change::DnsService(service) => planner.cluster_dns.set_service(service),
        Change::DnsSlice(name, slice) => planner.cluster_dns.set_slice(name, slice),
    }
}

fn change() -> impl Strategy<Value = Change> {
    let name = || ("[ab]", "[xyz]").prop_map(|(namespace, name)| Name::new(&namespace, &name));
    let labels = || option::of("[12]").prop_map(|value| Labels::new(value.as_deref().map(|value| ("k", value))));
    let requirement =
        |(value, wanted): (String, _)| Requirement { key: "k".into(), values: vec![value.into()], wanted };
    let selector = move || vec(("[12]", any::<bool>()).prop_map(requirement), 0..2).prop_map(Selector);
    let pod = (0..3_i64, any::<bool>(), 1..5_u8, labels(), 8080..8082_u16).prop_map(
        |(created, is_local, host, labels, port)| {
            let (addresses, named_ports) =
                ([ip(Family::V4, 244, host)].into(), [("web".into(), Protocol::Tcp, port)].into());
            Pod { created, is_local, addresses, labels, named_ports, ..Pod::default() }
        },
    );
    let policy = (selector(), selector(), selector()).prop_map(|(pods, namespaces, peers)| {
        let ports = Some(vec![Port::Named { protocol: Protocol::Tcp, name: "web".into() }]);
        let peers = Some(vec![Peer::Pods { namespaces, pods: peers }]);
        Policy { pods, rules: [ports, None].map(|ports| Some(vec![Rule { peers: peers.clone(), ports }])) }
    });
    let dns_port = ServicePort { name: "UDP".into(), protocol: Protocol::Udp, port: 53, node_port: None };
    let dns = Service { ports: [dns_port].into(), ..Service::default() };
    prop_oneof![
        4 => (name(), option::weighted(0.8, pod)).prop_map(|(name, pod)| Change::Pod(name, pod)),
        2 => ("[ab]", labels()).prop_map(|(name, labels)| Change::Namespace(name, Namespace { labels, ..Namespace::default() })),
        2 => (name(), option::weighted(0.7, policy)).prop_map(|(name, policy)| Change::Policy(name, policy)),
        1 => option::of((1..5_u8, name())).prop_map(Change::Lease),
        1 => option::weighted(0.9, Just(dns)).prop_map(Change::DnsService),
        1 => (name(), option::of(slice())).prop_map(|(name, slice)| Change::DnsSlice(name, slice)),
    ]
}

#[test]
fn a_namespaces_successor_is_free_of_its_policies() {
    let (mut planner, name) = (Planner::default(), Name::new("a", "x"));
    planner.set_namespace("a", Some(Namespace { uid: "old".into(), ..Namespace::default() }));
    planner.set_pod(
        name.clone(),
        Some(Pod { is_local: true, addresses: [ip(Family::V4, 244, 1)].into(), ..Pod::default() }),
    );
    planner.set_policy(name.clone(), Policy { rules: [Some(Vec::new()), None], ..Policy::default() });
    planner.delete_policy(&name);
    planner.settle_policy(&name, true);
    planner.plan();
    assert_eq!(planner.rulings().len(), 1);
    planner.set_namespace("a", Some(Namespace { uid: "new".into(), ..Namespace::default() }));
    planner.plan();
    assert_eq!(planner.rulings().len(), 0);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn steps_add_up_to_one_plan(changes in vec(change(), 1..40)) {
        let (mut stepwise, mut at_once) = (Planner::default(), Planner::default());
        let mut told = HashMap::<_, BTreeSet<_>>::new();
        for change in &changes {
            [&mut stepwise, &mut at_once].into_iter().for_each(|planner| apply(planner, change));
            let plan = stepwise.plan();
            for (group, member, came) in plan.members {
                let members = told.get_mut(&group).unwrap();
                let was_news = if came { members.insert(member) } else { members.remove(&member) };
                prop_assert!(was_news);
            }
            if plan.rulings {
                told = stepwise.groups().iter().map(|(group, all)| (group.clone(), told.get(group).unwrap_or(all).clone())).collect();
            }
        }
        at_once.plan();
        prop_assert_eq!((stepwise.rulings(), &told), (at_once.rulings(), at_once.groups()));
        prop_assert_eq!(stepwise.barred_from_cache(), at_once.barred_from_cache());
    }

    #[test]
    fn a_block_holds_its_range_less_its_exceptions(except in vec((any::<u8>(), 24..=32_u8), 0..5), host in any::<u8>()) {
        let range = |(host, prefix)| IpNet::new_assert(ip(Family::V4, 1, host), prefix).trunc();
        let (except, address): (Vec<_>, _) = (except.into_iter().map(range).collect(), ip(Family::V4, 1, host));
        let Peer::Ranges(ranges) = Peer::block(range((0, 24)), &except) else { unreachable!() };
        let holding = ranges.iter().filter(|range| range.contains(&address)).count();
        prop_assert_eq!(holding, usize::from(!except.iter().any(|hole| hole.contains(&address))));
    }
}
