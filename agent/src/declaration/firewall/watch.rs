//! Repeats the check now and then, for the metrics.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use tracing::debug;

use super::blocks;
use crate::options::Options;
use crate::runtime::metrics::Sample;
use crate::runtime::threads::lock;
use crate::runtime::{Firewall, Runtime};
use crate::sources::Facts;

/// The rest after a check is at least this many times as long, since a ruleset can be huge.
const REST_FACTOR: u32 = 200;

/// For each kind of our traffic, whether a rule stops it for certain.
type Blocked = BTreeMap<&'static str, bool>;

pub fn start(options: Arc<Options>, facts: Facts, runtime: &Runtime) -> Result<()> {
    let last = Arc::new(Mutex::new(Blocked::new()));
    let measured = last.clone();
    runtime.metrics.on_scrape(move || {
        let sample = |(what, &is_blocked): (&&str, &bool)| {
            Sample::gauge("firewall_blocks", "Whether a firewall stops this traffic", is_blocked.into())
                .by("traffic", what)
        };
        lock(&measured).iter().map(sample).collect()
    });
    let firewall = runtime.firewall.clone();
    runtime.scope.thread("firewall-watch", move || {
        let mut rest = options.sync_period;
        loop {
            std::thread::sleep(rest);
            let started = Instant::now();
            match look(&options, &facts, &firewall) {
                Ok(blocked) => *lock(&last) = blocked,
                Err(error) => debug!("cannot read the firewalls: {error:#}"),
            }
            rest = (REST_FACTOR * started.elapsed()).clamp(options.sync_period, 10 * options.sync_period);
        }
    })
}

fn look(options: &Options, facts: &Facts, firewall: &Firewall) -> Result<Blocked> {
    let openings = firewall.wanted();
    let mut blocked: Blocked = openings.iter().flat_map(|it| &it.probes).map(|probe| (probe.what, false)).collect();
    blocks::for_each(options, facts, &openings, |_, _, traffic, block| {
        *blocked.entry(traffic.what).or_default() |= block.is_certain;
    })?;
    Ok(blocked)
}
