//! Empties the cache after each change that could send a flow's packets elsewhere, or drop them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::bpf::FlowCache;
use nodeweir_link::{PathChange, PathEvents};
use tracing::warn;

use super::links::Links;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};

/// A pod can cause neighbour events at will, and each invalidation sends a packet of every flow through the stack.
const REST: Duration = Duration::from_millis(20);

struct Invalidator(Arc<FlowCache>);

pub fn start(cache: Arc<FlowCache>, links: Worker<Links>, runtime: &Runtime) -> Result<()> {
    let events = PathEvents::open()?;
    let (worker, pending) = runtime.worker("fast-path-routes");
    pending.start(Invalidator(cache.clone()))?;
    runtime
        .verdict_changes
        .subscribe(&runtime.scope, move |concerns| cache.end(concerns).unwrap_or_else(|error| warn!("{error}")));
    runtime.scope.thread("path-events", move || {
        let error = events.run(|change| {
            worker.tell(|_| Due::NOW);
            match change {
                PathChange::Routing => {}
                PathChange::NewQdisc { link } => links.tell(move |links| links.note_new_qdisc(link)),
                PathChange::QdiscOrFilterDeleted { link } => {
                    links.tell(move |links| links.recheck_attachments(Some(link)))
                }
                PathChange::Unknown => links.tell(|links| links.recheck_attachments(None)),
            }
        });
        warn!("{error}; the fast path now follows a changed route within a second");
    })
}

impl Reconciler for Invalidator {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        self.0.invalidate()?;
        Ok(Progress::DONE)
    }

    fn pace(&self) -> Pace {
        Pace::RestUntil(Instant::now() + REST)
    }
}
