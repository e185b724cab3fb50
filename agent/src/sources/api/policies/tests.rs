//! Checks the layout compiled from API objects against a direct interpretation of those objects, without a kernel.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nodeweir_lab::policy::{self as random, Dice, PORTS, World};
use nodeweir_lab::{PROTOCOLS, Value, json};
use nodeweir_model::arbitrary::seeded;
use nodeweir_model::policy::{
    Chain, Clause, Connection, Content, Diff, Direction, Element, Layout, Member, Peers, Planner, Ports, Set,
    UpdateScope, Verdict,
};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, PerFamily};
use proptest::prelude::*;

use super::{Problems, namespace, pod, policy};

const NAMESPACES: [&str; 2] = ["one", "two"];

/// It knows only what the diffs have told it, and walks chains as the kernel does.
#[derive(Default)]
struct SimulatedTable {
    members: HashMap<Arc<Set>, HashSet<Member>>,
    chains: HashMap<(Direction, IpAddr), Arc<Chain>>,
}

impl SimulatedTable {
    fn take(&mut self, diff: Diff) {
        self.members.extend(diff.sets.into_iter().map(|(set, members)| (set, members.into_iter().collect())));
        for (elements, came) in [(diff.removed, false), (diff.added, true)] {
            for element in elements {
                match (element, came) {
                    (Element::Member(set, member), true) => _ = self.members.get_mut(&set).unwrap().insert(member),
                    (Element::Member(set, member), false) => _ = self.members.get_mut(&set).unwrap().remove(&member),
                    (Element::Chain(direction, ip, chain), true) => _ = self.chains.insert((direction, ip), chain),
                    (Element::Chain(direction, ip, _), false) => _ = self.chains.remove(&(direction, ip)),
                    _ => {}
                }
            }
        }
        self.members.retain(|set, _| !diff.unused_sets.contains(set));
    }

    fn allows(&self, connection: Connection) -> bool {
        [(Direction::Egress, connection.client), (Direction::Ingress, connection.server.ip())]
            .iter()
            .all(|subject| self.chains.get(subject).is_none_or(|chain| self.walk(chain, connection).unwrap()))
    }

    fn walk(&self, chain: &Chain, connection @ Connection { client, server, protocol }: Connection) -> Option<bool> {
        let peer = if chain.direction == Direction::Ingress { client } else { server.ip() };
        let has = |set: &Arc<Set>, (ip, port): Member| match &set.content {
            Content::Addresses(_, ranges) => ranges.iter().any(|range| range.contains(&ip)),
            Content::Ports(ranges) => ranges.iter().any(|range| range.contains(&port)),
            Content::Pods(_) | Content::NamedPorts { .. } => self.members[set].contains(&(ip, port)),
        };
        let is_peer = |clause: &&Clause| match &clause.peers {
            Peers::Any => true,
            Peers::Itself => client == server.ip(),
            Peers::In(set) => has(set, (peer, 0)),
        };
        let is_port = |clause: &&Clause| match &clause.ports {
            Ports::Any => true,
            Ports::Range(own, range) => *own == protocol && range.contains(&server.port()),
            Ports::In(own, set) => *own == protocol && has(set, (server.ip(), server.port())),
        };
        chain.clauses(Family::of(client)).filter(is_peer).filter(is_port).find_map(|clause| match &clause.verdict {
            Verdict::Allow => Some(true),
            Verdict::Deny => Some(false),
            Verdict::Jump(next) => self.walk(next, connection),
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
fn change(dice: &mut Dice, planner: &mut Planner, [namespaces, pods, policies]: &mut [Vec<Value>; 3]) {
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
            "spec": {"nodeName": "here", "containers": [{"ports": [port]}]},
            "status": {"podIPs": Family::ALL.map(|family| json!({"ip": address(family, host)}))},
        });
        let converted = read(slot, |object, problems| pod(object, "here", problems));
        planner.set_pod(Name::new(NAMESPACES[host % 2], &host.to_string()), Some(converted));
    }
    for (number, slot) in policies.iter_mut().enumerate() {
        let name = Name::new(NAMESPACES[number % 2], &number.to_string());
        match dice.0.u8(..5) {
            0 => {
                *slot = Value::Null;
                planner.delete_policy(&name);
                planner.settle_policy(&name, false);
            }
            1 | 2 => {
                *slot = random::policy(name.namespace(), name.name(), dice.policy());
                planner.set_policy(name, read(slot, policy));
            }
            _ => {}
        }
    }
}

/// Between the pods, and an address that is no pod's.
fn connections() -> Vec<Connection> {
    let (hosts, mut all) = ([2, 3, 4, 5, 99], Vec::new());
    for (client, server) in hosts.iter().flat_map(|&it| hosts.map(|other| (it, other))).filter(|it| it.0 != it.1) {
        for (family, port) in Family::ALL.into_iter().flat_map(|family| PORTS.map(|port| (family, port))) {
            let (client, server) = (address(family, client), SocketAddr::new(address(family, server), port));
            all.extend(PROTOCOLS.map(|protocol| Connection { client, server, protocol }));
        }
    }
    all
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn the_layout_and_explain_agree_with_a_plain_reading_of_the_api(seed: u64) {
        let (mut dice, mut planner) = (Dice(fastrand::Rng::with_seed(seed)), Planner::default());
        let mut objects = [2, 4, 4].map(|count| vec![Value::Null; count]);
        let (mut layouts, mut tables) = (PerFamily::from_fn(Layout::new), PerFamily::<SimulatedTable>::default());
        let mut outcomes = HashSet::new();
        for _ in 0..8 {
            change(&mut dice, &mut planner, &mut objects);
            let changes = planner.plan();
            Family::ALL.into_iter().for_each(|family| tables[family].take(layouts[family].update(&planner, &changes, UpdateScope::All)));
            let world = World { namespaces: &objects[0], pods: &objects[1], policies: &objects[2] };
            for connection @ Connection { client, server, protocol } in connections() {
                let expected = world.allows(client, server.ip(), protocol, server.port());
                let explained = Direction::ALL.iter().all(|&it| planner.judge(it, connection).is_none_or(|it| it.allowed));
                let compiled = tables[Family::of(client)].allows(connection);
                prop_assert_eq!((compiled, explained), (expected, expected), "{:?} under {:?}", connection, objects);
                outcomes.insert(expected);
            }
        }
        prop_assert_eq!(outcomes.len(), 2, "the case is too tame");
    }
}
