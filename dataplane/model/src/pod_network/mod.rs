//! The network between nodes. The agent observes the node, [`plan`] says what it should have, and [`diff`] gives the
//! steps from one to the other. A [`Basis`] gives those for one Node that changes, without a look at the others.

mod basis;
mod cluster_range;
mod counts;
mod encryption;
mod inputs;
mod network;
mod node_routes;
mod on_link;
mod overlaps;
mod part;
mod peers;
mod planner;
mod prefixes;
pub mod reachability;
mod settings;
mod share;
mod table;
pub mod tunnel;
mod uplinks;
pub mod wireguard;
mod wireguard_plan;

pub use basis::{Basis, NodeUpdate};
pub use cluster_range::{ClusterRange, cluster_range};
pub use encryption::{Pair, PeeringProblem};
pub use inputs::{MasqueradePorts, NetworkSettings, NodeState};
pub use network::{Hop, Network, RouteTable, Step, Tunnel, diff};
pub use peers::{Encryption, EncryptionState, Peer, Underlay};
pub use planner::{Plan, Problem, plan};
pub use settings::SharedSettings;
pub use share::{Occupancy, Role};
pub use table::{EncryptionInputs, MultipathSource, TableChange, TableInputs};
pub use uplinks::{NodeRoute, NodeRoutes, Uplinks};
pub use wireguard_plan::EncryptedDestinations;
