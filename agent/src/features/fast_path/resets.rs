//! Closes in conntrack the connections that have been reset.
//!
//! Conntrack believes only a reset with the sequence number that it expects, and it has missed most of the numbers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::FlowCache;
use nodeweir_kernel::conntrack::Conntrack;

use crate::runtime::{Inputs, Pace, Progress, Reconciler, Runtime};

/// A reset waits for one to two of these. That gives its receiver time to challenge it, if it is forged.
const PERIOD: Duration = Duration::from_millis(500);

struct Closer {
    cache: Arc<FlowCache>,
    conntrack: Conntrack,
}

pub fn start(cache: Arc<FlowCache>, runtime: &Runtime) -> Result<()> {
    runtime.worker("fast-path-resets").1.start(Closer { cache, conntrack: Conntrack::open()? })
}

impl Reconciler for Closer {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        self.cache.take_resets().iter().try_for_each(|flow| self.conntrack.close(flow.source, flow.destination))?;
        Ok(Progress::DONE)
    }

    fn pace(&self) -> Pace {
        Pace::AgainIn(PERIOD)
    }
}
