//! The thread that reads flows and counts from the kernel, at a pace that no flood can raise.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nodeweir_kernel::Nftables;
use nodeweir_kernel::conntrack::NewConnections;
use nodeweir_kernel::drops::{Counted, DropLog, Drops, Subject};
use nodeweir_link::{Netlink, packet_path};
use nodeweir_model::drops::{Cause, Effect, FlowEvent};
use tokio::runtime::Handle;
use tracing::warn;

use super::journal::{FlowClass, Follower, Journal};
use super::record::Filter;
use super::tally::{Growth, Tally};
use crate::declaration::{Flow, FlowsInPods, RunningFeatures};
use crate::options::Options;
use crate::runtime::metrics::Sample;
use crate::runtime::threads::lock;
use crate::runtime::{Runtime, threads};
use crate::sources::{AddressResolver, Occasion};

/// The least time between two readings, and the most that each takes from a table and from conntrack.
const TURN: Duration = Duration::from_millis(100);
const DROPS_IN_A_TURN: usize = 100;
const CONNECTIONS_IN_A_TURN: usize = 1000;
const COUNT_PERIOD: Duration = Duration::from_secs(1);

struct Recorder {
    journal: Arc<Journal>,
    tally: Arc<Mutex<Tally>>,
    drops: Vec<Drops>,
    nftables: Nftables,
    features: RunningFeatures,
    resolver: AddressResolver,
    tasks: Handle,
}

/// `drops` are those of the features that are on.
pub fn start(
    options: &Options,
    runtime: &Runtime,
    drops: Vec<Drops>,
    features: RunningFeatures,
    resolver: AddressResolver,
) -> Result<Arc<Journal>> {
    let journal = Arc::new(Journal::new(options.node_name.clone(), NewConnections::open()?));
    let mut tally = Tally::default();
    let causes = drops.iter().flat_map(|it| it.causes).filter(|cause| cause.effect != Effect::Audited);
    causes.clone().for_each(|&cause| tally.add(None, cause, 0));
    // A series for every cause and namespace would be millions in a large cluster.
    let of_policies: Vec<Cause> = causes.copied().filter(|cause| cause.direction.is_some()).collect();
    let tally = Arc::new(Mutex::new(tally));
    let nftables = runtime.nftables.clone();
    let tasks = Handle::current();

    let measured = journal.clone();
    let counted = tally.clone();
    let local = resolver.clone();
    runtime.metrics.on_scrape(move || {
        let series = |namespace: String| of_policies.iter().map(move |&cause| (namespace.clone(), cause));
        let expected = local.local_namespaces().into_iter().flat_map(series).collect();
        let lost =
            Sample::counter("flow_records_lost", "Flows that came too fast for a record", measured.status().lost);
        lock(&counted).samples(expected).chain([lost]).collect()
    });
    if options.flags.flow_log {
        let follower = journal.follow(Filter::default())?.1;
        let tasks = tasks.clone();
        threads::spawn("flow-log", move || write_log(follower, &tasks))?;
    }
    let recorder = Recorder { journal: journal.clone(), tally, drops, nftables, features, resolver, tasks };
    threads::spawn("flows", move || recorder.keep_running())?;
    Ok(journal)
}

/// On a thread of its own, since a log collector that stalls must hold up nothing else.
fn write_log(mut follower: Follower, tasks: &Handle) {
    let mut write = || -> Result<Infallible> {
        loop {
            let line = serde_json::to_string(&tasks.block_on(follower.next()))? + "\n";
            std::io::stdout().write_all(line.as_bytes())?;
        }
    };
    let Err(error) = write();
    warn!("cannot write the flow log, so it ends here: {error}");
}

impl Recorder {
    fn keep_running(self) {
        loop {
            let Err(error) = self.run();
            self.report(Some(format!("no flows are recorded: {error:#}")));
            std::thread::sleep(COUNT_PERIOD);
        }
    }

    fn report(&self, problem: Option<String>) {
        let is_news = self.journal.set_problem(problem.clone());
        if is_news && let Some(problem) = problem {
            warn!("{problem}");
        }
    }

