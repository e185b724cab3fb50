//! The network between nodes. The agent observes the node, [`plan`] says what it should have, and [`diff`] gives the
//! steps from one to the other.

mod cluster_range;
mod encryption;
mod inputs;
mod network;
mod peers;
mod planner;
pub mod reachability;
mod settings;
mod share;
mod table;
pub mod tunnel;
mod uplinks;
pub mod wireguard;
mod wireguard_plan;

pub use cluster_range::{ClusterRange, cluster_range};
pub use encryption::{Pair, PeeringProblem};
pub use inputs::{MasqueradePorts, NetworkSettings, NodeState};
pub use network::{Hop, Network, RouteTable, Step, Tunnel, diff};
pub use peers::{Encryption, EncryptionState, Peer, Underlay};
pub use planner::{Plan, Problem, plan};
pub use settings::SharedSettings;
pub use share::{Occupancy, Role};
pub use table::{EncryptionInputs, TableInputs};
pub use uplinks::Uplinks;
pub use wireguard_plan::EncryptedDestinations;
