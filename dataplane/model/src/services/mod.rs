//! Services: API facts go into the [`Planner`], which decides a [`ServiceRoute`] for each frontend;
//! a [`Layout`] turns routes into the few elements and chains that must change.

mod claims;
mod diff;
mod explain;
mod hashing;
mod input;
mod interner;
mod kept;
mod layout;
mod limits;
mod numbers;
mod planner;
mod pool;
mod queue;
mod reserved;
mod route;
mod scheduler;
mod selection;
mod size;
mod source_ranges;
mod step;

pub use claims::Conflict;
pub use diff::{Class, Diff, Element, PortNumber, Tag};
pub use explain::{Client, Disposition, EndpointChoice};
pub use hashing::{HashInput, SEED, Table as HashTable};
pub use input::{
    DEFAULT_AFFINITY, Endpoint, LocalNode, Locality, Name, Policy, Service, ServicePort, Slice, SlicePort,
};
pub use interner::Interner;
pub use layout::{Idle, Layout};
pub use planner::{NoLocalEndpoints, Planner, ServiceChanges};
pub use route::{FrontendKind, HealthCheck, PortPlan, ServiceRoute};
pub use scheduler::{AskedScheduler, Scheduler};
pub(crate) use selection::candidates;
pub use selection::{Basis, Choice, Selection};
pub use size::Size;
pub use source_ranges::SourceRanges;
pub use step::{Draw, EndpointMap, List, Lookup, Masquerade, Scope, SharedList, Step};