    fn run(&self) -> Result<Infallible> {
        let is_blind = !self.drops.is_empty() && !self.nftables.can_log();
        let logs = self.drops.iter().filter(|_| !is_blind).map(|&drops| DropLog::open(self.nftables.clone(), drops));
        let mut logs = logs.collect::<Result<Vec<_>, _>>()?;
        self.report(
            is_blind.then(|| "no drops are recorded, since the kernel cannot log; see `nodeweir doctor`".into()),
        );
        let connections = lock(&self.journal.connections).events.as_fd().try_clone_to_owned()?;
        let mut growth = Growth::since(self.counts()?);
        let mut counted = Instant::now();
        let mut has_news = false;
        loop {
            let is_followed = lock(&self.journal.connections).followers > 0;
            let sockets = logs.iter().map(AsFd::as_fd).chain([connections.as_fd()]);
            let mut sockets: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
            match poll(&mut sockets, (if is_followed { TURN } else { COUNT_PERIOD }).as_millis() as u16) {
                Ok(ready) => has_news |= ready > 0,
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
            let began = Instant::now();
            let mut events = self.new_connections()?;
            logs.iter_mut().try_for_each(|log| log.read(DROPS_IN_A_TURN).map(|some| events.extend(some)))?;
            if !events.is_empty() {
                self.tasks.block_on(self.record(events));
            }
            for FlowsInPods { flows, lost } in self.features.iter().map(|feature| feature.take_flows()) {
                flows.into_iter().for_each(|flow| self.journal.add(flow));
                self.journal.add_losses(FlowClass::Stopped, lost);
            }
            // A count grows only after a packet has been logged, so an idle node reads none.
            if counted.elapsed() >= COUNT_PERIOD && (std::mem::take(&mut has_news) || is_blind || !growth.is_empty()) {
                counted = Instant::now();
                let overflow = logs.iter_mut().map(|log| u64::from(log.take_losses())).sum();
                self.tasks.block_on(self.count(growth.advance(self.counts()?), overflow));
                let overflow = lock(&self.journal.connections).events.take_losses();
                self.journal.add_losses(FlowClass::Allowed, overflow.into());
            }
            std::thread::sleep(TURN.saturating_sub(began.elapsed()));
        }
    }

    fn new_connections(&self) -> Result<Vec<FlowEvent>> {
        let is_followed = lock(&self.journal.connections).followers > 0;
        let own = if is_followed { BTreeSet::from_iter(Netlink::open()?.ips()?) } else { BTreeSet::new() };
        let connections = &mut lock(&self.journal.connections);
        if connections.followers > 0 {
            connections.events.subscribe()?;
        }
        Ok(connections.events.read(CONNECTIONS_IN_A_TURN, |ip| own.contains(&ip))?)
    }

    async fn record(&self, events: Vec<FlowEvent>) {
        let time = Timestamp::now();
        let ends = events.iter().flat_map(|it| [it.client.ip(), it.server.ip()]).collect();
        let pods = self.resolver.find_pods_at(&ends, Occasion::Flows).await;
        let senders = self.resolver.pods_on_links().await;
        let named = |event: FlowEvent| {
            let sender = senders.get(&event.link).cloned();
            let [client, server] = [event.client, event.server].map(|end| pods.get(&end.ip()).cloned());
            // The pod that has a forged address is not the one that sent the packet.
            let client = if event.cause.is_some_and(|cause| cause.is_forgery) { sender.clone() } else { client };
            Flow { sender, client, server, ..Flow::new(time, event) }
        };
        // The node's own connections, and the tunnel's, would bury those of pods and Services.
        let matters = |Flow { event, client, server, .. }: &Flow| {
            event.cause.is_some() || event.is_translated() || client.is_some() || server.is_some()
        };
        let mut flows: Vec<_> = events.into_iter().map(named).filter(matters).collect();
        for feature in self.features.iter() {
            flows = feature.describe(flows).await;
        }
        flows.into_iter().for_each(|flow| self.journal.add(flow));
    }

    fn counts(&self) -> Result<Vec<(Counted, u64)>> {
        let tables = self.drops.iter().flat_map(|drops| packet_path::families().map(move |family| (drops, family)));
        Ok(tables.map(|(drops, family)| drops.counts(&self.nftables, family)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    async fn count(&self, growth: Vec<(Counted, u64)>, mut lost: u64) {
        let addresses =
            growth.iter().filter_map(|(it, _)| if let Subject::Pod(ip) = it.subject { Some(ip) } else { None });
        let pods = self.resolver.pods_at(&addresses.collect()).await;
        let senders = self.resolver.pods_on_links().await;
        for (Counted { cause, subject, .. }, packets) in growth {
            match (cause, subject) {
                (None, _) => lost += packets,
                (Some(cause), Subject::Pod(ip)) => lock(&self.tally).add(pods.get(&ip), cause, packets),
                (Some(cause), Subject::Link(index)) => lock(&self.tally).add(senders.get(&index), cause, packets),
            }
        }
        self.journal.add_losses(FlowClass::Stopped, lost);
    }
}
