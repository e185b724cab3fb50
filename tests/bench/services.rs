//! The Service proxy beside kube-proxy in two modes, in turn, against one API server.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use crate::fleet::{Fleet, connect, endpoint_address, endpoints_of, service_address, until_reached};
use crate::report::Figure::{Kibibytes, Time};
use crate::report::{self, Column, Figure, median};

/// Each with kube-proxy's mode, unless it is ours.
const CONTENDERS: [(&str, Option<&str>); 3] =
    [("nodeweir", None), ("kube-proxy nftables", Some("nftables")), ("kube-proxy iptables-legacy", Some("iptables"))];

/// A node of its own for one contender.
struct Trial<'a> {
    fleet: &'a Fleet,
    node: Node,
    client: Pod,
    mode: Option<&'static str>,
    column: Column,
}

impl<'a> Trial<'a> {
    fn new(fleet: &'a Fleet, (name, mode): (&'static str, Option<&'static str>)) -> Self {
        let node = fleet.cluster.idle_node(mode.unwrap_or(name), Subnet::Near);
        node.use_fast_tools();
        node.ip(&format!("route add 10.128.0.0/10 via {}", fleet.backend.address(V4)));
        fleet.backend.ip(&format!("route add {} via {}", node.ranges[0], node.address(V4)));
        Self {
            fleet,
            client: node.foreign_pod(&format!("{}-client", node.name)),
            node,
            mode,
            column: Column::new(name),
        }
    }

    fn start(&self) -> Process {
        let mut command = self.mode.map_or_else(|| self.node.agent_command(), |_| self.node.kube_proxy_command());
        command.arg(format!("--proxy-mode={}", self.mode.unwrap_or("nftables"))).arg("--cluster-cidr=10.244.0.0/16");
        self.node.spawn("proxy", &mut command)
    }

    /// Times a sample, and then checks that every Service works at its first try.
    fn cold_start(&mut self, size: u32) -> (Process, Figure) {
        let (started, proxy) = (Instant::now(), self.start());
        let sample = || (0..10).map(|tenth| until_reached(&self.client, (size - 1) * tenth / 9, None, started)).max();
        let (time, memory) = peak_memory(&proxy, sample);
        let works = |number| connect(service_address(number), Duration::from_millis(900)).is_some();
        assert!(self.client.enter(|| (0..size).all(works)), "the sample worked before all Services did");
        self.column.add("Process start to all Services working", Time(time.unwrap()));
        (proxy, memory)
    }

    /// `change` returns the Service and endpoint that show it. Returns the median time and the mean CPU time.
    fn time(&self, proxy: &Process, change: impl Fn(u32) -> (u32, Option<u32>)) -> [Figure; 2] {
        let (began, cpu, mut times) = (Instant::now(), settled(proxy), Vec::new());
        while times.len() < 3 || times.len() < 30 && began.elapsed() < Duration::from_secs(8) {
            let started = Instant::now();
            let (service, endpoint) = change(times.len() as u32);
            times.push(until_reached(&self.client, service, endpoint, started));
            settled(proxy);
        }
        [median(times.clone()), Time((proxy.cpu() - cpu) / times.len() as u32)]
    }

    fn replace(&mut self, proxy: &Process) {
        let [time, cpu] = self.time(proxy, |round| (round, Some(self.fleet.replace_endpoint(round))));
        self.column.add("One endpoint replaced, API write to packet", time);
        self.column.add("CPU for that change, children included", cpu);
    }

    fn connects(&mut self, service: u32) {
        let fresh = self.node.foreign_pod(&format!("{}-fresh", self.node.name));
        let targets = [service_address(service), (endpoint_address(0), PORT).into()];
        let pair = |_| targets.map(|to| connect(to, Duration::from_secs(3)).unwrap().0);
        let times: Vec<_> = fresh.enter(|| (0..3000).map(pair).collect());
        self.column.add("TCP connect through a Service", median(times.iter().map(|pair| pair[0])));
        self.column.add("TCP connect straight to an endpoint", median(times.iter().map(|pair| pair[1])));
    }

