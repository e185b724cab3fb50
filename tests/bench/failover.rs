//! How long a load balancer's address is away when its node is lost, and what the election costs the link.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nodeweir_lab::*;

use crate::chart;
use crate::figure::Figure;
use crate::report::{Column, Table};

const ROUNDS: usize = 20;
const ASKING_PERIOD: Duration = Duration::from_millis(2);
const DEADLINE: Duration = Duration::from_secs(10);
/// Longer than a new holder goes on announcing.
const QUIET: Duration = Duration::from_secs(5);

struct Rig<'a> {
    cluster: &'a Cluster,
    nodes: Vec<Node>,
    client: Host,
    /// It sends nothing, and so receives only what the whole link does.
    bystander: Host,
}

#[derive(Default)]
struct Worst {
    failover: [Duration; 2],
    healing: Duration,
    moved: usize,
    frames: u64,
}

/// The lab's IPv4 subnet is too small, so the hosts get a second one.
fn widen(host: &Host) {
    let IpAddr::V4(address) = host.address(V4) else { unreachable!() };
    host.ip(&format!("address add 172.20.0.{}/16 dev eth0", address.octets()[3]));
}

fn held(node: &Node) -> BTreeSet<IpAddr> {
    node.ip("neighbour show proxy").lines().filter_map(|line| line.split(' ').next()?.parse().ok()).collect()
}

fn elections_cpu(node: &Node) -> Duration {
    let thread = format!("$(dirname $(grep -lx elections /proc/{}/task/*/comm))", node.agent().id());
    Duration::from_nanos(node.sh(&format!("cut -d' ' -f1 {thread}/schedstat")).parse().unwrap())
}

impl Rig<'_> {
    fn frames(&self) -> u64 {
        self.bystander.sh("nft list table netdev tally | grep -oP 'packets \\K[0-9]+'").parse().unwrap()
    }

    /// Asks each address until it answers. Returns, for each family, when the last one did.
    fn wait_for_answers(&self, addresses: &BTreeSet<IpAddr>, since: Instant) -> [Duration; 2] {
        let mut waiting =
            Vec::from_iter(addresses.iter().map(|&ip| (ip, self.client.flow(Udp, SocketAddr::new(ip, 80)))));
        waiting.iter().for_each(|(_, flow)| flow.0.set_nonblocking(true).unwrap());
        let mut last = [Duration::ZERO; 2];
        while !waiting.is_empty() {
            assert!(since.elapsed() < DEADLINE, "{} addresses do not answer", waiting.len());
            waiting.retain(|(ip, flow)| {
                last[Family::of(*ip) as usize] = since.elapsed();
                !matches!(flow.ask(), Outcome::Answered(_))
            });
            std::thread::sleep(ASKING_PERIOD);
        }
        last
    }

    /// The node's port leaves the switch, so neither it nor any other machine sees a link go down.
    fn lose(&self, node: &Node, steady_frames: u64, worst: &mut Worst) {
        let addresses = held(node);
        self.wait_for_answers(&addresses, Instant::now());
        let began = Instant::now();
        let frames = self.frames();
        self.cluster.set_port(node, "nomaster");
        let times = self.wait_for_answers(&addresses, began);
        worst.failover = [0, 1].map(|family| worst.failover[family].max(times[family]));
        std::thread::sleep(QUIET);
        let usual = steady_frames * began.elapsed().as_millis() as u64 / 1000;
        worst.frames = worst.frames.max((self.frames() - frames).saturating_sub(usual));
        worst.moved = worst.moved.max(addresses.len());

        let began = Instant::now();
        self.cluster.set_port(node, "master br10");
        within(DEADLINE, || held(node).first().map_or(Ok(()), |&address| Err(address)));
        worst.healing = worst.healing.max(began.elapsed());
        std::thread::sleep(QUIET);
    }

    fn measure(&self, name: &str) -> Column {
        std::thread::sleep(QUIET);
        let cpu = || self.nodes.iter().map(elections_cpu).sum::<Duration>();
        let cpu_before = cpu();
        let frames_before = self.frames();
        std::thread::sleep(QUIET);
        let steady_frames = (self.frames() - frames_before) / QUIET.as_secs();
        let steady_cpu = (cpu() - cpu_before) / QUIET.as_secs() as u32 / self.nodes.len() as u32;
        let mut worst = Worst::default();
        for round in 0..ROUNDS {
            let holders = Vec::from_iter(self.nodes.iter().filter(|node| !held(node).is_empty()));
            // So that the loss falls anywhere between two heartbeats.
            std::thread::sleep(Duration::from_millis(fastrand::u64(..100)));
            self.lose(holders[round % holders.len()], steady_frames, &mut worst);
        }
        let mut column = Column::new(name);
        column.add("Failover in IPv4", Figure::Time(worst.failover[0]));
        column.add("Failover in IPv6", Figure::Time(worst.failover[1]));
        column.add("From the node's return to one holder", Figure::Time(worst.healing));
        column.add("Addresses that move", Figure::Count(worst.moved as u64));
        column.add("More frames on the link for that", Figure::Count(worst.frames));
        column.add("Frames a second at rest", Figure::Count(steady_frames));
        column.add("CPU time of a node's elections in a second at rest", Figure::Time(steady_cpu));
        column
    }
}

