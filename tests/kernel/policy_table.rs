//! Packets through the policy table, and through its commits.

use std::time::{Duration, Instant};

use nodeweir_kernel::Nftables;
use nodeweir_kernel::policy::{PolicyTable, Settings};
use nodeweir_lab::*;
use nodeweir_model::directory::{Labels, Namespace, Pod, Requirement, Selector};
use nodeweir_model::policy::{
    Action, ClusterPeer, ClusterPolicy, ClusterRule, Direction, Mode, NetworkPolicyRule, Node, Peer, Planner, PodPeer,
    Policy, Port, Resolution, Tier, UpdateScope,
};
use nodeweir_model::services::Name;

use crate::{DUAL, Rig};

fn settings() -> Settings {
    Settings { dns_mark: Some(0x2000), checks_sources: true, ..Settings::default() }
}

/// Policies for the pod `vault`, with no agent.
struct Enforcer {
    nftables: Nftables,
    planner: Planner,
    tables: [PolicyTable; 2],
}

fn app(name: &str) -> Selector {
    Selector(vec![Requirement { key: "app".into(), values: vec![name.into()], wanted: true }])
}

fn from(name: &str) -> Peer {
    Peer::Pods(PodPeer::Neighbours { namespace: "default".into(), pods: app(name) })
}

fn selected(name: &str) -> ClusterPeer {
    ClusterPeer::Pods(PodPeer::Anywhere { namespaces: Selector::default(), pods: app(name) })
}

fn ports(protocol: Protocol, ranges: &[(u16, u16)]) -> Option<Vec<Port>> {
    Some(ranges.iter().map(|&(first, last)| Port::Range { protocol, first, last }).collect())
}

fn label(planner: &mut Planner, pod: &Host, app: &str) {
    let addresses = pod.addresses.clone().into();
    let labels = Labels::new([("app", app)]);
    planner.set_pod(Name::new("default", &pod.name), Some(Pod { is_local: true, addresses, labels, ..Pod::default() }));
}

impl Enforcer {
    fn new(node: &Host, pods: &[Host]) -> Self {
        let nftables = node.enter(Nftables::open).unwrap();
        let mut planner = Planner::default();
        nftables.lock_tables();
        planner.set_namespace("default", Some(Namespace::default()));
        pods.iter().for_each(|pod| label(&mut planner, pod, &pod.name));
        planner.plan();
        Self { tables: Self::load(&nftables, &planner), nftables, planner }
    }

    fn load(nftables: &Nftables, planner: &Planner) -> [PolicyTable; 2] {
        Family::ALL.map(|family| PolicyTable::load(nftables.clone(), family, settings(), planner).unwrap())
    }

    fn allow(&mut self, rules: Vec<NetworkPolicyRule>) {
        let policy = Policy { pods: app("vault"), rules: [Some(rules), None], ..Policy::default() };
        self.planner.set_policy(Name::new("default", "vault"), policy);
        self.commit();
    }

    /// Gives `vault` these Admin rules, each with one peer.
    fn decree(&mut self, direction: Direction, rules: impl IntoIterator<Item = (Action, ClusterPeer)>) {
        let (namespaces, mut all): (_, [Vec<_>; 2]) = Default::default();
        let rule = |(action, peer)| ClusterRule { name: None, action, peers: Some(vec![peer]), ports: None };
        all[direction as usize].extend(rules.into_iter().map(rule));
        let policy = ClusterPolicy {
            tier: Tier::Admin,
            priority: 0,
            mode: Mode::Enforce,
            namespaces,
            pods: app("vault"),
            rules: all,
        };
        self.planner.set_cluster_policy(Name::new("", "vault"), Some(policy));
        self.commit();
    }

    fn commit(&mut self) {
        let changes = self.planner.plan();
        self.tables.iter_mut().for_each(|table| table.update(&self.planner, &changes, UpdateScope::All).unwrap());
    }
}

