//! The network between nodes. The agent observes the node, [`plan`] says what it should have, and [`diff`] gives the
//! steps from one to the other.

mod network;
mod peers;
mod planner;
pub mod tunnel;

pub use network::{Hop, Network, Step, Tunnel, diff};
pub use peers::{Peer, PeerPath, Underlay, choose_paths};
pub use planner::{NetworkSettings, Plan, Problem, TableInputs, Uplinks, plan};
