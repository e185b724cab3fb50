//! What hashing promises, and what a scheduler or affinity costs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use nodeweir_model::arbitrary::{ready_endpoint, seeded};
use nodeweir_model::services::*;
use nodeweir_model::{Family, Frontend, Protocol};
use proptest::collection::btree_set;
use proptest::prelude::*;
use proptest::sample::Index;

fn address(network: u8, host: u32) -> IpAddr {
    Ipv4Addr::from_bits(u32::from(network) << 24 | host).into()
}

fn endpoints(hosts: impl IntoIterator<Item = u32>, port: u16) -> Vec<SocketAddr> {
    hosts.into_iter().map(|host| (address(12, host), port).into()).collect()
}

/// The endpoints of evenly spaced hashes, at least one for each slot.
fn owners(endpoints: &[SocketAddr]) -> Vec<IpAddr> {
    let table = HashTable::of(endpoints);
    (0..1 << 13).map(|part| endpoints[table.owner_of(part << 19).unwrap()].ip()).collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn when_an_endpoint_leaves_few_clients_of_the_others_move(
        hosts in prop_oneof![btree_set(0..1000_u32, 2..20), btree_set(0..1000_u32, 20..140)],
        leaver: Index,
    ) {
        let mut endpoints = endpoints(hosts, 80);
        let before = owners(&endpoints);
        let left = endpoints.remove(leaver.index(endpoints.len())).ip();
        let others: Vec<_> = before.iter().zip(owners(&endpoints)).filter(|(old, _)| **old != left).collect();
        let moved = others.iter().filter(|(old, new)| *old != new).count();
        prop_assert!(moved * 12 <= others.len(), "{moved} of {}", others.len());
        prop_assert!(endpoints.len() >= 8 || moved == 0);
    }

    #[test]
    fn every_endpoint_gets_a_fair_share_whatever_its_port(hosts in btree_set(0..1000_u32, 1..140)) {
        let all = owners(&endpoints(hosts.clone(), 80));
        let mut shares = BTreeMap::<_, usize>::new();
        all.iter().for_each(|owner| *shares.entry(owner).or_default() += hosts.len());
        prop_assert_eq!(shares.len(), hosts.len());
        prop_assert!(shares.values().all(|share| (all.len() / 3..all.len() * 2).contains(share)), "{shares:?}");
        prop_assert_eq!(owners(&endpoints(hosts, 443)), all);
    }
}

#[test]
fn endpoints_that_share_an_address_all_get_clients() {
    let table = HashTable::of(&[80, 81, 82].map(|port| (address(12, 1), port).into()));
    assert_eq!(BTreeSet::from_iter((0..256).filter_map(|part| table.owner_of(part << 24))).len(), 3);
    assert_eq!(HashTable::of(&[]).owner_of(1), None);
}

/// During an upgrade, a client meets nodes of both versions.
#[test]
fn every_version_chooses_alike() {
    let frontend = Frontend::Address { ip: address(10, 1), protocol: Protocol::Tcp, port: 80 };
    let choices = |scheduler: Scheduler, count| {
        let connection = |host| HashInput { client: (address(11, host), 40000).into(), frontend };
        let endpoints = endpoints(0..count, 80);
        [1, 2, 3, 4].map(|host| endpoints.binary_search(&scheduler.endpoint_for(connection(host), &endpoints).unwrap()))
    };
    let all = [(Scheduler::SourceHash, 5), (Scheduler::SourceHash, 100), (Scheduler::Maglev, 100)];
    assert_eq!(
        all.map(|(scheduler, count)| choices(scheduler, count).map(Result::unwrap)),
        [[3, 1, 3, 2], [37, 69, 72, 68], [54, 41, 36, 69]]
    );
}

struct Node {
    planner: Planner,
    layout: Layout,
}

impl Node {
    fn new() -> Self {
        Self { planner: Planner::default(), layout: Layout::new(Masquerade::OffCluster) }
    }

