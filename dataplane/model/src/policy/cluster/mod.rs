//! ClusterNetworkPolicy: which policies select each local pod, and the tiers that they make.

mod compile;
mod input;
mod planner;
mod tiers;

pub use input::{Action, ClusterPeer, ClusterPolicy, ClusterRule, Node};
pub(super) use planner::ClusterPlanner;
pub(super) use tiers::GateTiers;
