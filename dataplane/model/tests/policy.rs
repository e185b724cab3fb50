use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use nodeweir_model::arbitrary::{ip, seeded, slice};
use nodeweir_model::directory::*;
use nodeweir_model::policy::*;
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
    Node(String, Option<NodeAliases>),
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
            planner.settle_policy(&name);
        }
        Change::Lease(lease) => {
            _ = planner.set_leases(
                lease
                    .map(|(host, pod)| (ip(Family::V4, 244, host), LeaseHolder { pod, uid: None }))
                    .into_iter()
                    .collect(),
            )
        }
        Change::Node(name, node) => _ = planner.set_aliases(&name, node),
        Change::DnsService(service) => planner.cluster_dns.set_service(service),
        Change::DnsSlice(name, slice) => planner.cluster_dns.set_slice(name, slice.map(Into::into)),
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
            let addresses = [ip(Family::V4, 244, host)].into();
            let named_ports = [("web".into(), Protocol::Tcp, port)].into();
            Pod { created, is_local, addresses, labels, named_ports, ..Pod::default() }
        },
    );
    let policy = (selector(), selector(), selector()).prop_map(|(pods, namespaces, peers)| {
        let ports = Some(vec![Port::Named { protocol: Protocol::Tcp, name: "web".into() }]);
        let block = Peer::Block { range: ip(Family::V4, 1, 1).into(), except: Vec::new() };
        let peers = Some(vec![Peer::Pods(PodPeer::Anywhere { namespaces, pods: peers }), block]);
        Policy {
            pods,
            rules: [ports, None].map(|ports| Some(vec![NetworkPolicyRule { peers: peers.clone(), ports }])),
            ..Policy::default()
        }
    });
    let node = (0..2_i64, 1..5_u8, 1..3_u8).prop_map(|(created, gateway, address)| NodeAliases {
        created,
        gateways: vec![(ip(Family::V4, 244, gateway), ip(Family::V4, 1, address))],
    });
    let dns_port = ServicePort { name: "UDP".into(), protocol: Protocol::Udp, port: 53, node_port: None };
    let dns = Service { ports: [dns_port].into(), ..Service::default() };
    prop_oneof![
        4 => (name(), option::weighted(0.8, pod)).prop_map(|(name, pod)| Change::Pod(name, pod)),
        2 => ("[ab]", labels()).prop_map(|(name, labels)| Change::Namespace(name, Namespace { labels, ..Namespace::default() })),
        2 => (name(), option::weighted(0.7, policy)).prop_map(|(name, policy)| Change::Policy(name, policy)),
        1 => option::of((1..5_u8, name())).prop_map(Change::Lease),
        2 => ("[mn]", option::of(node)).prop_map(|(name, node)| Change::Node(name, node)),
        1 => option::weighted(0.9, Just(dns)).prop_map(Change::DnsService),
        1 => (name(), option::of(slice())).prop_map(|(name, slice)| Change::DnsSlice(name, slice)),
    ]
}

fn remote(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0b00_0000 + number).into()
}

fn allows(planner: &Planner, client: IpAddr, server: IpAddr) -> bool {
    let connection = Connection { client, server: (server, 80).into(), protocol: Protocol::Tcp };
    planner.judge(Direction::Ingress.into(), connection, Instant::now()).is_none_or(|decision| decision.allowed)
}

/// What a kernel holds that has taken every diff. It refuses what a real one would.
#[derive(Debug, Default, PartialEq)]
struct SimulatedTable {
    sets: HashSet<Arc<Set>>,
    chains: HashSet<Arc<PolicyChain>>,
    elements: HashSet<Element>,
}

