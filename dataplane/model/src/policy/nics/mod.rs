//! MultiNetworkPolicy. Each DeviceClass is a network of its own, with a [`Planner`](super::Planner) that sees pods by
//! their addresses on that class.

mod input;
mod network;
mod planner;
#[cfg(test)]
mod tests;

pub use input::{ClassName, LocalNic, NicId, NicPolicy, PeerNic};
pub use network::NicSubject;
pub use planner::NicPlanner;
