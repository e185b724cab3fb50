//! nftables in general: rules, sets and transactions that know nothing of Kubernetes.

mod backstop;
mod batch;
mod encode;
mod handle;
mod load;
mod monitor;
mod read;
mod rule;
mod scratch;
mod set;
mod shape;
mod socket;
mod value;

pub use batch::{Batch, Chain, Hook, TableId};
pub use handle::Nftables;
pub(crate) use handle::TRIAL;
pub use monitor::Monitor;
pub use read::all_expressions;
pub use rule::{Rule, Verdict};
pub use set::{Data, Element, Field, Holds, Set};
pub use value::{Value, address, endpoint, frontend};

const fn kind(command: i32) -> u16 {
    crate::netfilter::kind(libc::NFNL_SUBSYS_NFTABLES, command)
}
