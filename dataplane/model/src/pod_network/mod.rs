//! The network between nodes. The agent observes the node, [`plan`] says what it should have, and [`diff`] gives the
//! steps from one to the other.

mod network;
mod peers;
mod planner;
pub mod reachability;
mod settings;
pub mod tunnel;
mod uplinks;

pub use network::{Hop, Network, RouteTable, Step, Tunnel, diff};
pub use peers::{Peer, PeerPath, Underlay, choose_paths};
pub use planner::{MasqueradePorts, NetworkSettings, Plan, Problem, TableInputs, plan};
pub use settings::SharedSettings;
pub use uplinks::Uplinks;
