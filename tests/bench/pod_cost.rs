//! What a change of one pod costs the agent, and what a scrape does.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

use crate::figure::Figure::Time;
use crate::figure::{Figure, median};
use crate::fleet::in_parallel;
use crate::report::{Column, Table};

/// The chart's, and a sync period that keeps the periodic syncs out of the figures.
const FLAGS: &[&str] = &[
    "--pod-network",
    "--fast-path",
    "--network-policy",
    "--node-local-dns=169.254.20.10",
    "--dra",
    "--cdi-dir=/run/lab/cdi",
    "--iptables-sync-period=1h",
];
const ROUNDS: u32 = 5;
/// Longer than any worker puts off its work.
const AFTERMATH: Duration = Duration::from_millis(400);
const ENTRIES: u32 = 100_000;
const NODES: u32 = 2000;

struct Rig {
    cluster: Cluster,
    node: Node,
    /// How many pods have had a name.
    named: u32,
}

impl Rig {
    fn new() -> Self {
        let cluster = Cluster::start();
        let mut node = cluster.idle_node("a", Subnet::Near);
        cluster.api.delete("/api/v1/nodes/a");
        node.ranges[0] = "10.244.0.0/22".parse().unwrap();
        cluster.api.apply(&node.object());
        let peers = json!([{"podSelector": app("web")}]);
        let spec = json!({"podSelector": app("web"), "ingress": [{"from": peers}], "egress": [{"to": peers}]});
        cluster.api.apply(&policy("default", "web", spec));
        let dns = json!({"metadata": {"name": "kube-dns"}, "spec": {"ports": [{"port": 53, "protocol": "UDP"}]}});
        create(&cluster, "/api/v1/namespaces/kube-system/services", &dns);
        node.start_agent(FLAGS);
        Self { cluster, node, named: 0 }
    }

