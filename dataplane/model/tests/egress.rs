//! The order among EgressAddresses, and the agents' election of a gateway on a simulated network.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nodeweir_model::arbitrary::seeded;
use nodeweir_model::directory::{Labels, Requirement, Selector};
use nodeweir_model::egress::timing::TICK;
use nodeweir_model::egress::{
    EgressAddress, Fate, Liaison, MOST_LANES, Numbers, Outbox, Ranking, Selection, Subject, Title, Wish,
};
use nodeweir_model::floating::Willingness;
use nodeweir_model::{Family, PerFamily};
use proptest::collection::vec;
use proptest::prelude::*;

const ADDRESS: [u8; 4] = [192, 0, 2, 7];
const CANDIDATE: Title = Title::Candidate(Willingness::Preferred);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Health {
    Well,
    WithoutAgent,
    CutOff,
}

struct Network {
    nodes: BTreeMap<IpAddr, (Liaison, Health)>,
    now: Duration,
    sent: usize,
}

fn end(number: usize) -> IpAddr {
    [10, 244, number as u8, 0].into()
}

impl Network {
    /// Every node has pods.
    fn of(titles: &[Title]) -> Self {
        let node = |(number, &title)| {
            let mut liaison = Liaison::new(ADDRESS.into(), end(number));
            liaison.set_wish(Duration::ZERO, Wish { title, is_client: true, ..Wish::NONE });
            (end(number), (liaison, Health::Well))
        };
        Self { nodes: titles.iter().enumerate().map(node).collect(), now: Duration::ZERO, sent: 0 }
    }

    fn set(&mut self, node: IpAddr, health: Health) {
        self.nodes.get_mut(&node).unwrap().1 = health;
    }

    fn set_title(&mut self, node: IpAddr, title: Title) {
        self.nodes.get_mut(&node).unwrap().0.set_wish(self.now, Wish { title, is_client: true, ..Wish::NONE });
    }

    fn run(&mut self, time: Duration) {
        let all = BTreeSet::from_iter(self.nodes.keys().copied());
        for _ in 0..time.div_duration_f64(TICK) as u32 {
            self.now += TICK;
            // An agent answers at once, and not only at its next tick.
            for round in 0..3 {
                for &node in &all {
                    let others = all.iter().copied().filter(|&other| other != node).collect();
                    let mut outbox = Outbox::default();
                    let (liaison, health) = self.nodes.get_mut(&node).unwrap();
                    if *health != Health::WithoutAgent {
                        if round == 0 {
                            liaison.tick(self.now, &mut outbox);
                        }
                        liaison.flush(self.now, &others, &mut outbox);
                    }
                    if *health == Health::Well {
                        self.deliver(node, outbox);
                    }
                }
            }
        }
    }

    fn deliver(&mut self, from: IpAddr, Outbox { messages, pings }: Outbox) {
        self.sent += messages.len() + pings.len();
        for (to, message) in messages {
            if let Some((liaison, Health::Well)) = self.nodes.get_mut(&to) {
                liaison.hear(self.now, from, message);
            }
        }
        for to in pings {
            if self.nodes[&to].1 != Health::CutOff {
                self.nodes.get_mut(&from).unwrap().0.hear_echo(to);
            }
        }
    }

    /// The node to which all that are well send their packets.
    #[track_caller]
    fn gateway(&self) -> IpAddr {
        let well = self.nodes.values().filter(|(_, health)| *health == Health::Well);
        match Vec::from_iter(BTreeSet::from_iter(well.map(|(liaison, _)| liaison.gateway())))[..] {
            [Some(gateway)] => gateway,
            ref several => panic!("at {:?} the gateways are {several:?}", self.now),
        }
    }
}

fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

/// At least two candidates, and one node that is none.
fn settled(candidates: usize, others: usize) -> Network {
    let mut network = Network::of(&[vec![CANDIDATE; candidates], vec![Title::None; others]].concat());
    network.run(seconds(8.0));
    network
}

/// Each selects the pods with its own name as a label.
fn object(number: usize, created: i64, destinations: Vec<IpNet>) -> EgressAddress {
    let name = format!("object-{number}");
    EgressAddress {
        created,
        addresses: PerFamily::from_fn(|family| (family == Family::V4).then(|| [192, 0, 2, number as u8].into())),
        pods: Selector(vec![Requirement { key: name.as_str().into(), values: Vec::new(), wanted: true }]),
        destinations,
        name,
        ..EgressAddress::default()
    }
}

