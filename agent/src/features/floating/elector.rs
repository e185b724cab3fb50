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
/// Our own writes ask for a check too, and it should not fall into the failover that has caused them.
const CHECK_DELAY: Duration = Duration::from_millis(500);

/// By the link's index.
pub type Plans = BTreeMap<(u32, Family), LinkPlan>;

/// After either, the elector checks the kernel's entries.
pub enum Instruction {
    Follow(Plans),
    Check,
}

#[derive(Default, PartialEq, Eq)]
pub struct Outcome {
    pub answerers: BTreeMap<IpAddr, Answerer>,
    /// How often the node has begun to answer. Each time, any eviction must be ended.
    pub starts: usize,
    pub heard_routers: RouterMacs,
    pub problem: Option<String>,
}

/// Tells the time since the Unix epoch, and never goes back.
struct Clock {
    start: Instant,
    time_at_start: Duration,
}

impl Clock {
    fn now(&self) -> Duration {
        self.time_at_start + self.start.elapsed()
    }
}

pub struct Elector {
    netlink: Netlink,
    grace: Duration,
    clock: Clock,
    elections: BTreeMap<(u32, Family), LinkElection>,
    next_check: Option<Instant>,
    starts: usize,
    problem: Option<String>,
    /// Something that the elections do not know of has changed since the last outcome.
    has_news: bool,
}

impl Elector {
    pub fn new(grace: Duration) -> Result<Self, Error> {
        Ok(Self {
            netlink: Netlink::open()?,
            grace,
            clock: Clock { start: Instant::now(), time_at_start: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() },
            elections: BTreeMap::new(),
            next_check: None,
            starts: 0,
            problem: None,
            has_news: false,
        })
    }

    /// It touches nothing before the first plans, and ends with their sender. `report` gets each new outcome.
    pub fn run(mut self, instructions: Receiver<Instruction>, report: impl Fn(Outcome)) {
        let mut next_report = Instant::now();
        let mut next_tick = Instant::now();
        loop {
            let is_idle = self.elections.is_empty();
            let pause = if is_idle { Duration::MAX } else { next_tick.saturating_duration_since(Instant::now()) };
            let first = match instructions.recv_timeout(pause) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let mut plans = None;
            for instruction in first.into_iter().chain(instructions.try_iter()) {
                match instruction {
                    Instruction::Follow(newer) => plans = Some(newer),
                    Instruction::Check => _ = self.next_check.get_or_insert(Instant::now() + CHECK_DELAY),
                }
            }
            if let Some(plans) = plans {
                self.problem = self.follow(plans).err().map(|error| error.to_string());
                self.has_news = true;
                next_report = Instant::now();
            } else if is_idle || Instant::now() < next_tick {
                continue;
            }
            next_tick = Instant::now() + TICK;
            let writes = self.tick();
            if writes.started + writes.stopped > 0 || Instant::now() >= next_report {
                next_report = Instant::now() + REPORT_PERIOD;
                self.new_outcome().into_iter().for_each(&report);
            }
        }
    }

    fn tick(&mut self) -> Writes {
        let mut writes = Writes::default();
        for election in self.elections.values_mut() {
            election.tick(self.clock.now(), &mut self.netlink, &mut writes);
        }
        if self.next_check.is_some_and(|time| Instant::now() >= time) {
            let repaired = self.answered().and_then(|answered| self.repair(&answered));
            writes.failure = writes.failure.or(repaired.err());
        }
        self.starts += writes.started;
        self.has_news |= writes.started > 0 || writes.failure.is_some();
        if let Some(error) = &writes.failure {
            self.problem = Some(error.to_string());
        }
        writes
    }

    fn new_outcome(&mut self) -> Option<Outcome> {
        let mut has_news = std::mem::take(&mut self.has_news);
        for running in self.elections.values_mut() {
            has_news |= running.take_has_news();
        }
        has_news.then(|| Outcome {
            answerers: self.elections.values().flat_map(|it| it.election.answerers()).collect(),
            starts: self.starts,
            heard_routers: self.elections.iter().filter_map(|(&key, it)| Some((key, it.heard_router?))).collect(),
            problem: self.problem.clone(),
        })
    }

    fn answered(&mut self) -> Result<BTreeSet<(u32, IpAddr)>, Error> {
        self.next_check = None;
        self.netlink.answered_addresses().map(BTreeSet::from_iter)
    }

    /// One link's failure does not stop the others.
    fn follow(&mut self, plans: Plans) -> Result<(), Error> {
        let answered = self.answered()?;
        self.elections.retain(|key, running| plans.get(key).is_some_and(|plan| plan.is_like(&running.plan)));
        let mut outcome = Ok(());
        for ((link, family), plan) in plans {
            if let Some(running) = self.elections.get_mut(&(link, family)) {
                running.follow(plan);
                continue;
            }
            let adopted = answered.iter().filter(|&&(on, address)| on == link && family.has(address)).map(|it| it.1);
            let election = Election::new(self.clock.now(), plan.link.mac, self.grace, adopted);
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
