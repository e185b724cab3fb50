//! Finds the cluster's pod ranges. Without them, packets for a Node that we have not heard of would leave in the clear.
//!
//! It is a worker of its own, so that an agent that knows no range is not ready, and yet keeps its pods' network.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ipnet::IpNet;
use nodeweir_link::packet_path;
use nodeweir_model::Family;
use nodeweir_model::pod_network::{ClusterRange, NetworkSettings, Peer, cluster_range};
use serde::Serialize;
use tokio::runtime::Handle;

pub use super::recorded_ranges::FILE;
use super::recorded_ranges::RecordedRanges;
use crate::declaration::Row;
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::features::pod_network::observations::{Observations, Observed};
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::api::{Node, queries};

pub const NAME: &str = "cluster-range";
const FIX: &str = "set the chart's value clusterCidrs, or pass --cluster-cidr";
/// The ranges hardly ever change, and every node asks.
const READ_PERIOD: Duration = Duration::from_mins(10);

struct Finder {
    client: kube::Client,
    tasks: Handle,
    state_dir: PathBuf,
    given: Vec<ClusterRange>,
    recorded: RecordedRanges,
    /// When the API server last answered for all the ConfigMaps.
    read_at: Option<Instant>,
    own: Option<Peer>,
    observations: Observations,
    deliver: Box<dyn Fn(Vec<IpNet>) + Send>,
}

/// `router` gets the ranges through `set`. It waits for the first search, so that no pod starts before their guards.
pub fn start<R: Reconciler>(
    settings: &NetworkSettings,
    state_dir: PathBuf,
    observations: Observations,
    runtime: &Runtime,
    sources: &Sources,
    router: Worker<R>,
    set: fn(&mut R, Vec<IpNet>) -> Due,
) -> Result<()> {
    let (worker, pending) = runtime.worker(NAME);
    sources.follow(queries::own_node(&settings.node_name), &worker, |this: &mut Finder, _, node: Option<Node>| {
        let Some(Node { peer, .. }) = node else { return Due::Never };
        let is_same = |old: Peer| old.pod_ranges == peer.pod_ranges && old.addresses == peer.addresses;
        if this.own.replace(peer.clone()).is_some_and(is_same) { Due::Never } else { Due::NOW }
    });
    router.set_input(NAME, Inputs::Incomplete);
    let given = |&range: &IpNet| ClusterRange { range, source: "--cluster-cidr".into() };
    pending.start(Finder {
        client: sources.api.client.clone(),
        tasks: Handle::current(),
        given: settings.cluster_ranges.iter().map(given).collect(),
        recorded: RecordedRanges::load(&state_dir),
        state_dir,
        read_at: None,
        own: None,
        observations,
        deliver: Box::new(move |ranges| {
            router.tell(move |router| set(router, ranges));
            router.set_input(NAME, Inputs::Current);
        }),
    })
}

impl Finder {
    /// The cluster's ranges, and those of this Node's for which there is none.
    fn choose(&self) -> (Vec<ClusterRange>, Vec<IpNet>) {
        let mut chosen: Vec<ClusterRange> = Vec::new();
        let mut lacking: Vec<IpNet> = Vec::new();
        let Some(own) = &self.own else { return (chosen, lacking) };
        let found: Vec<ClusterRange> = self.recorded.pod_ranges();
        for &own_range in own.pod_ranges.iter().filter(|it| packet_path::has_family(Family::of(it.addr()))) {
            match cluster_range(own, own_range, &self.given, &found, &self.recorded.service_ranges()) {
                Some(range) => chosen.push(range.clone()),
                None => lacking.push(own_range),
            }
        }
        (chosen, lacking)
    }

    fn needs_reading(&self) -> bool {
        let (chosen, lacking) = self.choose();
        let is_all_given: bool = !self.given.is_empty() && chosen.iter().all(|range| self.given.contains(range));
        !lacking.is_empty() || !is_all_given && self.read_at.is_none_or(|time| time.elapsed() > READ_PERIOD)
    }

    /// Returns what has failed.
    fn read(&mut self) -> Vec<String> {
        let before: RecordedRanges = self.recorded.clone();
        let mut failures: Vec<String> = self.tasks.block_on(self.recorded.refresh(self.client.clone()));
        self.read_at = failures.is_empty().then(Instant::now);
        if self.recorded != before
            && let Err(error) = self.recorded.save(&self.state_dir)
        {
            failures.push(format!("{error:#}"));
        }
        failures
    }

    /// Returns the problem, if a family has no range.
    fn announce(&self, failures: &[String]) -> Option<String> {
        let (chosen, lacking) = self.choose();
        let problem: Option<String> = lacking.first().map(|own_range| {
            let family: Family = Family::of(own_range.addr());
            let found = self.recorded.pod_ranges().into_iter().filter(|it| family.has(it.range.addr()));
            let unfit = found.map(|ClusterRange { range, source }| {
                format!("; {range} in {source} does not hold {own_range}, or holds this Node or Services too")
            });
            let causes: String = unfit.chain(failures.iter().map(|failure| format!("; {failure}"))).collect();
            format!(
                "the cluster's {family} pod range is unknown, so packets for a new Node could leave in the clear{causes}"
            )
        });
        (self.deliver)(chosen.iter().map(|it| it.range).collect());
        let mut observed = self.observations.lock();
        observed.cluster_ranges = chosen;
        observed.cluster_range_problem = problem.clone();
        problem
    }
}

impl Reconciler for Finder {
    const CALLS_API_SERVER: bool = true;

    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        // What is known already must not wait for a slow API server.
        let (chosen, lacking) = self.choose();
        if !chosen.is_empty() && lacking.is_empty() {
            self.announce(&[]);
        }
        let failures: Vec<String> = if self.needs_reading() { self.read() } else { Vec::new() };
        match self.announce(&failures) {
            // An agent that is not ready halts a rolling update.
            Some(problem) => bail!("{problem}; {FIX}"),
            None if self.own.as_ref().is_none_or(|own| own.pod_ranges.is_empty()) => Ok(Progress::Waiting),
            None => Ok(Progress::DONE),
        }
    }
}

#[derive(Serialize)]
pub struct RangeStatus {
    range: IpNet,
    source: String,
}

impl Row for RangeStatus {
    const HEADINGS: &[&str] = &["CLUSTER RANGE", "SOURCE"];

    fn cells(&self) -> Vec<String> {
        vec![self.range.to_string(), self.source.clone()]
    }
}

/// Empty unless the node encrypts.
pub fn status(observed: &Observed) -> Vec<RangeStatus> {
    observed.cluster_ranges.iter().map(|it| RangeStatus { range: it.range, source: it.source.clone() }).collect()
}

/// `doctor`'s check, for a running agent that encrypts.
pub fn assess(observed: &Observed) -> Result<Assessment> {
    if let Some(problem) = &observed.cluster_range_problem {
        return fault(problem.clone(), FIX);
    }
    let describe = |ClusterRange { range, source }: &ClusterRange| format!("{range} from {source}");
    let is_guarded = |it: &&ClusterRange| {
        let mut networks = observed.plan.iter().map(|plan| &plan.network);
        networks.all(|network| network.guards.contains_key(&it.range) || network.routes.contains_key(&it.range))
    };
    match observed.cluster_ranges.iter().find(|it| !is_guarded(it)) {
        Some(range) => warning(
            format!("{} holds a Node's address, so packets for a new Node could leave in the clear", describe(range)),
            "give clusterCidrs, or --cluster-cidr, a range that holds only pods",
        ),
        None => ok(Vec::from_iter(observed.cluster_ranges.iter().map(describe)).join(", ")),
    }
}
