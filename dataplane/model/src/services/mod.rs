//! Services: API facts go into the [`Planner`], which decides a [`ServiceRoute`] for each frontend;
//! a [`Layout`] turns routes into the few elements and chains that must change.

mod claims;
mod explain;
mod input;
mod layout;
mod limits;
mod planner;
mod queue;
mod route;
mod selection;
mod step;

pub use claims::Conflict;
pub use explain::{Client, Disposition, EndpointChoice};
pub use input::{Endpoint, LocalNode, Name, Place, Policy, Service, ServicePort, Slice, SlicePort};
pub use layout::{Diff, Element, Idle, Layout};
pub use planner::{NoLocalEndpoints, Planner, ServiceChanges};
pub use route::{HealthCheck, Kind, PortPlan, ServiceRoute};
pub(crate) use selection::candidates;
pub use selection::{Basis, Choice, Selection};
pub use step::{AffinityId, EndpointMap, List, Masquerade, Scope, SharedList, Step};
