//! Addresses that one node of a link answers for, and that move when it fails. docs/architecture.md has the protocol.

mod bulletin;
mod candidacy;
mod claim;
mod contact;
mod election;
mod hold;
mod links;
mod message;
mod peers;
mod standby;
pub mod timing;
mod turn;

pub use candidacy::Answerer;
pub use claim::{Claim, Stage, Willingness};
pub use election::{Election, Wishes};
pub use links::{FloatingLink, LinkRoute, MOST_STEERED_LINKS, Steering, Topology, stand_in_router};
pub use message::{Action, Heard};
