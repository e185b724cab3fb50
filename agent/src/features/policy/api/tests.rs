//! Checks the layout compiled from API objects against a direct interpretation of those objects, without a kernel.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use nodeweir_lab::policy::{self as random, Dice, PORTS, World};
use nodeweir_lab::{PROTOCOLS, Value, json};
use nodeweir_model::arbitrary::seeded;
use nodeweir_model::policy::{
    Action, Clause, ClusterRule, Connection, Content, Diff, Direction, Element, Gate, Layout, Member, Mode, Node, Path,
    Peers, Planner, PolicyChain, PolicyVerdict, Ports, Set, UpdateScope,
};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, PerFamily};
use proptest::prelude::*;

use super::cluster;
use crate::sources::api::convert::{self, Problems};
use crate::sources::api::pods::{namespace, pod};
use crate::sources::api::policies::{AuditAnnotation, policy};

const NAMESPACES: [&str; 2] = ["one", "two"];
/// The last bytes of the Nodes' addresses. The pods are on the first.
const NODES: [usize; 2] = [101, 102];

/// It knows only what the diffs have told it, and walks chains as the kernel does.
#[derive(Default)]
struct SimulatedTable {
    members: HashMap<Arc<Set>, HashSet<Member>>,
    chains: HashMap<(Gate, IpAddr), Arc<PolicyChain>>,
}

impl SimulatedTable {
    fn apply(&mut self, diff: Diff) {
        self.members.extend(diff.sets.into_iter().map(|(set, members)| (set, members.into_iter().collect())));
        for element in diff.withdrawn.into_iter().chain(diff.removed) {
            match element {
                Element::Member(set, member) => assert!(self.members.get_mut(&set).unwrap().remove(&member)),
                Element::Chain(gate, ip, _) => _ = self.chains.remove(&(gate, ip)),
                _ => {}
            }
        }
        for element in diff.added {
            match element {
                Element::Member(set, member) => assert!(self.members.get_mut(&set).unwrap().insert(member)),
                Element::Chain(gate, ip, chain) => _ = self.chains.insert((gate, ip), chain),
                _ => {}
            }
        }
        self.members.retain(|set, _| !diff.unused_sets.contains(set));
    }

    fn allows(&self, subject: (Gate, IpAddr), connection: Connection) -> bool {
        self.chains.get(&subject).is_none_or(|chain| self.walk(chain, connection).unwrap())
    }

    fn walk(
        &self,
        chain: &PolicyChain,
        connection @ Connection { client, server, protocol }: Connection,
    ) -> Option<bool> {
        let peer = if chain.direction == Direction::Ingress { client } else { server.ip() };
        let has = |set: &Arc<Set>, (ip, port): Member| match &set.content {
            Content::Addresses(_, ranges) => ranges.iter().any(|range| range.contains(&ip)),
            Content::Ports(ranges) => ranges.iter().any(|range| range.contains(&port)),
            _ => self.members[set].contains(&(ip, port)),
        };
        let is_peer = |clause: &&Clause| match &clause.peers {
            Peers::Any => true,
            Peers::Itself => client == server.ip(),
            Peers::In(set) => has(set, (peer, 0)),
            Peers::UnknownPod { known, ranges } => !has(known, (peer, 0)) && has(ranges, (peer, 0)),
            Peers::Learnt { .. } => false,
        };
        let is_port = |clause: &&Clause| match &clause.ports {
            Ports::Any => true,
            Ports::Range(own, range) => *own == protocol && range.contains(&server.port()),
            Ports::In(own, set) => *own == protocol && has(set, (server.ip(), server.port())),
        };
        let clauses = chain.clauses(Family::of(client)).filter(is_peer).filter(is_port);
        clauses.take_while(|clause| !matches!(clause.verdict, PolicyVerdict::Return)).find_map(|clause| {
            match &clause.verdict {
                PolicyVerdict::Allow => Some(true),
                PolicyVerdict::Jump(next) => self.walk(next, connection),
                _ => Some(false),
            }
        })
    }
}

fn address(family: Family, host: usize) -> IpAddr {
    let text = if family == Family::V4 { format!("10.244.1.{host}") } else { format!("fd00:244:0:1::{host}") };
    text.parse().unwrap()
}

fn read<K: serde::de::DeserializeOwned, T>(object: &Value, convert: impl Fn(K, &mut Problems) -> Option<T>) -> T {
    let mut problems = Problems::default();
    let converted = convert(serde_json::from_value(object.clone()).unwrap(), &mut problems);
    assert_eq!(problems.0, [""; 0]);
    converted.unwrap()
}