#[test]
fn policies_judge_every_protocol() {
    let rig = Rig::new(&DUAL);
    let pods @ [vault, friend, stranger] = &["vault", "friend", "stranger"].map(|name| rig.add(name).0);
    let _servers = [vault.serve(PORT), vault.serve(7999)];
    let mut enforcer = Enforcer::new(&rig.node, pods);
    for (allowed, ranges) in
        PROTOCOLS.into_iter().zip([&[(8000, PORT)][..], &[(1, 2), (PORT, 65535)], &[(0, 0), (PORT, PORT)]])
    {
        enforcer.allow(vec![NetworkPolicyRule { peers: Some(vec![from("friend")]), ports: ports(allowed, ranges) }]);
        let (to, forbidden) = if allowed == Tcp { (vault.at(V4, PORT), Sctp) } else { (vault.at(V6, PORT), Tcp) };
        friend.reaches(allowed, to, &["vault"]);
        friend.is_blocked(forbidden, to, (&rig.node, to));
        stranger.is_blocked(allowed, to, (friend, to));
        friend.is_blocked(allowed, vault.at(V4, 7999), (&rig.node, vault.at(V4, 7999)));
    }
    assert!(PolicyTable::drops(&enforcer.nftables, V4, Direction::Ingress).unwrap() >= 2);
    rig.node.sh("nft list ruleset");
}

#[test]
#[should_panic(expected = "the control, friend to")]
fn silence_does_not_count_as_blocked_once_the_server_is_gone() {
    let rig = Rig::new(&DUAL);
    let pods @ [vault, friend, stranger] = &["vault", "friend", "stranger"].map(|name| rig.add(name).0);
    let server = vault.serve(PORT);
    let mut enforcer = Enforcer::new(&rig.node, pods);
    let to = vault.at(V4, PORT);
    enforcer.allow(vec![NetworkPolicyRule { peers: Some(vec![from("friend")]), ports: None }]);
    stranger.is_blocked(Tcp, to, (&rig.node, to));
    assert_eq!(friend.ask(Tcp, to).label(), "vault");
    drop(server);
    stranger.is_blocked(Tcp, to, (friend, to));
}

#[test]
fn no_commit_or_load_passes_a_denied_packet_or_drops_an_allowed_one() {
    let rig = Rig::new(&DUAL);
    let pods @ [vault, friend, stranger] = &["vault", "friend", "stranger"].map(|name| rig.add(name).0);
    let mut enforcer = Enforcer::new(&rig.node, pods);
    // The stranger is allowed some other port, and the port is allowed to some other peer.
    let rules = |round: u16| {
        let blocks = friend.addresses.iter().map(|&ip| Peer::Block { range: ip.into(), except: Vec::new() });
        let friend = if round.is_multiple_of(3) {
            vec![from("friend")]
        } else {
            blocks.chain([from(&round.to_string())]).collect()
        };
        vec![
            NetworkPolicyRule { peers: Some(vec![from("stranger")]), ports: ports(Udp, &[(1, 1), (3, 3 + round % 5)]) },
            NetworkPolicyRule { peers: Some(friend), ports: ports(Udp, &[(round, round), (4000, 4001)]) },
        ]
    };
    enforcer.allow(rules(0));
    // A sink overflows, so allowed packets are counted on either side of the policy table.
    rig.node.sh("nft 'table inet tally { chain before { type filter hook forward priority -50; udp dport 4001 counter; }
                                         chain after { type filter hook forward priority 50; udp dport 4001 counter; }; }'");
    let denied = vault.sink(4000);
    let allowed = vault.sink(4001);
    let stream = |client: &Host, family, port| (client.udp(family), vault.at(family, port), b"flood".to_vec());
    let flood =
        Flood::of(Family::ALL.iter().flat_map(|&it| [stream(stranger, it, 4000), stream(friend, it, 4001)]).collect());
    for round in 1..600 {
        enforcer.allow(rules(round));
        if round % 15 == 0 {
            enforcer.tables = Enforcer::load(&enforcer.nftables, &enforcer.planner);
        }
    }
    denied.got_nothing();
    allowed.gets_some();
    enforcer.allow(vec![NetworkPolicyRule::default()]);
    denied.gets_some();
    drop(flood);
    assert_eq!(rig.node.counted("before"), rig.node.counted("after"));
    assert!(!rig.node.sh("nft list tables").contains("standby"));
}