    /// How far behind the proxy is after two seconds of changes, and after six.
    fn churn(&mut self, size: u32) {
        let (fleet, client, started) = (self.fleet, &self.client, Instant::now());
        let lags = thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    for change in (writer..1200).step_by(4) {
                        sleep((Duration::from_millis(5) * change).saturating_sub(started.elapsed()));
                        fleet.replace_endpoint(2 + change % (size - 2));
                    }
                });
            }
            let probe = |service, seconds| {
                sleep(Duration::from_secs(seconds));
                let written = Instant::now();
                until_reached(client, service, Some(fleet.replace_endpoint(service)), written)
            };
            [scope.spawn(move || probe(0, 2)), scope.spawn(move || probe(1, 6))].map(|it| it.join().unwrap())
        });
        self.column.add("At 200 changes a second, one change after 2 s", Time(lags[0]));
        self.column.add("At 200 changes a second, one change after 6 s", Time(lags[1]));
    }

    fn everything(mut self, size: u32, first_unused: u32) -> Column {
        let fleet = self.fleet;
        let (proxy, memory) = self.cold_start(size);
        self.replace(&proxy);
        self.column.add("Peak memory, children included", memory);
        self.connects(size - 1);
        self.column.add("Memory that is the program's own file", Kibibytes(proxy.memory("RssFile")));
        let [time, _] = self.time(&proxy, |round| {
            let new = fleet.unused_endpoint();
            fleet.write_slice("PUT", 30 + round, 0, endpoints_of(30 + round).chain([new]));
            (30 + round, Some(new))
        });
        self.column.add("One endpoint added", time);
        let [time, _] = self.time(&proxy, |round| {
            fleet.write_slice("POST", first_unused + round, 0, endpoints_of(0));
            fleet.create_service(first_unused + round, &json!({}));
            (first_unused + round, None)
        });
        self.column.add("One Service added", time);
        self.churn(size);

        settled(&proxy);
        drop(proxy);
        let new = fleet.replace_endpoint(0);
        let (started, _proxy) = (Instant::now(), self.start());
        self.column.add("Restart with the rules in place", Time(until_reached(&self.client, 0, Some(new), started)));
        // kube-proxy would wait for its next periodic sync.
        if self.mode.is_none() {
            self.node.sh("nft flush ruleset");
            self.column
                .add("Repair after a flush of the ruleset", Time(until_reached(&self.client, 0, None, Instant::now())));
        }
        self.column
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
fn peak_memory<T>(proxy: &Process, work: impl FnOnce() -> T) -> (T, Figure) {
    let (done, id) = (AtomicBool::new(false), proxy.id());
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

pub fn compare(size: u32) {
    let fleet = Fleet::new(size, &json!({}));
    let trial = |(turn, contender): (u32, _)| Trial::new(&fleet, contender).everything(size, size + 100 * turn);
    let (columns, file, title): (Vec<_>, _, _) =
        ((0..).zip(CONTENDERS).map(trial).collect(), format!("services-{size}"), format!("{size} Services"));
    report::table(&file, &title, &columns);
    report::chart(&file, &title, &columns, 5);
}

/// For sizes at which kube-proxy takes too long.
pub fn alone(size: u32) {
    let column = Trial::new(&Fleet::new(size, &json!({})), CONTENDERS[0]).everything(size, size);
    report::table(&format!("alone-{size}"), &format!("{size} Services, nodeweir alone"), &[column]);
}

pub fn affinity() {
    let fleet = Fleet::new(1000, &json!({"sessionAffinity": "ClientIP"}));
    let columns = CONTENDERS.map(|contender| {
        let mut trial = Trial::new(&fleet, contender);
        let (proxy, memory) = trial.cold_start(1000);
        // A client would stay with its endpoint, so all five are replaced.
        let [time, cpu] = trial.time(&proxy, |round| {
            let new = fleet.unused_endpoint();
            fleet.write_slice("PUT", round, 0, [new]);
            (round, Some(new))
        });
        trial.column.add("A Service's endpoints replaced", time);
        trial.column.add("CPU for that change, children included", cpu);
        trial.column.add("Peak memory, children included", memory);
        trial.connects(999);
        trial.column
    });
    report::table("affinity", "1,000 Services with ClientIP affinity", &columns);
}

pub fn wide() {
    let fleet = Fleet::new(2, &json!({}));
    let part = |part: u32| 100 * part + 10..100 * part + 110;
    (0..50).for_each(|number| fleet.write_slice(if number == 0 { "PUT" } else { "POST" }, 1, number, part(number)));
    let columns = CONTENDERS.map(|contender| {
        let mut trial = Trial::new(&fleet, contender);
        let (proxy, memory) = trial.cold_start(2);
        // One endpoint in 5,000 is slow to find, so a small Service's change, which comes after it, stands witness.
        let [time, cpu] = trial.time(&proxy, |_| {
            fleet.write_slice("PUT", 1, 0, part(0).skip(1).chain([fleet.unused_endpoint()]));
            (0, Some(fleet.replace_endpoint(0)))
        });
        trial.column.add("One endpoint replaced, then one of a small Service", time);
        trial.column.add("CPU for the two changes, children included", cpu);
        trial.column.add("Peak memory, children included", memory);
        trial.connects(1);
        trial.column
    });
    report::table("wide", "One Service with 5,000 endpoints", &columns);
}
