//! The work that no event announces.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::{FlowCache, Pause};

use crate::runtime::{Inputs, Pace, Progress, Reconciler, Runtime};

/// Conntrack hears of a connection's last segments after one to two of these.
const PERIOD: Duration = Duration::from_secs(1);

struct Upkeep {
    cache: Arc<FlowCache>,
    /// Held while a link's forwarding program is being moved.
    pause: Option<Pause>,
}

pub fn start(cache: Arc<FlowCache>, runtime: &Runtime) -> Result<()> {
    runtime.worker("fast-path-chores").1.start(Upkeep { cache, pause: None })
}

impl Upkeep {
    fn stay_last(&mut self) -> Result<()> {
        let overtaken = self.cache.programs().overtaken()?;
        if overtaken.is_empty() {
            self.pause = None;
            return Ok(());
        }
        self.pause = Some(self.cache.pause()?);
        Ok(self.cache.programs().move_last(overtaken)?)
    }
}

impl Reconciler for Upkeep {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        Ok(Progress::of([self.cache.sweep_connections().map_err(Into::into), self.stay_last()]))
    }

    fn pace(&self) -> Pace {
        Pace::AgainIn(PERIOD)
    }
}
