//! Whether the agent vouches for the cache's entries, as `status` and `doctor` show it.

use std::sync::{Arc, Mutex};

use nodeweir_kernel::bpf::Lifetimes;

pub type SharedAssurance = Arc<Mutex<Assurance>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Assurance {
    /// There has been no heartbeat yet.
    #[default]
    Pending,
    Given(Lifetimes),
    /// With the reason.
    Withheld(String),
}

impl Assurance {
    /// How long the entry of a TCP flow lasts.
    pub fn tcp_seconds(&self) -> u64 {
        match self {
            Self::Given(lifetimes) => lifetimes.tcp.as_secs().max(1),
            Self::Pending | Self::Withheld(_) => 1,
        }
    }
}
