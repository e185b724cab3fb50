//! NetworkPolicy. API facts go into the [`Planner`], which compiles a [`Chain`] for each isolated pod of this
//! node. A [`Layout`] turns those into the few sets, chains and elements that must change.

mod aliases;
mod chain;
mod cluster_dns;
mod compile;
mod decision;
mod directory;
mod input;
mod layout;
mod limits;
mod member_index;
mod planner;
mod set;
mod set_tracker;
mod tenant;

pub use aliases::NodeAliases;
pub use chain::{Chain, Clause, Peers, Ports, RuleRef, Verdict};
pub use cluster_dns::ClusterDns;
pub use decision::{Connection, Decision, Reason};
pub use input::{
    Direction, Labels, LeaseHolder, Namespace, Peer, Pod, PodPeer, Policy, Port, Requirement, Rule, Selector,
};
pub use layout::{Check, Diff, Element, Layout, UpdateScope};
pub use limits::{Cost, POLICY_LIMIT};
pub use planner::Planner;
pub use set::{Content, Member, Set};
pub use set_tracker::PolicyChanges;
