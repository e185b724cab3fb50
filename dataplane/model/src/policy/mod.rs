//! NetworkPolicy: API facts go into the [`Planner`], which gives each isolated pod of this node a
//! [`Ruling`], and keeps the [`Group`]s of peers that rulings name.

mod cluster_dns;
mod directory;
mod input;
mod planner;
mod ruling;

pub use cluster_dns::ClusterDns;
pub use input::{Direction, Labels, Lease, Namespace, Peer, Pod, Policy, Port, Requirement, Rule, Selector};
pub use planner::{Changes, Planner};
pub use ruling::{Action, Clause, Connection, Group, Member, Reason, Ruling};
