//! Admits the TCP connections that the programs propose.

use std::sync::Arc;

use anyhow::Result;
use nodeweir_kernel::bpf::{Candidates, FlowCache};
use nodeweir_kernel::conntrack::Conntrack;
use tracing::{debug, warn};

use crate::runtime::Runtime;

pub fn start(cache: Arc<FlowCache>, mut candidates: Candidates, runtime: &Runtime) -> Result<()> {
    let mut conntrack = Conntrack::open()?;
    runtime.scope.thread("fast-path-admit", move || {
        loop {
            match candidates.wait_for_next() {
                // The connection goes on through the stack, and is proposed again in a second.
                Ok(candidate) => cache.admit(&candidate, &mut conntrack).unwrap_or_else(|error| debug!("{error}")),
                Err(error) => return warn!("{error}; new TCP connections now take the ordinary path"),
            }
        }
    })
}