/// Changes a part of the objects, or makes them if they are `null`.
fn change(dice: &mut Dice, planner: &mut Planner, [namespaces, pods, nodes, policies]: &mut [Vec<Value>; 4]) {
    let labels = |dice: &mut Dice, slot: &Value| {
        let mut labels = (slot.is_null() || dice.0.u8(..3) == 0).then(|| dice.labels())?;
        labels.as_object_mut()?.retain(|_, value| !value.is_null());
        Some(labels)
    };
    for (slot, name) in namespaces.iter_mut().zip(NAMESPACES) {
        let Some(labels) = labels(dice, slot) else { continue };
        *slot = json!({"metadata": {"name": name, "labels": labels}});
        planner.set_namespace(name, Some(read(slot, namespace)));
    }
    for (slot, host) in pods.iter_mut().zip(2..) {
        let Some(labels) = labels(dice, slot) else { continue };
        let port = json!({"name": "named", "protocol": PROTOCOLS[dice.0.usize(..3)].name(), "containerPort": PORTS[dice.0.usize(..2)]});
        *slot = json!({
            "metadata": {"namespace": NAMESPACES[host % 2], "labels": labels},
            "spec": {"nodeName": NODES[0].to_string(), "containers": [{"ports": [port]}]},
            "status": {"podIPs": Family::ALL.map(|family| json!({"ip": address(family, host)}))},
        });
        let converted = read(slot, |object, problems| pod(object, &NODES[0].to_string(), problems));
        planner.set_pod(Name::new(NAMESPACES[host % 2], &host.to_string()), Some(converted));
    }
    for (slot, host) in nodes.iter_mut().zip(NODES) {
        let Some(labels) = labels(dice, slot) else { continue };
        let addresses = Family::ALL.map(|family| json!({"type": "InternalIP", "address": address(family, host)}));
        *slot = json!({"metadata": {"name": host.to_string(), "labels": labels}, "status": {"addresses": addresses}});
        let convert::Node { labels, addresses, .. } = read(slot, convert::node);
        let pod_addresses = Family::ALL.map(|family| address(family, 2)..=address(family, 9)).into();
        planner.set_node(
            &host.to_string(),
            Some(Node { created: 0, is_own: host == NODES[0], labels, addresses, pod_addresses }),
        );
    }
    let (of_tenants, of_cluster) = policies.split_at_mut(4);
    for (number, slot) in of_tenants.iter_mut().enumerate() {
        let name = Name::new(NAMESPACES[number % 2], &number.to_string());
        match dice.0.u8(..5) {
            0 | 1 => {
                *slot = Value::Null;
                planner.delete_policy(&name);
                planner.settle_policy(&name);
            }
            2 | 3 => {
                let object = random::policy(name.namespace(), name.name(), dice.policy());
                *slot = dice.perhaps_audited(object);
                planner
                    .set_policy(name, read(slot, |object, problems| policy(object, AuditAnnotation::Obeyed, problems)));
            }
            _ => {}
        }
    }
    for (number, slot) in of_cluster.iter_mut().enumerate() {
        let name = Name::new("", &number.to_string());
        match dice.0.u8(..5) {
            0 => *slot = Value::Null,
            1 | 2 => *slot = dice.cluster_policy(name.name()),
            _ => continue,
        }
        let converted = (!slot.is_null()).then(|| read(slot, cluster::policy));
        assert_eq!(converted.as_ref().and_then(|it| it.fault.as_ref()), None);
        planner.set_cluster_policy(name, converted.and_then(|it| it.policy));
    }
}

/// Between the pods, the Nodes and an address that is neither's. A pod reaches itself through a Service.
fn connections() -> Vec<Connection> {
    let mut all = Vec::new();
    for (client, server) in
        [2, 3, 4, 5, 99].into_iter().flat_map(|it| [2, 3, 4, 5, 99, NODES[0], NODES[1]].map(|other| (it, other)))
    {
        for (family, port) in Family::ALL.into_iter().flat_map(|family| PORTS.map(|port| (family, port))) {
            let client = address(family, client);
            let server = SocketAddr::new(address(family, server), port);
            all.extend(PROTOCOLS.map(|protocol| Connection { client, server, protocol }));
        }
    }
    all
}