    /// Creates the object of a pod under the policy. Returns its path, its sandbox and the runtime's call.
    fn schedule(&self, number: u32) -> (String, Host, Call) {
        let name = format!("pod{number}");
        let labels = json!({"metadata": {"labels": {"app": "web"}}});
        let object = merge(pod_object(&self.node, &format!("default/{name}")), labels);
        create(&self.cluster, "/api/v1/namespaces/default/pods", &object);
        let sandbox = Host::bare(&name);
        let arguments = format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}");
        let call = self.node.cni(&sandbox).variable("CNI_ARGS", &arguments);
        (Api::path(&object), sandbox, call)
    }

    fn add(&self, path: &str, mut sandbox: Host, call: &Call) {
        sandbox.addresses = Call::addresses(&call.run("ADD").unwrap());
        self.cluster.api.patch(&format!("{path}/status"), pod_status(&sandbox));
    }

    /// The agent is down meanwhile, so that the set-up takes the same time however slow the agent is.
    fn grow(&mut self, change: impl FnOnce(&Self)) {
        self.node.agent = None;
        change(self);
        self.node.spawn_agent(FLAGS);
        let is_ready = || self.node.health("/readyz").is_some_and(|reply| reply.status == 200);
        within(Duration::from_mins(3), || is_ready().then_some(()).ok_or("the agent is not ready"));
    }

    fn add_pods(&mut self, count: u32) {
        let first = self.named;
        self.named += count;
        self.grow(|rig| {
            in_parallel("pods", count, |number| {
                let (path, sandbox, call) = rig.schedule(first + number);
                rig.add(&path, sandbox, &call.with(json!({"networkPolicy": false})));
            });
        });
    }

    fn add_nodes(&mut self) {
        self.grow(|rig| {
            in_parallel("Nodes", NODES, |number| {
                let ranges = [
                    format!("{}/24", Ipv4Addr::from_bits(0x0a80_0000 + (number << 8))),
                    format!("fd00:245:0:{number:x}::/64"),
                ];
                let address = Ipv4Addr::from_bits(0xac14_0001 + number);
                let node = json!({
                    "metadata": {"name": format!("node{number}")},
                    "spec": {"podCIDR": ranges[0], "podCIDRs": ranges},
                    "status": {"addresses": [{"type": "InternalIP", "address": address}]},
                });
                create(&rig.cluster, "/api/v1/nodes", &node);
            });
        });
        eventually("the Nodes have routes", || self.node.ip("route show proto 119").lines().count() > NODES as usize);
    }

    fn fill_conntrack(&self) {
        self.node.sysctl("net/netfilter/nf_conntrack_udp_timeout", 600);
        let sender = self.node.enter(|| UdpSocket::bind("127.0.0.1:80")).unwrap();
        for number in 0..ENTRIES {
            sender.send_to(&[], (Ipv4Addr::from_bits(0x7f01_0000 + number), 80)).unwrap();
        }
        assert!(self.node.sh("conntrack -C").parse::<u32>().unwrap() >= ENTRIES, "the conntrack table is too small");
    }

    /// Makes 80,000 flows, which is more than the map holds.
    fn fill_flow_map(&self) {
        let outside = self.cluster.host("outside", Subnet::Near);
        let receivers = Vec::from_iter((5000..5200).map(|port| outside.bind_udp(port)));
        // One pod may add only a quarter of the map in a second.
        for number in 0..8 {
            let pod = self.cluster.pod(&self.node, &format!("default/busy{number}"), json!({}));
            sleep(AFTERMATH);
            for sender in (6000..6025).map(|port| pod.bind_udp(port + 100 * number)) {
                for (port, receiver) in (5000..).zip(&receivers).flat_map(|it| [it; 2]) {
                    sender.send_to(b"x", outside.at(V4, port)).unwrap();
                    receiver.recv_from(&mut [0]).and_then(|(_, from)| receiver.send_to(b"x", from)).unwrap();
                    sender.recv(&mut [0]).unwrap();
                }
            }
        }
        assert!(self.node.metric("nodeweir_fast_path_misses_total") >= 80_000.0);
    }

    /// The agent's CPU time for `work` and its aftermath, less what it would have used anyway.
    fn cost(&self, idle_second: Duration, work: impl FnOnce()) -> Duration {
        let started = Instant::now();
        let before = self.node.agent().cpu();
        work();
        sleep(AFTERMATH);
        self.wait_for_workers();
        (self.node.agent().cpu() - before).saturating_sub(idle_second.mul_f64(started.elapsed().as_secs_f64()))
    }

    fn wait_for_workers(&self) {
        eventually("the agent is idle", || {
            let before = self.node.agent().cpu();
            sleep(Duration::from_millis(100));
            self.node.agent().cpu() - before < Duration::from_millis(3)
        });
    }

    fn idle_second(&self) -> Duration {
        self.wait_for_workers();
        let before = self.node.agent().cpu();
        sleep(Duration::from_secs(2));
        (self.node.agent().cpu() - before) / 2
    }

    fn measure(&mut self, case: &str) -> Column {
        let idle_second = self.idle_second();
        let before = threads(self.node.agent());
        let mut adds = Vec::new();
        let mut dels = Vec::new();
        for number in self.named..self.named + ROUNDS {
            let (path, sandbox, call) = self.schedule(number);
            adds.push(self.cost(idle_second, || self.add(&path, sandbox, &call)));
            dels.push(self.cost(idle_second, || {
                call.run("DEL").unwrap();
                self.cluster.api.delete(&path);
            }));
        }
        self.named += ROUNDS;
        for (name, time) in threads(self.node.agent()) {
            let time = time.saturating_sub(before.get(&name).copied().unwrap_or_default()) / ROUNDS;
            if time > Duration::from_micros(500) {
                eprintln!("{case}: thread {name}: {}", Time(time));
            }
        }
        let mut column = Column::new(case);
        column.add("ADD and DEL", median(adds.iter().zip(&dels).map(|(&add, &del)| add + del)));
        column.add("ADD", median(adds));
        column.add("DEL", median(dels));
        column.add("An idle second", Time(idle_second));
        column
    }

    fn scrape(&self) -> Figure {
        self.wait_for_workers();
        median((0..9).map(|_| {
            let before = self.node.agent().cpu();
            assert!(self.node.metrics().contains("nodeweir_fast_path_entries"));
            self.node.agent().cpu() - before
        }))
    }
}

fn create(cluster: &Cluster, collection: &str, object: &Value) {
    cluster.api.send("POST", collection, "application/json", &object.to_string()).unwrap();
}

/// The CPU time of the threads of each name.
fn threads(process: &Process) -> BTreeMap<String, Duration> {
    let mut times = BTreeMap::new();
    for task in fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().flatten() {
        // The thread may have ended.
        let read = |file| fs::read_to_string(task.path().join(file)).unwrap_or_default();
        let nanoseconds = read("schedstat").split(' ').next().and_then(|it| it.parse().ok());
        *times.entry(read("comm").trim().into()).or_default() += Duration::from_nanos(nanoseconds.unwrap_or(0));
    }
    times
}

pub fn run() -> Vec<Table> {
    let mut rig = Rig::new();
    let mut cases = Vec::new();
    rig.add_pods(50);
    cases.push(rig.measure("50 pods"));
    rig.fill_conntrack();
    cases.push(rig.measure("50 pods, 100,000 conntrack entries"));
    rig.node.sh("conntrack -F");
    rig.add_pods(450);
    cases.push(rig.measure("500 pods"));
    rig.add_nodes();
    cases.push(rig.measure("500 pods, 2,000 Nodes"));

    let mut scrapes = Column::new("nodeweir");
    scrapes.add("With an empty flow map", rig.scrape());
    rig.fill_flow_map();
    scrapes.add("With a full flow map", rig.scrape());
    vec![
        Table::grid("pod-cost", "The agent's CPU time for one pod under policy", "The node has", cases),
        Table::variants("scrape-cost", "The agent's CPU time for one scrape", [scrapes]),
    ]
}
