//! What a change of one pod costs the agent.

use crate::report::Table;

pub fn run() -> Vec<Table> {
    Vec::new()
}