    fn set(&mut self, number: u32, (scheduler, affinity_seconds): (&str, Option<u32>), hosts: std::ops::Range<u32>) {
        let name = Name::new("a", &number.to_string());
        let protocol = Protocol::Tcp;
        let ports = [ServicePort { name: "".into(), protocol, port: 80, node_port: None }].into();
        let cluster_ips = [address(10, number)].into();
        let scheduler = scheduler.into();
        let service = Service { cluster_ips, ports, scheduler, affinity_seconds, ..Service::default() };
        self.planner.set_service(name.clone(), Some(service));
        let endpoint = |host| ready_endpoint(address(12, host), Locality::Elsewhere);
        let ports = [SlicePort { name: "".into(), protocol, port: 80 }].into();
        let slice =
            Slice { service: name.clone(), family: Family::V4, ports, endpoints: hosts.map(endpoint).collect() };
        self.planner.set_slice(name, Some(slice));
    }

    fn commit(&mut self) -> Diff {
        self.layout.update(self.planner.plan().routes.iter().map(|it| (it.0, it.1.as_ref())))
    }
}

const STICKY: (&str, Option<u32>) = ("random", Some(10800));

#[test]
fn with_affinity_one_endpoints_change_writes_as_much_at_any_size() {
    let costs = |size| {
        let mut node = Node::new();
        node.set(1, STICKY, 0..size);
        node.commit();
        [1..size + 1, 1..size + 2].map(|hosts| {
            node.set(1, STICKY, hosts);
            let diff = node.commit();
            [diff.removed.len(), diff.added.len(), diff.chains.len()]
        })
    };
    assert_eq!([5, 20_000].map(costs), [[[2, 2, 0], [1, 4, 4]]; 2]);
}

#[test]
fn a_service_like_an_earlier_one_adds_no_chain_and_no_verdict() {
    for kind in [("random", None), STICKY, ("source-hash", None), ("maglev", Some(5))] {
        let mut node = Node::new();
        node.set(1, kind, 0..5);
        node.commit();
        node.set(2, kind, 5..10);
        let diff = node.commit();
        assert!(
            diff.chains.is_empty() && !diff.added.iter().any(|it| matches!(it, Element::Verdict { .. })),
            "{kind:?}"
        );
    }
}

#[test]
fn a_scheduler_that_is_unknown_or_does_not_fit_gives_way_to_random() {
    let mut node = Node::new();
    node.set(0, ("fastest\n", None), 0..2);
    node.set(1, ("maglev", None), 0..4097);
    (2..10).for_each(|number| node.set(number, ("maglev", None), 0..4096));
    let changes = node.planner.plan();
    let hashed = changes.routes.iter().flat_map(|it| &it.1).filter(|route| route.plan.scheduler.hashes());
    assert_eq!((changes.routes.len(), hashed.count(), changes.refusals.len()), (10, 5, 0));
    let causes: Vec<_> = changes.fallbacks.iter().map(|it| &*it.cause).collect();
    assert_eq!(causes[0], r#"the scheduler "fastest\n" is none of random, round-robin, source-hash, maglev"#);
    assert!(
        causes[1].ends_with("the limit is 200000") && causes[2].ends_with("the limit of 750000 elements"),
        "{causes:?}"
    );

    node.set(1, ("maglev", None), 0..4098);
    node.set(0, ("maglev", None), 0..2);
    assert_eq!((node.planner.plan().fallbacks.len(), node.planner.fallbacks().len()), (0, 4));
}

#[test]
fn handshakes_are_safe_only_if_no_endpoint_has_left() {
    let plan = |hosts| {
        let mut node = Node::new();
        node.set(1, ("random", None), hosts);
        node.planner.plan().routes.remove(0).1.unwrap().plan
    };
    let kept = [1..3, 0..4, 2..4, 1..2, 0..0].map(|hosts| plan(hosts).departed_since(&plan(1..3)).unwrap().is_empty());
    assert_eq!(kept, [true, true, false, false, false]);
}