#[test]
fn no_packet_slips_between_two_denials_while_a_pod_moves_from_one_to_the_other() {
    let rig = Rig::new(&DUAL);
    let pods @ [vault, mover] = &["vault", "mover"].map(|name| rig.add(name).0);
    let mut enforcer = Enforcer::new(&rig.node, pods);
    let pod_addresses = mover.addresses.iter().map(|&ip| ip..=ip).collect();
    enforcer.planner.set_node("own", Some(Node { pod_addresses, ..Node::default() }));
    // A packet takes long from the first denial to the last.
    let between = (0..400).map(|number| (Action::Pass, selected(&number.to_string())));
    let rules =
        [(Action::Deny, selected("early"))].into_iter().chain(between).chain([(Action::Deny, selected("mover"))]);
    enforcer.decree(Direction::Ingress, rules);
    let sink = vault.sink(4000);
    let _flood = Flood::start(mover, &[vault.at(V4, 4000)]);
    for name in ["early", "mover"].repeat(40) {
        label(&mut enforcer.planner, mover, name);
        enforcer.commit();
    }
    sink.got_nothing();
    label(&mut enforcer.planner, mover, "7");
    enforcer.commit();
    sink.gets_some();
}

#[test]
fn what_a_long_tier_has_said_is_forgotten_at_once_when_it_changes() {
    let rig = Rig::new(&DUAL);
    let pods @ [vault, client] = &["vault", "client"].map(|name| rig.add(name).0);
    let mut enforcer = Enforcer::new(&rig.node, pods);
    let rules = |action| {
        let others = (0..20).map(|number| (Action::Deny, selected(&number.to_string())));
        others.chain([(action, selected("client")), (Action::Deny, selected("enemy"))])
    };
    let sink = vault.sink(4000);
    let sockets = Family::ALL.map(|family| (client.udp(family), vault.at(family, 4000)));
    let send = |text: &str| sockets.iter().for_each(|(socket, to)| _ = socket.send_to(text.as_bytes(), to).unwrap());
    let passes = || {
        send("allowed");
        let mut arrived = Vec::new();
        eventually_eq(
            || {
                arrived.extend(sink.take());
                arrived.clone()
            },
            ["allowed"; 2],
        );
    };
    for action in [Action::Accept, Action::Pass].repeat(5) {
        enforcer.decree(Direction::Ingress, rules(action));
        passes();
        passes();
        enforcer.decree(Direction::Ingress, rules(Action::Deny));
        send("after an edit");
        enforcer.decree(Direction::Ingress, rules(action));
        passes();
        for app in ["enemy", "client"] {
            label(&mut enforcer.planner, client, app);
            enforcer.commit();
            if app == "enemy" { send("after a new label") } else { passes() }
        }
    }

    // The kernel must be able to empty the set while packets fill it.
    let scan = Flood::of(Vec::from_iter(
        (5000..5050).map(|port| (sockets[0].0.try_clone().unwrap(), vault.at(V4, port), vec![0])),
    ));
    [Action::Accept, Action::Pass]
        .repeat(20)
        .into_iter()
        .for_each(|action| enforcer.decree(Direction::Ingress, rules(action)));
    scan.advance();
    assert!(rig.node.sh("nft list ruleset").contains("udp . 5049"));
    drop(scan);
    passes();
}