fn range() -> impl Strategy<Value = IpNet> {
    (0..4_u8, 0..3_u8).prop_map(|(start, length)| IpNet::new_assert([start << 6, 0, 0, 0].into(), length).trunc())
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_dead_gateway_has_one_successor_within_a_second(size in (2..8_usize, 1..5_usize), wait in 0.0..1.0) {
        let mut network = settled(size.0, size.1);
        network.run(seconds(wait));
        let first = network.gateway();
        network.set(first, Health::CutOff);
        network.run(seconds(0.9));
        let second = network.gateway();
        prop_assert_ne!(first, second);
        network.set(first, Health::Well);
        network.run(seconds(3.0));
        prop_assert_eq!(network.gateway(), second);
    }

    #[test]
    fn nothing_moves_for_a_restart_or_for_another_nodes_hiccup(candidates in 2..8_usize, hiccup in 0.1..3.0) {
        let mut network = settled(candidates, 1);
        let gateway = network.gateway();
        for other in (0..=candidates).map(end).filter(|&node| node != gateway) {
            network.set(other, Health::CutOff);
            network.run(seconds(hiccup));
            network.set(other, Health::Well);
            network.run(seconds(3.0));
            prop_assert_eq!(network.gateway(), gateway);
        }
        network.set(gateway, Health::WithoutAgent);
        network.run(seconds(110.0));
        prop_assert_eq!(network.gateway(), gateway);
        network.run(seconds(15.0));
        prop_assert_ne!(network.gateway(), gateway);
    }

    #[test]
    fn any_history_ends_with_the_best_gateway_and_in_quiet(events in vec((0..5_usize, 0..7_usize, 0.0..2.0), 0..25)) {
        let mut network = settled(4, 1);
        let mut titles = [CANDIDATE, CANDIDATE, CANDIDATE, CANDIDATE, Title::None];
        let new_titles = [CANDIDATE, Title::Candidate(Willingness::Leaving), Title::Unfit, Title::None];
        for (node, event, pause) in events {
            match event {
                0..3 => network.set(end(node), [Health::Well, Health::WithoutAgent, Health::CutOff][event]),
                _ => titles[node] = new_titles[event - 3],
            }
            network.set_title(end(node), titles[node]);
            network.run(seconds(pause));
        }
        (0..5).for_each(|node| network.set(end(node), Health::Well));
        network.run(seconds(20.0));
        let best = [CANDIDATE, Title::Candidate(Willingness::Leaving)].into_iter().find(|title| titles.contains(title));
        if let Some(best) = best {
            let gateway = network.gateway();
            prop_assert!((0..5).any(|node| end(node) == gateway && titles[node] == best));
        }
        network.sent = 0;
        network.run(seconds(10.0));
        prop_assert!(network.sent < 700, "{} messages in 10 s", network.sent);
    }

    #[test]
    fn clients_follow_the_link_election_at_once(moves in vec(0..3_usize, 1..10)) {
        let mut network = Network::of(&[Title::None; 5]);
        for holder in moves {
            for node in 0..3 {
                network.set_title(end(node), if node == holder { Title::Given } else { Title::None });
            }
            network.run(2 * TICK);
            prop_assert_eq!(network.gateway(), end(holder));
        }
    }

    #[test]
    fn the_narrowest_destination_wins_and_then_the_oldest(
        specs in vec((0..3_i64, vec(range(), 1..3), any::<bool>()), 1..5),
    ) {
        let objects = Vec::from_iter(specs.iter().enumerate().map(|(at, it)| object(at, it.0, it.1.clone())));
        let selecting = Vec::from_iter(objects.iter().zip(&specs).filter(|(_, spec)| spec.2).map(|(object, _)| object));
        let labels = Labels::new(selecting.iter().map(|object| (object.name.as_str(), "")));
        let ranking = Ranking::new(objects.clone(), []);
        let selection = Selection::of(&Subject { namespace: None, pod: Some(labels) }, &ranking);
        let unknown = Selection::of(&Subject::default(), &ranking).profile(Family::V4);
        for server in [1, 65, 129, 193].map(|first| IpAddr::from([first, 0, 0, 1])) {
            let narrowest = |object: &EgressAddress| {
                object.destinations.iter().filter(|range| range.contains(&server)).map(IpNet::prefix_len).max()
            };
            let matching = selecting.iter().filter(|object| narrowest(object).is_some());
            let winner = matching.min_by_key(|object| (Reverse(narrowest(object)), object.created, &object.name));
            let expected = winner.and_then(|object| object.addresses[Family::V4]).map(Fate::LeavesAs);
            prop_assert_eq!(selection.profile(Family::V4).fate(server), expected);
            prop_assert_eq!(unknown.fate(server), objects.iter().find_map(narrowest).map(|_| Fate::Unplaced));
        }
    }

    #[test]
    fn an_address_keeps_its_number_and_shares_it_with_none(rounds in vec(vec(0..400_u32, 0..400), 1..5)) {
        let mut numbers = Numbers::default();
        for round in rounds {
            let before = numbers.clone();
            let addresses = BTreeSet::from_iter(round.into_iter().map(|it| Family::V4.address(it.into())));
            numbers.assign(&addresses);
            prop_assert_eq!(BTreeSet::from_iter(numbers.0.values()).len(), addresses.len().min(MOST_LANES.into()));
            prop_assert!(before.0.iter().all(|(it, number)| !addresses.contains(it) || numbers.0[it] == *number));
        }
    }
}