impl SimulatedTable {
    fn take(&mut self, diff: Diff) {
        for (set, members) in diff.sets {
            self.elements.extend(members.into_iter().map(|member| Element::Member(set.clone(), member)));
            assert!(self.sets.insert(set));
        }
        assert!(diff.chains.into_iter().all(|chain| self.chains.insert(chain)));
        assert!(diff.withdrawn.iter().all(|element| self.elements.remove(element)));
        assert!(diff.added.iter().all(|element| !diff.removed.contains(element)));
        assert!(diff.removed.iter().all(|element| self.elements.remove(element)));
        assert!(diff.added.into_iter().all(|element| self.elements.insert(element)));
        assert!(diff.unused_chains.iter().all(|chain| self.chains.remove(chain)));
        assert!(diff.unused_sets.iter().all(|set| self.sets.remove(set)));
        self.elements.retain(|element| !matches!(element, Element::Member(set, _) if diff.unused_sets.contains(set)));
    }
}

/// A node with one pod in each of some namespaces, in a cluster with many more.
struct Cluster {
    planner: Planner,
    layout: Layout,
}

impl Cluster {
    fn new(crowd: u32) -> Self {
        let mut this = Self { planner: Planner::default(), layout: Layout::new(Family::V4) };
        this.label_namespace("crowd", "old");
        (0..crowd).for_each(|number| this.set_remote("crowd", number, true));
        this
    }

    fn label_namespace(&mut self, name: &str, value: &str) {
        self.planner
            .set_namespace(name, Some(Namespace { labels: Labels::new([("k", value)]), ..Namespace::default() }));
    }

    fn set_remote(&mut self, namespace: &str, number: u32, exists: bool) {
        let pod = Pod { addresses: [remote(number)].into(), ..Pod::default() };
        self.planner.set_pod(Name::new(namespace, &number.to_string()), exists.then_some(pod));
    }

    /// The namespace is named after its pod's last byte.
    fn allow(&mut self, host: u8, created: i64, rules: Vec<NetworkPolicyRule>) {
        let pod = Pod { is_local: true, addresses: [ip(Family::V4, 244, host)].into(), ..Pod::default() };
        self.planner.set_pod(Name::new(&host.to_string(), "pod"), Some(pod));
        let policy = Policy { created, rules: [Some(rules), None], ..Policy::default() };
        self.planner.set_policy(Name::new(&host.to_string(), &created.to_string()), policy);
    }

    fn commit(&mut self) -> (Diff, Vec<String>) {
        let changes = self.planner.plan();
        (
            self.layout.update(&self.planner, &changes, UpdateScope::All),
            changes.refusals.iter().map(|it| it.object.to_string()).collect(),
        )
    }

    fn crowd_reaches(&self, host: u8) -> bool {
        allows(&self.planner, remote(0), ip(Family::V4, 244, host))
    }
}

/// Each selects every pod, and no two are equal.
fn everyone(variant: usize) -> Peer {
    let pods = Selector(vec![Requirement { key: variant.to_string().into(), values: Vec::new(), wanted: false }]);
    Peer::Pods(PodPeer::Anywhere { namespaces: Selector::default(), pods })
}

fn a_rule_each(peers: impl Iterator<Item = Peer>) -> Vec<NetworkPolicyRule> {
    peers.map(|peer| NetworkPolicyRule { peers: Some(vec![peer]), ports: None }).collect()
}

#[test]
fn a_rule_is_a_few_clauses_and_a_change_costs_what_it_changes() {
    let mut cluster = Cluster::new(2000);
    let blocks =
        (0..5000).map(|number| Peer::Block { range: remote(1 << 20 | (2 * number)).into(), except: Vec::new() });
    let ports = (0..1000).map(|number| Port::Range { protocol: Protocol::Tcp, first: 2 * number, last: 2 * number });
    let rule =
        NetworkPolicyRule { peers: Some((0..100).map(everyone).chain(blocks).collect()), ports: Some(ports.collect()) };
    cluster.allow(1, 0, vec![rule.clone()]);
    let (diff, _) = cluster.commit();
    let clauses: usize = diff.chains.iter().map(|chain| chain.clauses(Family::V4).count()).sum();
    assert_eq!((diff.sets.len(), diff.sets.iter().map(|it| it.1.len()).sum::<usize>(), clauses), (3, 2000, 5));

    // Another namespace's equal rule shares the sets.
    cluster.allow(2, 0, vec![rule]);
    assert_eq!(cluster.commit().0.sets.len(), 0);
    cluster.label_namespace("small", "old");
    cluster.set_remote("small", 9999, true);
    let (diff, _) = cluster.commit();
    assert_eq!((diff.added.len(), diff.removed.len(), diff.sets.len() + diff.chains.len()), (1, 0, 0));
    cluster.label_namespace("crowd", "new");
    let (diff, _) = cluster.commit();
    assert_eq!(diff.added.len() + diff.removed.len() + diff.sets.len() + diff.chains.len(), 0);
}

