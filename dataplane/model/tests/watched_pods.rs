//! A node that watches only some pods, against one that knows them all.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nodeweir_model::arbitrary::{ip, seeded};
use nodeweir_model::directory::*;
use nodeweir_model::policy::*;
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use proptest::collection::{btree_set, vec};
use proptest::option;
use proptest::prelude::*;

const NAMESPACES: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Debug)]
enum Step {
    Policy(Name, Option<Policy>),
    ClusterPolicy(Name, Option<ClusterPolicy>),
    Namespace(usize, Labels),
    /// Each namespace has one local pod.
    LocalPod(usize, Labels),
    RemotePod(u8, Labels),
    /// One of the open watches completes its list.
    List(prop::sample::Index),
    Wait(Duration),
}

fn labels() -> impl Strategy<Value = Labels> {
    option::of("[12]").prop_map(|value| Labels::new(value.as_deref().map(|value| ("k", value))))
}

fn selector() -> impl Strategy<Value = Selector> {
    let requirement = |(values, wanted): (BTreeSet<String>, _)| Requirement {
        key: "k".into(),
        values: values.into_iter().map(Into::into).collect(),
        wanted,
    };
    vec((btree_set("[12]", 0..3), prop::bool::weighted(0.8)).prop_map(requirement), 0..3).prop_map(Selector)
}

fn ports() -> impl Strategy<Value = Option<Vec<Port>>> {
    option::weighted(0.15, Just(vec![Port::Named { protocol: Protocol::Tcp, name: "web".into() }]))
}

fn anywhere() -> impl Strategy<Value = PodPeer> {
    (selector(), selector()).prop_map(|(namespaces, pods)| PodPeer::Anywhere { namespaces, pods })
}

fn policy(namespace: &'static str) -> impl Strategy<Value = Policy> {
    let neighbours = selector().prop_map(move |pods| PodPeer::Neighbours { namespace: namespace.into(), pods });
    let peers = option::weighted(0.9, vec(prop_oneof![neighbours, anywhere()].prop_map(Peer::Pods), 1..3));
    let rule = (peers, ports()).prop_map(|(peers, ports)| vec![NetworkPolicyRule { peers, ports }]);
    (selector(), prop::array::uniform2(option::of(rule))).prop_map(|(pods, rules)| Policy {
        pods,
        rules,
        ..Policy::default()
    })
}

fn cluster_policy() -> impl Strategy<Value = ClusterPolicy> {
    let action = prop::sample::select(vec![Action::Accept, Action::Accept, Action::Deny, Action::Pass]);
    let peers = option::weighted(0.8, vec(anywhere().prop_map(ClusterPeer::Pods), 1..2));
    let rule =
        (action, peers, ports()).prop_map(|(action, peers, ports)| ClusterRule { name: None, action, peers, ports });
    (selector(), selector(), prop::array::uniform2(vec(rule, 0..3))).prop_map(|(namespaces, pods, rules)| {
        ClusterPolicy { tier: Tier::Admin, priority: 1, mode: Mode::Enforce, namespaces, pods, rules }
    })
}

fn step() -> impl Strategy<Value = Step> {
    let policy = (prop::sample::select(&NAMESPACES[..]), "[xy]").prop_flat_map(|(namespace, name)| {
        option::weighted(0.7, policy(namespace)).prop_map(move |it| Step::Policy(Name::new(namespace, &name), it))
    });
    prop_oneof![
        5 => policy,
        1 => ("[xy]", option::of(cluster_policy())).prop_map(|(name, it)| Step::ClusterPolicy(Name::new("", &name), it)),
        1 => (0..3_usize, labels()).prop_map(|(namespace, labels)| Step::Namespace(namespace, labels)),
        2 => (0..3_usize, labels()).prop_map(|(namespace, labels)| Step::LocalPod(namespace, labels)),
        2 => (0..9_u8, labels()).prop_map(|(number, labels)| Step::RemotePod(number, labels)),
        6 => any::<prop::sample::Index>().prop_map(Step::List),
        1 => prop::sample::select(vec![11, 130, 1000]).prop_map(|seconds| Step::Wait(Duration::from_secs(seconds))),
    ]
}

fn pod(address: IpAddr, labels: Labels) -> Pod {
    Pod {
        addresses: [address].into(),
        labels,
        named_ports: [("web".into(), Protocol::Tcp, 80)].into(),
        ..Pod::default()
    }
}

fn local_address(namespace: usize) -> IpAddr {
    ip(Family::V4, 244, 1 + namespace as u8)
}

fn remote_name(number: u8) -> Name {
    Name::new(NAMESPACES[usize::from(number % 3)], &format!("remote{number}"))
}

fn remote_address(number: u8) -> IpAddr {
    ip(Family::V4, 244, 100 + number)
}