/// The gates of this mode that a connection meets, each with its subject.
fn gates(Connection { client, server, .. }: Connection, mode: Mode) -> [(Gate, IpAddr); 2] {
    let egress = if server.ip() == address(Family::of(client), NODES[0]) { Path::ToNode } else { Path::Egress };
    [(egress, client), (Path::Ingress, server.ip())].map(|(path, subject)| (Gate { path, mode }, subject))
}

#[test]
fn a_cluster_rule_with_anything_unknown_fails_closed() {
    let pods = json!({"namespaces": {}});
    let ports = |entry| json!({"to": [pods], "protocols": [entry]});
    let rules = [
        json!({}),
        json!({"to": []}),
        json!({"from": [pods]}),
        json!({"to": [pods, {}]}),
        json!({"to": [{"namespaces": {}, "nodes": {}}]}),
        json!({"to": [{"namespaces": {"namespaceSelector": {}}}]}),
        json!({"to": [{"namespaces": {"matchExpressions": [{"key": "k", "operator": "Gt", "values": ["1"]}]}}]}),
        json!({"to": [{"pods": {"namespaceSelector": {}}}]}),
        json!({"to": [{"networks": ["10.0.0.0/33"]}]}),
        json!({"to": [{"domainNames": ["a.io", "^b.io"]}]}),
        json!({"to": [{"domainNames": ["*.io"]}]}),
        json!({"to": [pods], "ports": [{"portNumber": {"port": 80}}]}),
        ports(json!({"icmp": {}})),
        ports(json!({"tcp": {"destinationPort": {"number": 65536}}})),
        ports(json!({"udp": {"destinationPort": {"range": {"start": 2, "end": 1}}}})),
        ports(json!({"sctp": {"sourcePort": {"number": 1}}})),
    ];
    let actions = [("Accept", Action::Accept), ("Deny", Action::Deny), ("Pass", Action::Pass)];
    let egress = actions.iter().flat_map(|action| rules.iter().map(move |rule| (1, action, rule.clone())));
    let misplaced = [
        (1, &actions[1], json!({"to": [{"domainNames": ["a.io"]}]})),
        (0, &actions[0], json!({"from": [{"nodes": {}}]})),
    ];
    for (direction, &(word, action), rule) in egress.chain(misplaced) {
        let rules = json!({(["ingress", "egress"][direction]): [nodeweir_lab::merge(rule, json!({"action": word}))]});
        let found = read(&random::cluster_policy("x", "Admin", 1, rules.clone()), cluster::policy);
        assert_eq!(found.policy.unwrap().rules[direction], [ClusterRule::failing_closed(None, action)], "{rules}");
        assert!(found.fault.unwrap().contains("gress rule 1 "), "{rules}");
    }
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn the_layout_and_explain_agree_with_a_plain_reading_of_the_api(seed: u64, cluster_policies in 0..12_usize) {
        let mut dice = Dice(fastrand::Rng::with_seed(seed));
        let mut planner = Planner::default();
        let mut objects = [2, 4, 2, 4 + cluster_policies].map(|count| vec![Value::Null; count]);
        let mut layouts = PerFamily::from_fn(Layout::new);
        let mut tables = PerFamily::<SimulatedTable>::default();
        let mut outcomes = HashSet::new();
        for _ in 0..6 {
            change(&mut dice, &mut planner, &mut objects);
            let changes = planner.plan();
            for family in Family::ALL {
                tables[family].apply(layouts[family].update(&planner, &changes, UpdateScope::All));
            }
            let [namespaces, pods, nodes, policies] = &objects;
            for connection @ Connection { client, server, protocol } in connections() {
                // An audit sees only what the enforced policies allow.
                for mode in Mode::ALL {
                    let world = World { namespaces, pods, nodes, policies, enforces_audits: mode == Mode::Audit };
                    let expected = world.allows(client, server.ip(), protocol, server.port());
                    let gates = gates(connection, mode);
                    let explained = gates.iter().all(|it| planner.judge(it.0, connection, Instant::now()).is_none_or(|it| it.allowed));
                    let compiled = gates.iter().all(|&it| tables[Family::of(client)].allows(it, connection));
                    prop_assert_eq!((compiled, explained), (expected, expected), "{:?} {:?} under {}", mode, connection, json!(objects));
                    outcomes.insert(expected);
                    if !expected {
                        break;
                    }
                }
            }
        }
        prop_assert_eq!(outcomes.len(), 2, "the case is too tame");
    }
}