#[test]
fn small_policies_are_written_ahead_of_large_ones() {
    let mut cluster = Cluster::new(1000);
    let mut table = SimulatedTable::default();
    for first in [0, 100] {
        cluster.allow(1, 0, a_rule_each((first..first + 40).map(everyone)));
        cluster.allow(2, 0, a_rule_each([everyone(first + 50)].into_iter()));
        cluster.set_remote("crowd", first as u32, false);
        let changes = cluster.planner.plan();
        let small = cluster.layout.update(&cluster.planner, &changes, UpdateScope::Small);
        let rest = cluster.layout.update(&cluster.planner, &PolicyChanges::default(), UpdateScope::All);
        assert_eq!([small.sets.len(), rest.sets.len()], [1, 40]);
        [small, rest].into_iter().for_each(|diff| table.take(diff));
    }
    let mut loaded = SimulatedTable::default();
    loaded.take(Layout::new(Family::V4).update(&cluster.planner, &PolicyChanges::default(), UpdateScope::All));
    assert!(table == loaded);
}

#[test]
fn a_rules_id_outlasts_edits_of_the_others() {
    let mut cluster = Cluster::new(1);
    let mut reason = |rules| {
        cluster.allow(1, 0, rules);
        cluster.commit();
        let to = Connection { client: remote(0), server: (ip(Family::V4, 244, 1), 80).into(), protocol: Protocol::Tcp };
        let Reason::Rule(rule) = cluster.planner.judge(Direction::Ingress.into(), to, Instant::now()).unwrap().reason
        else {
            panic!()
        };
        (rule.id.to_string(), rule.number)
    };
    let other = NetworkPolicyRule {
        peers: None,
        ports: Some(vec![Port::Range { protocol: Protocol::Udp, first: 1, last: 1 }]),
    };
    let first = reason(vec![NetworkPolicyRule::default()]);
    let moved = reason(vec![other, NetworkPolicyRule::default()]);
    assert_eq!([first, moved], [("87e8b82b3c4a2b2d81b088fa".into(), 1), ("87e8b82b3c4a2b2d81b088fa".into(), 2)]);
}

#[test]
fn a_policy_past_a_limit_is_never_built_and_isolates_until_it_fits() {
    let mut cluster = Cluster::new(1000);
    cluster.allow(1, 0, a_rule_each((0..300).map(everyone)));
    cluster.allow(2, 0, a_rule_each((0..1).map(everyone)));
    cluster.allow(3, 0, vec![NetworkPolicyRule::default(); POLICY_LIMIT.rules]);
    cluster.allow(4, 0, a_rule_each((0..=POLICY_LIMIT.sets).map(everyone)));
    cluster.allow(
        5,
        0,
        vec![NetworkPolicyRule { peers: Some((0..=POLICY_LIMIT.terms).map(everyone).collect()), ports: None }],
    );
    cluster.set_remote("crowd", 1000, true);
    let (diff, refused) = cluster.commit();
    assert_eq!((refused, diff.sets.len()), (["1/0", "3/0", "4/0", "5/0"].map(String::from).into(), 1));
    assert_eq!([1, 2, 3, 4, 5].map(|host| cluster.crowd_reaches(host)), [false, true, false, false, false]);

    cluster.set_remote("crowd", 1000, false);
    assert_eq!((cluster.commit().1.len(), cluster.crowd_reaches(1)), (0, true));
    cluster.set_remote("crowd", 1000, true);
    let (diff, refused) = cluster.commit();
    assert_eq!((refused, diff.unused_sets.len(), cluster.crowd_reaches(1)), (vec!["1/0".into()], 299, false));
}