fn apply(planner: &mut Planner, step: Step) {
    match step {
        Step::Policy(name, Some(policy)) => planner.set_policy(name, policy),
        Step::Policy(name, None) => {
            planner.delete_policy(&name);
            planner.settle_policy(&name);
        }
        Step::ClusterPolicy(name, policy) => planner.set_cluster_policy(name, policy),
        Step::Namespace(at, labels) => {
            planner.set_namespace(NAMESPACES[at], Some(Namespace { labels, ..Namespace::default() }))
        }
        Step::LocalPod(at, labels) => {
            let pod = Pod { is_local: true, ..pod(local_address(at), labels) };
            planner.set_pod(Name::new(NAMESPACES[at], "local"), Some(pod));
        }
        Step::RemotePod(..) | Step::List(_) | Step::Wait(_) => unreachable!(),
    }
}

fn verdicts(planner: &Planner) -> Vec<bool> {
    let allows = |direction: Direction, client, server: IpAddr| {
        let connection = Connection { client, server: (server, 80).into(), protocol: Protocol::Tcp };
        planner.judge(direction.into(), connection, Instant::now()).is_none_or(|decision| decision.allowed)
    };
    let pairs = (0..3).flat_map(|local| (0..9).map(move |remote| (local_address(local), remote_address(remote))));
    pairs
        .flat_map(|(local, remote)| {
            [allows(Direction::Ingress, remote, local), allows(Direction::Egress, local, remote)]
        })
        .collect()
}

struct Simulation {
    backlog: Backlog<Step>,
    /// It has only the pods of the listed scopes.
    watching: Planner,
    /// It gets the same changes at the same time, and has all pods.
    knowing: Planner,
    remote: BTreeMap<u8, Labels>,
    now: Instant,
}

impl Simulation {
    fn new(address_source: AddressSource) -> Self {
        let planner = || {
            let mut planner = Planner::default();
            let pod_addresses = vec![ip(Family::V4, 244, 1)..=ip(Family::V4, 244, 200)];
            planner.set_node(
                "all",
                (address_source == AddressSource::OurPlugin).then(|| Node { pod_addresses, ..Node::default() }),
            );
            for at in 0..3 {
                apply(&mut planner, Step::Namespace(at, Labels::new([("k", ["1", "2", "3"][at])])));
                apply(&mut planner, Step::LocalPod(at, Labels::new([("k", "1")])));
            }
            planner
        };
        let remote =
            (0..9).map(|number| (number, Labels::new([("k", ["1", "2", "3"][usize::from(number / 3)])]))).collect();
        Self {
            backlog: Backlog::new(address_source),
            watching: planner(),
            knowing: planner(),
            remote,
            now: Instant::now(),
        }
    }

    fn take(&mut self, step: Step) {
        let prospect = match step.clone() {
            Step::Policy(name, policy) => Some(Prospect::of_policy(&name, policy.as_ref())),
            Step::ClusterPolicy(name, policy) => Some(Prospect::ClusterPolicy { name, policy }),
            Step::Namespace(at, labels) => {
                Some(Prospect::Namespace { namespace: NAMESPACES[at].into(), labels: Some(labels) })
            }
            Step::LocalPod(at, labels) => {
                Some(Prospect::LocalPod { name: Name::new(NAMESPACES[at], "local"), labels: Some(labels) })
            }
            Step::RemotePod(number, labels) => self.remote.insert(number, labels).and(None),
            Step::List(index) => {
                let open: Vec<PodScope> = self.backlog.scopes.iter().cloned().collect();
                if !open.is_empty() {
                    self.backlog.scopes.note_listed(index.get(&open));
                }
                None
            }
            Step::Wait(time) => {
                self.now += time;
                None
            }
        };
        if let Some(prospect) = prospect {
            self.backlog.hold(prospect, step, self.now);
        }
        self.sync();
    }

    fn sync(&mut self) {
        for round in 0.. {
            assert!(round < 10);
            let released = self.backlog.release(&self.watching, self.now);
            if released.is_empty() {
                break;
            }
            for step in released {
                apply(&mut self.watching, step.clone());
                apply(&mut self.knowing, step);
            }
        }
        let scopes = &self.backlog.scopes;
        for (&number, labels) in &self.remote {
            let name = remote_name(number);
            let is_watched = scopes.iter().any(|scope| scopes.covers(scope) && scope.has(name.namespace(), labels));
            let pod = pod(remote_address(number), labels.clone());
            self.watching.set_pod(name.clone(), is_watched.then(|| pod.clone()));
            self.knowing.set_pod(name, Some(pod));
        }
        self.watching.plan();
        self.knowing.plan();
    }

