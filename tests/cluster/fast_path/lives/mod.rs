//! The same seeded lives of TCP connections, with the cache off and on. Both ends must get the same segments, and
//! conntrack must be left with the same states and time-outs. `NODEWEIR_SEED` draws other lives.

mod actors;
mod script;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;
use nodeweir_lab::*;

use self::actors::ScriptedConnection;
use self::script::ENDINGS;
use super::raw::{Barrier, Wire, deafen};
use super::{OFF, ON};

/// Conntrack's time-outs keep their order here, but lie this far apart. So no entry ends during the test, and the time
/// that an entry has left shows which one applies.
const STEP: u32 = 2000;
const TIME_OUTS: [&str; 9] = [
    "close",
    "last_ack",
    "syn_recv",
    "fin_wait",
    "time_wait",
    "syn_sent",
    "max_retrans",
    "unacknowledged",
    "close_wait",
];

/// The agent looks at each connection twice in this time, and without it every entry ends.
const SILENCE: Duration = Duration::from_millis(2200);

/// The state, and the name of the time-out.
type Entry = (String, &'static str);

/// One way through the cluster.
struct Path {
    name: String,
    client: Host,
    to: SocketAddr,
    server: SocketAddr,
    wires: [Wire; 2],
    /// How many of the nodes it crosses.
    nodes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cache {
    Off,
    On,
}

/// Each list has an item for each life.
struct Run {
    names: Vec<String>,
    transcripts: Vec<Vec<String>>,
    clients: Vec<[SocketAddr; 2]>,
    /// Before the agents went on.
    entries: Vec<Vec<Entry>>,
}

struct Stage {
    nodes: [Node; 2],
    underlay: &'static str,
    paths: Vec<Path>,
    barrier: Barrier,
}

impl Stage {
    fn start(&mut self, cache: Cache) {
        let switch = if cache == Cache::On { ON } else { OFF };
        for node in &mut self.nodes {
            node.start(Proxy::Nodeweir, &[switch, self.underlay]);
            for (name, number) in TIME_OUTS.iter().zip(1..) {
                node.sysctl(&format!("net/netfilter/nf_conntrack_tcp_timeout_{name}"), number * STEP);
            }
        }
    }

    fn signal(&self, signal: Signal) {
        self.nodes.iter().for_each(|node| node.agent().signal(signal));
    }

    fn metric(&self, name: &str) -> usize {
        self.nodes.iter().map(|node| node.metric(&format!("nodeweir_fast_path_{name}")) as usize).sum()
    }

    /// For each connection, the entries that the nodes have.
    fn entries(&self, clients: &[[SocketAddr; 2]]) -> Vec<Vec<Entry>> {
        let tables = self.nodes.each_ref().map(entries_by_client);
        let of = |clients: &[SocketAddr; 2]| {
            tables.iter().filter_map(|table| clients.iter().find_map(|it| table.get(it))).cloned().collect()
        };
        clients.iter().map(of).collect()
    }

    /// Plays a life with each kind of ending on each path. The agents run through the first part of each life and the
    /// silence. Half of the lives then go on by the entries that they had, and the others once those have ended, since
    /// the agents are stopped.
    fn play(&self, seed: u64, cache: Cache) -> Run {
        let mut dice = Rng::with_seed(seed);
        let mut ports = if cache == Cache::On { 21_000.. } else { 20_000.. };
        let mut names = Vec::new();
        let mut lives = Vec::new();
        let mut connections = Vec::new();
        let mut crossings = Vec::new();
        for (path, ending) in self.paths.iter().flat_map(|path| (0..ENDINGS).map(move |ending| (path, ending))) {
            let from = path.client.at(Family::of(path.to.ip()), ports.next().unwrap());
            let addresses = [from, path.to, path.server];
            let life = script::life(ending, &mut dice);
            names.push(format!("seed {seed}, {}: {life:?}", path.name));
            lives.push(life);
            connections.push(ScriptedConnection::open(path.wires.each_ref(), addresses, &self.barrier, dice.u64(..)));
            crossings.push(path.nodes);
        }
        within(Duration::from_secs(20), || {
            connections.iter_mut().for_each(ScriptedConnection::warm_up);
            let admitted = self.metric("connections");
            if cache == Cache::Off || admitted == crossings.iter().sum::<usize>() { Ok(()) } else { Err(admitted) }
        });
        let hits_before = self.metric("hits");

        let goes_on_cached = Vec::from_iter(lives.iter().map(|_| dice.bool()));
        let mut play_part = |part: usize, is_chosen: &dyn Fn(usize) -> bool| {
            for (number, connection) in connections.iter_mut().enumerate().filter(|it| is_chosen(it.0)) {
                connection.play(&lives[number][part]);
            }
        };
        let fall_silent = || std::thread::sleep(if cache == Cache::On { SILENCE } else { Duration::ZERO });
        play_part(0, &|_| true);
        fall_silent();
        assert!(cache == Cache::Off || self.metric("entries") > lives.len(), "the entries have not lasted");
        play_part(1, &|number| goes_on_cached[number]);
        self.signal(Signal::SIGSTOP);
        fall_silent();
        play_part(1, &|number| !goes_on_cached[number]);
        let clients = Vec::from_iter(connections.iter().map(ScriptedConnection::clients));
        let entries = self.entries(&clients);
        self.signal(Signal::SIGCONT);

        let passages: usize = connections.iter().zip(crossings).map(|(it, nodes)| it.ordinary_segments * nodes).sum();
        let hits = self.metric("hits") - hits_before;
        println!("{cache:?}: the cache forwarded {hits} of {passages} ordinary segments");
        assert!(cache == Cache::Off || hits > passages / 3, "the cache forwarded only {hits} of {passages}");
        let transcripts = connections.into_iter().map(|it| it.transcript).collect();
        Run { names, transcripts, clients, entries }
    }
}

fn entries_by_client(node: &Node) -> HashMap<SocketAddr, Entry> {
    let read = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let field = |name: &str| words.iter().find_map(|word| word.strip_prefix(name)).unwrap();
        let client = SocketAddr::new(field("src=").parse().unwrap(), field("sport=").parse().unwrap());
        let time_out = TIME_OUTS.get((words[2].parse::<u32>().unwrap().saturating_sub(1) / STEP) as usize);
        // Both are five minutes by default. Conntrack counts one retransmission fewer if it has missed the original.
        let time_out = time_out.map_or("established", |&it| if it == "max_retrans" { "unacknowledged" } else { it });
        (client, (words[3].to_owned(), time_out))
    };
    node.sh("conntrack -L -p tcp -f ipv4; conntrack -L -p tcp -f ipv6").lines().map(read).collect()
}

/// Only the agent can tell conntrack of unacknowledged data that nobody sends again. Until then the entry may linger.
fn lingers(found: &Entry, expected: &Entry) -> bool {
    found.0 == expected.0 && (found.1, expected.1) == ("established", "unacknowledged")
}

fn compare(underlay: &'static str) {
    let seed = std::env::var("NODEWEIR_SEED").map_or(0x6e77, |text| text.parse().unwrap());
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &[OFF, underlay]));
    let [client, near] = ["client", "near"].map(|name| a.pod(name));
    let far = b.pod("far");
    let outside = cluster.host("outside", Subnet::Far);
    let _server = outside.serve(PORT);
    let [of_near, of_far] =
        [&near, &far].map(|pod| cluster.service(&pod.name, json!({"spec": {"type": "NodePort"}}), &[pod]));
    // Each family has a share of the paths under each underlay, which keeps the test short enough for the guests.
    let [one, other] = if underlay.ends_with("direct") { [V4, V6] } else { [V6, V4] };
    let cases: [(&Host, _, &Host, _); 5] = [
        (&client, far.at(one, PORT), &far, 2),
        (&client, of_near.cluster_ip(other), &near, 1),
        (&client, of_far.cluster_ip(one), &far, 2),
        (&client, outside.at(other, PORT), &outside, 1),
        (&outside, of_far.node_port(&a, one), &far, 2),
    ];
    cases.iter().for_each(|(from, to, server, _)| from.reaches(Udp, *to, &[&server.name]));
    [&client.host, &near, &far, &outside].into_iter().for_each(deafen);
    let paths = cases.map(|(from, to, server, nodes)| {
        let family = Family::of(to.ip());
        let name = format!("{} to {} at {to}", from.name, server.name);
        let wires = [from, server].map(|host| Wire::new(host, family));
        Path { name, client: from.clone(), to, server: server.at(family, PORT), wires, nodes }
    });
    let mut stage = Stage { nodes: [a, b], underlay, paths: paths.into(), barrier: Barrier::new() };

    let [expected, found] = [Cache::Off, Cache::On].map(|cache| {
        stage.start(cache);
        stage.play(seed, cache)
    });
    for (number, name) in expected.names.iter().enumerate() {
        let [found_lines, expected_lines] = [&found, &expected].map(|run| &run.transcripts[number]);
        let same = found_lines.iter().zip(expected_lines).take_while(|(a, b)| a == b).count();
        let around = |lines: &[String]| Vec::from_iter(lines.iter().skip(same.saturating_sub(4)).take(8).cloned());
        assert_eq!(around(found_lines), around(expected_lines), "{name}");

        let [found, expected] = [&found, &expected].map(|run| &run.entries[number]);
        let is_safe = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| a == b || lingers(a, b));
        assert!(is_safe, "without an agent, {found:?} and not {expected:?} after {name}");
    }
    within(Duration::from_secs(20), || {
        let entries = stage.entries(&found.clients);
        match (0..entries.len()).find(|&number| entries[number] != expected.entries[number]) {
            Some(at) => Err(format!("{:?} and not {:?} after {}", entries[at], expected.entries[at], found.names[at])),
            None => Ok(()),
        }
    });
    let kinds = HashSet::<_>::from_iter(expected.entries.iter().flatten());
    assert!(kinds.len() >= 8, "the lives left conntrack with only {kinds:?}");
}

#[test]
fn routed() {
    compare("--underlay=direct");
}

#[test]
fn tunnelled() {
    compare("--underlay=vxlan");
}
