//! The thread that runs the elections. It never waits for nftables or the API server, so neither can delay a failover.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use nodeweir_link::{Error, Netlink};
use nodeweir_model::Family;
use nodeweir_model::floating::timing::TICK;
use nodeweir_model::floating::{Answerer, Election};

use super::link_election::{LinkElection, LinkPlan, Writes};
use super::routers::RouterMacs;

/// How soon `status` shows a change that has not involved this node.
const REPORT_PERIOD: Duration = Duration::from_millis(250);

/// By the link's index. Each one that arrives also makes the elector check the kernel's entries.
pub type Plans = BTreeMap<(u32, Family), LinkPlan>;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Outcome {
    pub answerers: BTreeMap<IpAddr, Answerer>,
    /// How often the node has begun to answer. Each time, any eviction must be ended.
    pub starts: usize,
    pub heard_routers: RouterMacs,
    pub problem: Option<String>,
}

pub struct Elector {
    netlink: Netlink,
    grace: Duration,
    /// An instant, and the time since the Unix epoch that it stands for.
    origin: (Instant, Duration),
    elections: BTreeMap<(u32, Family), LinkElection>,
    outcome: Outcome,
}

impl Elector {
    pub fn new(grace: Duration) -> Result<Self, Error> {
        Ok(Self {
            netlink: Netlink::open()?,
            grace,
            origin: (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            elections: BTreeMap::new(),
            outcome: Outcome::default(),
        })
    }

    /// It touches nothing before the first plans, and ends with their sender. `report` gets each new outcome.
    pub fn run(mut self, plans: Receiver<Plans>, report: impl Fn(Outcome)) {
        let mut reported = None;
        let mut next_report = Instant::now();
        let mut next_tick = Instant::now();
        loop {
            let is_idle = self.elections.is_empty();
            let pause = if is_idle { Duration::MAX } else { next_tick.saturating_duration_since(Instant::now()) };
            match plans.recv_timeout(pause) {
                Ok(first) => {
                    let newest = plans.try_iter().last().unwrap_or(first);
                    self.outcome.problem = self.follow(newest).err().map(|error| error.to_string());
                    next_report = Instant::now();
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            next_tick = Instant::now() + TICK;
            let writes = self.tick();
            if writes.started + writes.stopped > 0 || Instant::now() >= next_report {
                next_report = Instant::now() + REPORT_PERIOD;
                let now = self.now();
                self.outcome.answerers = self.elections.values().flat_map(|it| it.election.answerers(now)).collect();
                self.outcome.heard_routers =
                    self.elections.iter().filter_map(|(&key, it)| Some((key, it.heard_router?))).collect();
                if reported.as_ref() != Some(&self.outcome) {
                    reported = Some(self.outcome.clone());
                    report(self.outcome.clone());
                }
            }
        }
    }

    fn now(&self) -> Duration {
        self.origin.1 + self.origin.0.elapsed()
    }

    fn tick(&mut self) -> Writes {
        let mut writes = Writes::default();
        for election in self.elections.values_mut() {
            election.tick(self.origin.1 + self.origin.0.elapsed(), &mut self.netlink, &mut writes);
        }
        self.outcome.starts += writes.started;
        if let Some(error) = &writes.failure {
            self.outcome.problem = Some(error.to_string());
        }
        writes
    }

    /// One link's failure does not stop the others.
    fn follow(&mut self, plans: Plans) -> Result<(), Error> {
        let answered = BTreeSet::from_iter(self.netlink.answered_addresses()?);
        self.elections.retain(|key, running| plans.get(key).is_some_and(|plan| plan.is_like(&running.plan)));
        let mut outcome = Ok(());
        for ((link, family), plan) in plans {
            if let Some(running) = self.elections.get_mut(&(link, family)) {
                running.follow(plan);
                continue;
            }
            let adopted = answered.iter().filter(|&&(on, address)| on == link && family.has(address)).map(|it| it.1);
            let election = Election::new(self.now(), plan.link.mac, self.grace, adopted);
            match LinkElection::open(plan, election) {
                Ok(running) => _ = self.elections.insert((link, family), running),
                Err(error) => outcome = Err(error),
            }
        }
        self.repair(&answered).and(outcome)
    }

    /// The kernel drops a link's entries when it loses its carrier.
    fn repair(&mut self, answered: &BTreeSet<(u32, IpAddr)>) -> Result<(), Error> {
        let holds = |link, address| {
            self.elections.get(&(link, Family::of(address))).is_some_and(|it| it.election.holds(address))
        };
        for &(link, address) in answered.iter().filter(|&&(link, address)| !holds(link, address)) {
            self.netlink.stop_answering(link, address)?;
        }
        let mut diverted = BTreeSet::from_iter(self.netlink.diverted_addresses()?);
        for (&(link, _), running) in &self.elections {
            for &address in running.plan.wishes.keys().filter(|&&address| running.election.holds(address)) {
                let has_route = diverted.remove(&address) || address.is_ipv6();
                if !has_route || !answered.contains(&(link, address)) {
                    running.start_answering(address, &mut self.netlink)?;
                }
            }
        }
        diverted.into_iter().try_for_each(|address| self.netlink.stop_diverting(address))
    }
}