    fn list_all(&mut self) {
        for _ in 0..4 {
            let open: Vec<PodScope> = self.backlog.scopes.iter().cloned().collect();
            open.iter().for_each(|scope| self.backlog.scopes.note_listed(scope));
            self.sync();
        }
    }
}

fn address_source() -> impl Strategy<Value = AddressSource> {
    prop_oneof![3 => Just(AddressSource::OurPlugin), 1 => Just(AddressSource::AnotherPlugin)]
}

fn scope() -> impl Strategy<Value = PodScope> {
    let requirement = ("[a-f]", btree_set("[a-z]", 1..12)).prop_map(|(key, values)| Requirement {
        key: key.into(),
        values: values.into_iter().map(Into::into).collect(),
        wanted: true,
    });
    let namespace = option::weighted(0.97, "[a-j][a-j]");
    (namespace, vec(requirement, 1..3)).prop_map(|(namespace, all)| PodScope::new(namespace.as_deref(), &Selector(all)))
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn nothing_opens_for_want_of_a_list_and_all_agrees_once_it_is_there(source in address_source(), steps in vec(step(), 1..30)) {
        let mut simulation = Simulation::new(source);
        for step in steps {
            simulation.take(step);
            let [watching, knowing] = [&simulation.watching, &simulation.knowing].map(verdicts);
            prop_assert!(watching.iter().zip(&knowing).all(|(watching, knowing)| watching <= knowing));
            prop_assert!(!simulation.backlog.has_all_pods() || watching == knowing);
        }
        simulation.list_all();
        prop_assert!(simulation.backlog.is_empty() && simulation.backlog.has_all_pods());
        prop_assert_eq!(verdicts(&simulation.watching), verdicts(&simulation.knowing));
    }

    /// A namespace that policies newly match gets its rights when it has been listed, and so is left out.
    #[test]
    fn nothing_closes_while_the_lists_come_in_time(source in address_source(), steps in vec(step(), 1..30)) {
        let mut simulation = Simulation::new(source);
        for step in steps.into_iter().filter(|step| !matches!(step, Step::Namespace(..))) {
            if matches!(step, Step::Wait(_)) {
                simulation.list_all();
            }
            simulation.take(step);
            prop_assert_eq!(verdicts(&simulation.watching), verdicts(&simulation.knowing));
        }
    }

    #[test]
    fn few_watches_cover_any_needs_and_none_ends_before_its_successor_has_listed(rounds in vec(vec(scope(), 0..70), 1..5)) {
        let mut open = OpenScopes::default();
        let mut now = Instant::now();
        let mut applied = Vec::new();
        for needs in rounds {
            let wanted = PodScope::merge(applied.iter().chain(&needs));
            for _ in 0..3 {
                open.update(&wanted, now);
                prop_assert!(open.iter().count() <= 73 && applied.iter().all(|need| open.covers(need)));
                Vec::from_iter(open.iter().cloned()).iter().for_each(|scope| open.note_listed(scope));
            }
            prop_assert!(needs.iter().all(|need| open.covers(need)));
            applied = needs;
            now += Duration::from_secs(70);
        }
        for _ in 0..2 {
            open.update(&BTreeSet::new(), now);
            now += Duration::from_mins(15);
        }
        prop_assert_eq!(open.iter().count(), 0);
    }
}

#[test]
fn a_requirement_that_the_api_server_would_refuse_widens_the_scope() {
    let selector = |key: &str, value: &str| {
        PodScope::new(None, &Selector(vec![Requirement { key: key.into(), values: vec![value.into()], wanted: true }]))
    };
    assert_eq!(selector("app.kubernetes.io/name", "Web_1").label_selector(), "app.kubernetes.io/name in (Web_1)");
    for (key, value) in
        [("a", ""), ("a", "b),c in (d"), ("a b", "c"), ("A/b", "c"), ("a/b/c", "d"), ("a", &"b".repeat(64))]
    {
        assert_eq!(selector(key, value), PodScope::ALL);
    }
}

#[test]
fn a_pod_of_a_deleted_node_loses_its_address_when_a_new_node_gets_the_range() {
    let mut planner = Planner::default();
    let address = remote_address(0);
    let node = |created| Some(Node { created, pod_addresses: vec![address..=address], ..Node::default() });
    planner.set_pod(remote_name(0), Some(Pod { created: 10, node: "old".into(), ..pod(address, Labels::default()) }));
    for (name, node, is_owner) in [
        ("old", node(20), true),
        ("new", node(30), false),
        ("new", node(5), true),
        ("old", None, false),
        ("old", node(20), true),
        ("new", None, true),
        ("old", None, true),
    ] {
        assert!(planner.set_node(name, node));
        planner.plan();
        assert_eq!(planner.owner(address).is_some(), is_owner);
    }
}
