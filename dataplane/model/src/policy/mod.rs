//! NetworkPolicy and ClusterNetworkPolicy. API facts go into the [`Planner`], which compiles a [`PolicyChain`] for each
//! [`Gate`] at which a pod of this node is judged. A [`Layout`] turns those into the few sets, chains and elements that
//! must change.

mod aliases;
mod backlog;
mod chain;
mod changes;
mod cluster;
mod cluster_dns;
mod compile;
mod decision;
mod domain;
mod gate;
mod input;
mod label_index;
mod layout;
mod learnt;
mod limits;
mod member_index;
mod membership;
mod name_sets;
mod nics;
mod node_ranges;
mod owners;
mod planner;
mod prospect;
mod set;
mod set_tracker;
mod shared_learnt;
mod tenant;

pub use aliases::NodeAliases;
pub use backlog::{AddressSource, Backlog};
pub use chain::{Clause, Memo, Peers, PolicyChain, PolicyVerdict, Ports, RuleRef, Tier};
pub use changes::PolicyChanges;
pub use cluster::{Action, ClusterPeer, ClusterPolicy, ClusterRule, Node};
pub use cluster_dns::ClusterDns;
pub use decision::{Connection, Decision, Reason};
pub use domain::{DomainName, DomainPattern, DomainPatterns};
pub use gate::{Direction, Gate, Mode, Path};
pub use input::{NetworkPolicyRule, Peer, PodPeer, Policy, Port};
pub use layout::{Check, Diff, Element, Layout, UpdateScope};
pub use learnt::{Learnt, RECORD_LIMIT, Record, Resolution};
pub use limits::{Cost, POLICY_LIMIT};
pub use name_sets::{Expiries, Expiring, NameSets};
pub use nics::{ClassName, LocalNic, NicId, NicPlanner, NicPolicy, NicSubject, PeerNic};
pub use planner::{DnsClient, Planner, PolicySummary};
pub use prospect::Prospect;
pub use set::{Content, Member, Set};
pub use shared_learnt::SharedLearnt;
