//! What goes into an election, and what comes out.

use std::net::IpAddr;
use std::sync::Arc;

use super::claim::Claim;
use crate::Mac;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Heard {
    /// From another agent of this cluster. A heartbeat has no claims.
    Advertisement { from: Mac, node: Arc<str>, claims: Vec<Claim> },
    /// An ARP packet or a neighbour advertisement, by which a machine says that it has this address.
    Answer { from: Mac, address: IpAddr },
    /// Another node has told our kernel to stop answering.
    Eviction(IpAddr),
    /// Any other neighbour discovery. It shows that the link works.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Make the kernel answer for the address, even if it has been evicted.
    StartAnswering(IpAddr),
    StopAnswering(IpAddr),
    /// Ask the link who has the address.
    Probe(IpAddr),
    /// Ask one machine whether it still has the address.
    ProbeMachine {
        address: IpAddr,
        machine: Mac,
    },
    /// Tell the link's machines that the address is here.
    Announce(IpAddr),
    /// Tell the kernel of a node without an agent to stop answering. Any other machine ignores it.
    Evict {
        address: IpAddr,
        node: Mac,
    },
    Advertise(Vec<Claim>),
}
