//! One thing that a feature does to a packet, and where on the packet's way it does that.

use anyhow::Result;

use super::journey::Journey;
use crate::runtime::{Reconciler, Worker};

/// In the order of a packet's way. A number is the chain's priority in [`packet_path`](nodeweir_link::packet_path).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Before there is a packet: a target that is a name becomes frontends.
    Naming,
    Prerouting(i32),
    /// The destination is final. From here on, the journey has its [`Ends`](super::Ends).
    Routed,
    /// The input and forward hooks.
    Filter(i32),
    Postrouting(i32),
    /// After netfilter.
    Link,
    /// Inside a pod. The node's verdicts have been summed up, and a step here must keep them right.
    Pod,
}

pub struct Step {
    pub stage: Stage,
    /// It may block.
    pub take: Box<dyn FnOnce(Journey) -> Result<Journey> + Send>,
}

impl Step {
    pub fn new(stage: Stage, take: impl FnOnce(&mut Journey) -> Result<()> + Send + 'static) -> Self {
        Self { stage, take: Box::new(move |mut journey| take(&mut journey).map(|()| journey)) }
    }

    /// For a step that reads a worker's state, and so runs on that worker's thread.
    pub fn on_worker<R: Reconciler>(
        stage: Stage,
        worker: &Worker<R>,
        take: fn(&R, &mut Journey) -> Result<()>,
    ) -> Self {
        let worker = worker.clone();
        let ask = move |mut journey| worker.ask_blocking(move |state| take(state, &mut journey).map(|()| journey))?;
        Self { stage, take: Box::new(ask) }
    }
}
