//! What a node tells the others about an address, and which of two claims wins.

use std::net::IpAddr;

use crate::Mac;
use crate::mix::mix_address;

/// From the least to the most willing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Willingness {
    /// The node hands the address to any node that is not leaving, and answers only while there is none.
    Leaving,
    /// The node loses a bid to a preferred one, but keeps an address that it has.
    Fallback,
    Preferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The node no longer bids.
    Withdrawn,
    /// The node no longer answers.
    Released,
    Bidding,
    /// The node has won the bidding, and takes the address when this machine stops answering for it.
    Standby {
        answerer: Mac,
        is_node: bool,
    },
    Holding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub address: IpAddr,
    pub stage: Stage,
    pub willingness: Willingness,
    /// A holder's term rises with each takeover. It is zero while the holder may be cut off, and in other stages.
    pub term: u64,
}

/// Of two holders, or of two bidders, the greater wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Strength {
    is_staying_holder: bool,
    term: u64,
    is_standby: bool,
    willingness: Willingness,
    rank: u64,
    node: Mac,
}

impl Claim {
    pub(super) fn strength(&self, node: Mac) -> Strength {
        Strength {
            is_staying_holder: self.stage == Stage::Holding && self.willingness != Willingness::Leaving,
            term: self.term,
            is_standby: matches!(self.stage, Stage::Standby { .. }),
            willingness: self.willingness,
            rank: rank(node, self.address),
            node,
        }
    }
}

/// Spreads the addresses over the nodes.
fn rank(node: Mac, address: IpAddr) -> u64 {
    mix_address(node.0.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)), address)
}