#[test]
fn a_learnt_address_is_renewed_and_read_back_and_its_connections_outlast_it() {
    let rig = Rig::new(&DUAL);
    let pods @ [vault, site] = &["vault", "site"].map(|name| rig.add(name).0);
    let _server = site.serve(PORT);
    let mut enforcer = Enforcer::new(&rig.node, pods);
    let denials = Family::ALL.map(|family| (Action::Deny, ClusterPeer::Network(family.everything())));
    let accept = |pattern: &str| {
        [(Action::Accept, ClusterPeer::Name(pattern.parse().unwrap()))].into_iter().chain(denials.clone())
    };
    enforcer.decree(Direction::Egress, accept("*.a.io"));
    // As long as a note can be. A name can have one letter more.
    let name = format!("{0}.{0}.{0}.{1}.a.io", "x".repeat(63), "y".repeat(55));
    let learn = |Enforcer { planner, nftables, .. }: &mut Enforcer, seconds| {
        let resolution = |&address| {
            let names = [name.clone(), name.replace(".y", ".yy")];
            names.map(|name| Resolution { name: name.parse().unwrap(), address, ttl: Duration::from_secs(seconds) })
        };
        let answer: Vec<_> = site.addresses.iter().flat_map(resolution).collect();
        let learn = |learnt: &mut nodeweir_model::policy::Learnt| {
            learnt.learn(vault.address(V4), &answer, Instant::now(), Duration::ZERO)
        };
        nodeweir_kernel::policy::change_learnt(nftables, &planner.learnt, learn).unwrap();
    };
    learn(&mut enforcer, 2);
    let flow = vault.flow(Tcp, site.at(V6, PORT));
    vault.becomes_blocked(Tcp, site.at(V6, PORT), (&rig.node, site.at(V6, PORT)));
    assert_eq!(flow.ask().label(), "site");

    [100, 1000].into_iter().for_each(|seconds| learn(&mut enforcer, seconds));
    for family in Family::ALL {
        assert_eq!(vault.ask(Udp, site.at(family, PORT)).label(), "site");
        let [(record, expires)] = &PolicyTable::installed(&enforcer.nftables, family).unwrap().records[..] else {
            panic!()
        };
        assert_eq!(
            (record.client, record.server, record.name.as_str()),
            (vault.address(family), site.address(family), &*name)
        );
        assert!(*expires > Instant::now() + Duration::from_secs(500));
    }
    rig.node.sh("nft list ruleset");
    enforcer.decree(Direction::Egress, accept("b.io"));
    assert_eq!(flow.ask().label(), "dropped");
    vault.is_blocked(Tcp, site.at(V4, PORT), (&rig.node, site.at(V4, PORT)));
    assert_eq!(PolicyTable::installed(&enforcer.nftables, V4).unwrap().records, []);
}

#[test]
fn a_lost_table_closes_the_pods_first_and_then_gets_its_rules() {
    let rig = Rig::new(&DUAL);
    let pods @ [vault, friend] = &["vault", "friend"].map(|name| rig.add(name).0);
    let _servers = [vault.serve(PORT), friend.serve(PORT)];
    let mut enforcer = Enforcer::new(&rig.node, pods);
    let rules = vec![NetworkPolicyRule { peers: Some(vec![from("friend")]), ports: None }];
    enforcer.allow(rules.clone());
    let close = |it: &Enforcer, family| {
        PolicyTable::deny_all_if_flushed(&it.nftables, family, settings(), &it.planner).unwrap()
    };
    assert!(close(&enforcer, V4).is_none());

    enforcer.nftables.remove(V4, nodeweir_kernel::policy::TABLE).unwrap();
    enforcer.tables[0] = close(&enforcer, V4).unwrap();
    friend.is_blocked(Tcp, vault.at(V4, PORT), (&rig.node, vault.at(V4, PORT)));
    assert_eq!(vault.ask(Tcp, friend.at(V4, PORT)).label(), "friend");
    enforcer.allow(rules);
    assert_eq!(friend.ask(Tcp, vault.at(V4, PORT)).label(), "vault");
}

#[test]
fn a_large_set_grows_past_the_room_that_it_was_made_with() {
    let rig = Rig::new(&DUAL);
    let pods @ [vault, stranger] = &["vault", "stranger"].map(|name| rig.add(name).0);
    let _server = vault.serve(PORT);
    let mut enforcer = Enforcer::new(&rig.node, &pods[..1]);
    let mut grow = |addresses: Vec<std::net::IpAddr>| {
        for ip in addresses {
            let pod =
                Pod { created: 1, addresses: [ip].into(), labels: Labels::new([("app", "crowd")]), ..Pod::default() };
            enforcer.planner.set_pod(Name::new("default", &ip.to_string()), Some(pod));
        }
        enforcer.allow(vec![NetworkPolicyRule { peers: Some(vec![from("crowd")]), ports: None }]);
    };
    let crowd = |count: u32| (0..count).map(|host| std::net::Ipv4Addr::from_bits(0x0b00_0000 + host).into());
    grow(crowd(1000).collect());
    stranger.is_blocked(Tcp, vault.at(V4, PORT), (&rig.node, vault.at(V4, PORT)));
    grow(crowd(10_000).chain([stranger.address(V4)]).collect());
    assert_eq!(stranger.ask(Tcp, vault.at(V4, PORT)).label(), "vault");
}