pub fn run() -> Vec<Table> {
    allow_many_files();
    let cluster = chart::cluster();
    cluster.allow_load_balancers();
    // The pod's own node stays out of the elections, so that the pod outlives every loss.
    let elsewhere = json!({"key": "topology.kubernetes.io/zone", "operator": "NotIn", "values": ["zone-backend"]});
    cluster.pool(
        "wide",
        &["172.20.16.0/20", "fd00:10::1:0/112"],
        json!({"nodeSelector": {"matchExpressions": [elsewhere]}}),
    );
    let backend = chart::node(&cluster, "backend", &[]);
    let pod = chart::open_pod(&cluster, &backend, "web");
    let [client, bystander] = ["client", "bystander"].map(|name| cluster.host(name, Subnet::Near));
    widen(&client);
    // The switch floods the client's own datagrams while their node is lost.
    bystander.sh("nft 'add table netdev tally
                  add chain netdev tally link { type filter hook ingress device eth0 priority 0; }
                  add rule netdev tally link meta l4proto udp accept
                  add rule netdev tally link counter'");
    let mut rig = Rig { cluster: &cluster, nodes: Vec::new(), client, bystander };
    let grow = |rig: &mut Rig, nodes: usize, services: std::ops::Range<usize>| {
        for number in rig.nodes.len()..nodes {
            rig.nodes.push(chart::node(&cluster, &format!("node-{number}"), &[]));
            widen(&rig.nodes[number]);
        }
        let spec = json!({"spec": {"allocateLoadBalancerNodePorts": false, "ports": [{"name": "udp", "protocol": "UDP", "port": 80}]}});
        for number in services.clone() {
            cluster.balancer(&format!("web-{number}"), spec.clone(), &[&pod]);
        }
        // It starts last, so that the agents hear of the addresses in batches.
        let mut controller = cluster.controller(&[]);
        let count = || rig.nodes.iter().map(|node| held(node).len()).sum::<usize>();
        within(Duration::from_mins(3), || if count() == 2 * services.end { Ok(()) } else { Err(count()) });
        controller.signal(Signal::SIGTERM);
        controller.exit();
    };

    grow(&mut rig, 2, 0..1);
    let mut columns = vec![rig.measure("1 Service, 2 nodes")];
    grow(&mut rig, 20, 1..1000);
    cluster.api.restart(&cluster, || columns.push(rig.measure("1,000 Services, 20 nodes, no API server")));
    vec![Table::variants("failover", "A node is cut off, with addresses of both families; worst of 20", columns)]
}
