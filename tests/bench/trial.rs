//! One proxy on a node of its own, and the ways to measure it.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use crate::figure::Figure::{self, Kibibytes, Time};
use crate::figure::median;
use crate::fleet::{Fleet, Sought, connect, endpoint_address, service_address, until_reached};
use crate::report::Column;

/// Each with kube-proxy's mode, unless it is ours.
pub const CONTENDERS: [(&str, Option<&str>); 3] =
    [("nodeweir", None), ("kube-proxy nftables", Some("nftables")), ("kube-proxy iptables-legacy", Some("iptables"))];

pub struct Trial<'a> {
    pub fleet: &'a Fleet,
    pub node: Node,
    pub client: Pod,
    pub mode: Option<&'static str>,
    pub flags: Vec<String>,
    pub column: Column,
}

/// The medians of the times until a packet shows a change, and the mean of the proxy's CPU time.
pub struct Change {
    pub from_request: Figure,
    pub from_answer: Figure,
    pub cpu: Figure,
}

impl<'a> Trial<'a> {
    pub fn new(fleet: &'a Fleet, (name, mode): (&'static str, Option<&'static str>)) -> Self {
        let node = fleet.cluster.idle_node(mode.unwrap_or(name), Subnet::Near);
        node.use_fast_tools();
        node.ip(&format!("route add 10.128.0.0/10 via {}", fleet.backend.address(V4)));
        fleet.backend.ip(&format!("route add {} via {}", node.ranges[0], node.address(V4)));
        Self {
            fleet,
            client: node.foreign_pod(&format!("{}-client", node.name)),
            node,
            mode,
            flags: vec![format!("--proxy-mode={}", mode.unwrap_or("nftables"))],
            column: Column::new(name),
        }
    }

    pub fn start(&self) -> Process {
        let mut command = self.mode.map_or_else(|| self.node.agent_command(), |_| self.node.kube_proxy_command());
        command.args(&self.flags).arg("--cluster-cidr=10.244.0.0/16");
        self.node.spawn("proxy", &mut command)
    }

    /// Times a sample, and then checks that every other Service works at its first try. The sample is spared that, since
    /// kube-proxy keeps the conntrack entries of its unanswered probes, and a connection may reuse one's port.
    pub fn cold_start(&mut self, size: u32) -> (Process, Figure) {
        self.fleet.settle();
        let sample = Vec::from_iter((0..10).map(|tenth| (size - 1) * tenth / 9));
        let started = Instant::now();
        let proxy = self.start();
        let probe = || sample.iter().map(|&number| until_reached(&self.client, number, None, started)).max();
        let (time, memory) = peak_memory(&proxy, probe);
        let fails = |&number: &u32| connect(service_address(number), Duration::from_millis(900)).is_none();
        let late = self.client.enter(|| (0..size).filter(|number| !sample.contains(number)).find(fails));
        assert_eq!(late, None, "the sample worked before this Service did");
        self.column.add("Process start to all Services working", Time(time.unwrap()));
        (proxy, memory)
    }

    /// `change` returns the Service and the endpoint that show it.
    pub fn time<S: Into<Sought>>(&self, proxy: &Process, change: impl Fn(u32) -> (u32, S)) -> Change {
        let began = Instant::now();
        let cpu = settled(proxy);
        let mut times = Vec::new();
        while times.len() < 3 || times.len() < 30 && began.elapsed() < Duration::from_secs(8) {
            let requested = Instant::now();
            let (service, sought) = change(times.len() as u32);
            let answered = Instant::now();
            let from_answer = until_reached(&self.client, service, sought, answered);
            times.push((answered - requested + from_answer, from_answer));
            settled(proxy);
        }
        Change {
            from_request: median(times.iter().map(|time| time.0)),
            from_answer: median(times.iter().map(|time| time.1)),
            cpu: Time((proxy.cpu() - cpu) / times.len() as u32),
        }
    }

    pub fn connects(&mut self, service: u32) {
        let fresh = self.node.foreign_pod(&format!("{}-fresh", self.node.name));
        let targets = [service_address(service), (endpoint_address(0), PORT).into()];
        let pair = |_| targets.map(|to| connect(to, Duration::from_secs(3)).unwrap().0);
        let times: Vec<_> = fresh.enter(|| (0..3000).map(pair).collect());
        self.column.add("TCP connect through a Service", median(times.iter().map(|pair| pair[0])));
        self.column.add("TCP connect straight to an endpoint", median(times.iter().map(|pair| pair[1])));
    }
}

fn children(process: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let lists: String = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    lists.split_whitespace().map(|id| id.parse().unwrap()).collect()
}

/// Waits until the proxy is idle, and returns its CPU time.
pub fn settled(proxy: &Process) -> Duration {
    loop {
        let before = proxy.cpu();
        sleep(Duration::from_millis(50));
        if proxy.cpu() - before < Duration::from_millis(1) && children(proxy.id()).is_empty() {
            return proxy.cpu();
        }
    }
}

/// The most that the process and its children held at once, until `work` ended and the process was idle.
pub fn peak_memory<T>(proxy: &Process, work: impl FnOnce() -> T) -> (T, Figure) {
    let done = AtomicBool::new(false);
    let id = proxy.id();
    let resident =
        |id: u32| fs::read_to_string(format!("/proc/{id}/statm")).ok()?.split(' ').nth(1)?.parse::<u64>().ok();
    thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut pages = 0;
            while !done.load(Ordering::Relaxed) {
                pages = pages.max(children(id).into_iter().chain([id]).filter_map(resident).sum());
                sleep(Duration::from_millis(20));
            }
            4 * pages
        });
        let value = work();
        settled(proxy);
        done.store(true, Ordering::Relaxed);
        (value, Kibibytes(sampler.join().unwrap().max(proxy.memory("VmHWM"))))
    })
}