#[test]
fn a_full_namespace_refuses_its_newest_policy_and_a_full_node_its_largest_namespace() {
    let mut cluster = Cluster::new(1000);
    let sets = |first, count| a_rule_each((first..first + count).map(everyone));
    cluster.allow(1, 2, sets(0, 200));
    cluster.allow(1, 1, sets(200, 200));
    cluster.allow(1, 3, sets(400, 90));
    assert_eq!(cluster.planner.plan().refusals.iter().map(|it| it.object.as_str()).collect::<Vec<_>>(), ["1/2"]);
    (2..5).for_each(|host| cluster.allow(host, 0, sets(1000 * usize::from(host), 280)));
    cluster.allow(9, 9, sets(9000, 1));
    assert_eq!(cluster.planner.plan().refusals.iter().map(|it| it.object.as_str()).collect::<Vec<_>>(), ["1/1"]);
    assert_eq!([2, 3, 4, 9].map(|host| cluster.crowd_reaches(host)), [true; 4]);
}

#[test]
fn gateways_count_towards_the_limits_only_where_they_change_a_set() {
    let mut cluster = Cluster::new(0);
    for number in 0..1000 {
        let gateways = vec![(remote(1 << 20 | number << 8 | 1), remote(number))];
        cluster.planner.set_aliases(&number.to_string(), Some(NodeAliases { created: 0, gateways }));
    }
    let distinct_blocks = |prefix| {
        let range = IpNet::new_assert(remote(0), prefix);
        a_rule_each((0..200).map(|number| Peer::Block { range, except: vec![remote(2000 + number).into()] }))
    };
    cluster.allow(1, 0, distinct_blocks(8));
    cluster.allow(2, 0, distinct_blocks(16));
    let (diff, refused) = cluster.commit();
    assert_eq!((refused, diff.sets.len()), (vec!["2/0".into()], 200));
}

#[test]
fn while_the_leases_are_unknown_an_isolated_address_with_no_pod_stays_isolated() {
    let mut planner = Planner::default();
    let address = ip(Family::V4, 244, 1);
    planner.presume_local([address]);
    planner.plan();
    assert!(!allows(&planner, remote(0), address));
    planner.set_leases(Default::default());
    planner.plan();
    assert!(allows(&planner, remote(0), address));
}

