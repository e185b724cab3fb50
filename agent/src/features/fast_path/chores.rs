//! The work that no event announces.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::FlowCache;
use nodeweir_kernel::conntrack::Conntrack;

use crate::runtime::{Inputs, Pace, Progress, Reconciler, Runtime};

/// A reset waits for one to two of these. That gives its receiver time to challenge it, if it is forged.
const PERIOD: Duration = Duration::from_millis(500);

struct Chores {
    cache: Arc<FlowCache>,
    conntrack: Conntrack,
}

pub fn start(cache: Arc<FlowCache>, runtime: &Runtime) -> Result<()> {
    runtime.worker("fast-path-chores").1.start(Chores { cache, conntrack: Conntrack::open()? })
}

impl Reconciler for Chores {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        // Conntrack believes only a reset with the sequence number that it expects, and it has missed most numbers.
        let closed = self.cache.take_resets().iter().try_for_each(|it| self.conntrack.close(it.source, it.destination));
        let failures = [closed, self.cache.programs().stay_last()].into_iter().filter_map(Result::err);
        Ok(Progress::Done(failures.map(|error| error.to_string()).collect()))
    }

    fn pace(&self) -> Pace {
        Pace::AgainIn(PERIOD)
    }
}
