//! What the agent asks of the features that have started.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use async_trait::async_trait;
use nodeweir_cni::agent::Request;

use super::examination::Examination;
use super::explanation::Step;
use super::flow::{Flow, FlowsInPods};
use super::section::Section;

/// The agent asks all of them in turn, in the order of the list of features.
#[async_trait]
pub trait Running: Send + Sync {
    /// Handles a request of the CNI plugin, which waits for the result. The local pods have just been read again.
    async fn serve_plugin(&self, _: &Request) -> Result<()> {
        Ok(())
    }

    /// A section for each of the declaration's keys. This may block.
    fn status(&self) -> Result<Vec<Section>> {
        Ok(Vec::new())
    }

    /// Returns the flows with this feature's part added.
    async fn describe(&self, flows: Vec<Flow>) -> Vec<Flow> {
        flows
    }

    /// The flows since the last call that the node's own tables have not seen, whole. This may block.
    fn take_flows(&self) -> FlowsInPods {
        FlowsInPods::default()
    }

    /// Adds those of `doctor`'s checks that need the running feature. This may block.
    fn examine(&self, _: &mut Examination) {}

    /// What the feature does to a packet, for `explain`.
    fn steps(&self) -> Vec<Step> {
        Vec::new()
    }

    /// The agent is about to exit. The feature's workers still run.
    async fn stop(&self) {}
}

/// A slot for each feature in the list, which stays empty until that feature has started.
#[derive(Clone)]
pub struct RunningFeatures(Arc<[OnceLock<Box<dyn Running>>]>);

impl RunningFeatures {
    pub fn with_slots(count: usize) -> Self {
        Self((0..count).map(|_| OnceLock::new()).collect())
    }

    pub fn fill(&self, slot: usize, running: Box<dyn Running>) {
        self.0[slot].get_or_init(|| running);
    }

    pub fn get(&self, slot: usize) -> Option<&dyn Running> {
        self.0[slot].get().map(|running| &**running)
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Running> {
        (0..self.0.len()).filter_map(|slot| self.get(slot))
    }
}