#[test]
fn a_namespaces_successor_is_free_of_its_policies() {
    let mut planner = Planner::default();
    let name = Name::new("a", "x");
    planner.set_namespace("a", Some(Namespace { uid: "old".into(), ..Namespace::default() }));
    planner.set_pod(
        name.clone(),
        Some(Pod { is_local: true, addresses: [ip(Family::V4, 244, 1)].into(), ..Pod::default() }),
    );
    planner.set_policy(name.clone(), Policy { rules: [Some(Vec::new()), None], ..Policy::default() });
    planner.delete_policy(&name);
    planner.note_terminating(name.namespace());
    planner.settle_policy(&name);
    planner.plan();
    assert!(!allows(&planner, remote(0), ip(Family::V4, 244, 1)));
    planner.set_namespace("a", Some(Namespace { uid: "new".into(), ..Namespace::default() }));
    planner.plan();
    assert!(allows(&planner, remote(0), ip(Family::V4, 244, 1)));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn steps_add_up_to_one_plan(changes in vec(change(), 1..40)) {
        let mut stepwise = Planner::default();
        let mut at_once = Planner::default();
        let mut layout = Layout::new(Family::V4);
        let mut told = SimulatedTable::default();
        let mut loaded = SimulatedTable::default();
        for (number, change) in changes.iter().enumerate() {
            [&mut stepwise, &mut at_once].into_iter().for_each(|planner| apply(planner, change));
            if number % 7 == 6 {
                told.take(layout.close(&stepwise));
            }
            let plan = stepwise.plan();
            told.take(layout.update(&stepwise, &plan, UpdateScope::All));
        }
        let plan = at_once.plan();
        loaded.take(Layout::new(Family::V4).update(&at_once, &plan, UpdateScope::All));
        prop_assert_eq!(told, loaded);
    }

    #[test]
    fn blocks_hold_their_ranges_less_their_own_exceptions_and_treat_a_gateway_as_its_node(
        blocks in vec(((any::<u8>(), 24..=32_u8), vec((any::<u8>(), 24..=32_u8), 0..4)), 1..4),
        host in any::<u8>(),
        (node, is_gateway, has_pod) in (any::<u8>(), any::<bool>(), prop::bool::weighted(0.2)),
        direction in prop::sample::select(&Direction::ALL[..]),
    ) {
        let range = |&(host, prefix): &(u8, u8)| IpNet::new_assert(ip(Family::V4, 1, host), prefix);
        let [peer, node, own] = [(1, host), (1, node), (244, 1)].map(|it| ip(Family::V4, it.0, it.1));
        let peers = blocks.iter().map(|(whole, except)| Peer::Block { range: range(whole), except: except.iter().map(range).collect() });
        let rule = NetworkPolicyRule { peers: Some(peers.collect()), ports: None };
        let mut cluster = Cluster::new(0);
        cluster.allow(1, 0, Vec::new());
        let rules = Direction::ALL.map(|it| (it == direction).then(|| vec![rule.clone()]));
        cluster.planner.set_policy(Name::new("1", "0"), Policy { rules, ..Policy::default() });
        cluster.planner.set_aliases("far", is_gateway.then(|| NodeAliases { created: 0, gateways: vec![(peer, node)] }));
        let of_other_plugin = Pod { addresses: [peer].into(), ..Pod::default() };
        cluster.planner.set_pod(Name::new("other", "plugin"), has_pod.then_some(of_other_plugin));
        let (diff, _) = cluster.commit();

        let in_blocks = |ip: IpAddr| {
            let holds = |it| range(it).contains(&ip);
            blocks.iter().any(|(whole, except)| holds(whole) && !except.iter().any(holds))
        };
        let (client, server, expected) = match (direction, is_gateway && !has_pod) {
            (Direction::Ingress, is_alias) => (peer, own, in_blocks(if is_alias { node } else { peer })),
            (Direction::Egress, is_alias) => (own, peer, in_blocks(peer) && (!is_alias || in_blocks(node))),
        };
        let connection = Connection { client, server: (server, 80).into(), protocol: Protocol::Tcp };
        prop_assert_eq!(cluster.planner.judge(direction.into(), connection, Instant::now()).unwrap().allowed, expected);
        let written: Vec<_> = diff.sets.iter().flat_map(|it| it.0.address_ranges()).collect();
        prop_assert_eq!(written.iter().any(|it| it.contains(&peer)), expected);
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn an_unseen_pod_is_open_only_while_its_namespace_has_had_no_policy(before in vec(change(), 0..8), after in vec(change(), 0..8)) {
        let mut planner = Planner::default();
        let mut policies = HashSet::new();
        for change in &before {
            apply(&mut planner, change);
            match change {
                Change::Policy(name, Some(_)) if name.namespace() == "a" => policies.insert(name),
                Change::Policy(name, None) => policies.remove(name),
                _ => false,
            };
        }
        let unseen = ip(Family::V4, 244, 1);
        let mut is_open = policies.is_empty();
        apply(&mut planner, &Change::Lease(Some((1, Name::new("a", "unseen")))));
        planner.allow_unseen_pod(unseen);
        for change in after.iter().take_while(|change| !matches!(change, Change::Lease(_))) {
            apply(&mut planner, change);
            planner.plan();
            is_open &= !matches!(change, Change::Policy(name, Some(_)) if name.namespace() == "a");
            prop_assert_eq!([planner.has_planned(unseen), allows(&planner, remote(0), unseen)], [is_open; 2]);
        }
        // The address's next holder must be opened anew.
        apply(&mut planner, &Change::Lease(Some((1, Name::new("a", "next")))));
        planner.plan();
        prop_assert!(!planner.has_planned(unseen) && !allows(&planner, remote(0), unseen));
    }
}
