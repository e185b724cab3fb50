//! Looks for the changes that have no event, and then vouches for the cache's entries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nodeweir_kernel::LegacyRules;
use nodeweir_kernel::bpf::{FlowCache, Lifetimes};
use nodeweir_link::{Route, RouteExpiry};
use nodeweir_model::Concern;

use super::assurance::{Assurance, SharedAssurance};
use super::blind_spots::BlindSpots;
use super::invalidation::Invalidator;
use super::lifetimes;
use crate::runtime::threads::lock;
use crate::runtime::{Inputs, Pace, Progress, Reconciler, Runtime};

const PERIOD: Duration = Duration::from_millis(500);
/// While the agent does not vouch, nothing depends on the next look, and what it finds can be costly to list.
const PERIOD_IN_DOUBT: Duration = Duration::from_secs(2);

struct Heartbeat {
    cache: Arc<FlowCache>,
    invalidator: Invalidator,
    blind_spots: BlindSpots,
    route_expiry: RouteExpiry,
    /// `None` unless the last beat has vouched.
    last: Option<Observation>,
    period: Duration,
    shown: SharedAssurance,
}

struct Observation {
    lifetimes: Lifetimes,
    rules: LegacyRules,
    expired_routes: Vec<Route>,
}

impl Observation {
    fn differs_from(&self, last: &Self) -> bool {
        self.lifetimes != last.lifetimes
            || self.expired_routes != last.expired_routes
            || self.rules.have_changed_since(&last.rules)
    }
}

pub fn start(cache: Arc<FlowCache>, invalidator: Invalidator, shown: SharedAssurance, runtime: &Runtime) -> Result<()> {
    let blind_spots = BlindSpots::open()?;
    let route_expiry = RouteExpiry::open()?;
    let heartbeat = Heartbeat { cache, invalidator, blind_spots, route_expiry, last: None, period: PERIOD, shown };
    runtime.worker("fast-path-beat").1.start(heartbeat)
}

impl Heartbeat {
    fn observe(&mut self) -> Result<Observation> {
        self.blind_spots.rule_out()?;
        let rules = LegacyRules::read()?.context("iptables-legacy has too many rules to watch")?;
        Ok(Observation { lifetimes: lifetimes::read()?, rules, expired_routes: self.route_expiry.expired()? })
    }

    fn vouch(&mut self, last: Option<Observation>) -> Result<Lifetimes> {
        let checked = Instant::now();
        let now = self.observe()?;
        if last.is_none_or(|last| now.differs_from(&last)) {
            if let Some(cause) = now.rules.unsteady() {
                bail!("iptables-legacy {cause}");
            }
            self.cache.end(&[Concern::Everything])?;
        }
        // The thread that waits for events may be behind, or have failed.
        self.invalidator.catch_up()?;
        self.cache.vouch(checked, now.lifetimes)?;
        Ok(self.last.insert(now).lifetimes)
    }
}

impl Reconciler for Heartbeat {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let last = self.last.take();
        let has_vouched = last.is_some();
        let outcome = self.vouch(last);
        // One failure may be a table that was replaced while it was read.
        self.period = if outcome.is_ok() || has_vouched { PERIOD } else { PERIOD_IN_DOUBT };
        match outcome {
            Ok(lifetimes) => *lock(&self.shown) = Assurance::Given(lifetimes),
            Err(reason) => {
                *lock(&self.shown) = Assurance::Withheld(format!("{reason:#}"));
                if has_vouched {
                    self.cache.end(&[Concern::Everything])?;
                }
            }
        }
        Ok(Progress::DONE)
    }

    fn pace(&self) -> Pace {
        Pace::AgainIn(self.period)
    }
}
