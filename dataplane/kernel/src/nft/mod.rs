//! nftables in general: rules, sets and transactions that know nothing of Kubernetes.

mod actions;
mod backstop;
mod batch;
mod chain;
mod encode;
mod foreign_tables;
mod handle;
mod load;
mod matches;
mod monitor;
mod ranges;
mod read;
mod rule;
mod scratch;
mod set;
mod shape;
mod socket;
mod subscription;
mod value;
mod verdict;

pub use batch::{Batch, TableId};
pub use chain::{Chain, Hook};
pub use foreign_tables::{ForeignTables, TableSurvey};
pub use handle::Nftables;
pub(crate) use handle::TRIAL;
pub use monitor::Monitor;
pub use ranges::Ranges;
pub use read::all_expressions;
pub use rule::Rule;
pub use set::{Data, Element, Field, Holds, Set};
pub use value::{Value, address, endpoint, frontend};
pub use verdict::Verdict;

const fn kind(command: i32) -> u16 {
    crate::netfilter::kind(libc::NFNL_SUBSYS_NFTABLES, command)
}
