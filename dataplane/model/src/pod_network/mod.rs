//! The network between nodes. The agent observes the node, [`plan`] says what it should have, and [`diff`] gives the
//! steps from one to the other.

mod cluster_range;
mod encryption;
mod inputs;
mod network;
mod peers;
mod planner;
pub mod reachability;
mod sealing;
mod settings;
mod share;
mod table;
pub mod tunnel;
mod uplinks;
pub mod wireguard;

pub use cluster_range::{ClusterRange, cluster_range};
pub use encryption::{Obstacle, Pair};
pub use inputs::{MasqueradePorts, NetworkSettings, NodeState};
pub use network::{Hop, Network, RouteTable, Step, Tunnel, diff};
pub use peers::{Encryption, Peer, Stance, Underlay};
pub use planner::{Plan, Problem, plan};
pub use sealing::Sealed;
pub use settings::SharedSettings;
pub use share::{Occupancy, Role};
pub use table::{SealedInputs, TableInputs};
pub use uplinks::Uplinks;
