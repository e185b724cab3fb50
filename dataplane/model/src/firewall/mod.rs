//! Other programs' firewalls: whether they pass a packet, and where our openings belong in them.

mod opening;
mod packet;
mod ruleset;

pub use opening::{Edit, JumpPosition, Opening, OpeningChain};
pub use packet::{Condition, Field, Hook, Interface, Packet};
pub use ruleset::{Action, Block, FirewallChain, FirewallRule, Ruleset};
