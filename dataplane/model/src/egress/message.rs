//! What agents tell each other about an address. Later versions must read these, as JSON.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Message {
    Question(Question),
    Claim(Claim),
    /// The sender is not the gateway.
    Denial {
        address: IpAddr,
    },
    #[serde(other)]
    Unknown,
}

/// Is the receiver the gateway?
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Question {
    pub address: IpAddr,
    /// The sender has pods that use the address.
    pub is_client: bool,
    /// It could be elected, and is not about to leave.
    pub is_volunteer: bool,
    pub conflict: Option<Conflict>,
}

/// The sender is the gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub address: IpAddr,
    /// It rises with each election.
    pub term: u64,
    /// The sender has just become the gateway, and tells every node unasked.
    pub is_news: bool,
    pub standing: Standing,
    /// It has the routes by which answers get back to the receiver's pods.
    pub is_ready: bool,
    /// The receiver's place in the line of successors.
    pub deputy: Option<u32>,
    /// A third node, by whose answers the receiver can tell the sender's death from its own isolation.
    pub bystander: Option<IpAddr>,
}

/// From the weakest to the strongest. A gateway gives way to any candidate that stands higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Standing {
    Unfit,
    Leaving,
    Staying,
    /// No election among the agents has made it the gateway, so its term means nothing.
    Given,
}

/// A pod that the address's object selects, and whose traffic another object takes, in whole or in part.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Conflict {
    pub winner: String,
    pub pod: String,
}

impl Message {
    pub fn is_from_client(&self) -> bool {
        matches!(self, Self::Question(Question { is_client: true, .. }))
    }

    pub fn address(&self) -> Option<IpAddr> {
        match *self {
            Self::Question(Question { address, .. }) | Self::Claim(Claim { address, .. }) => Some(address),
            Self::Denial { address } => Some(address),
            Self::Unknown => None,
        }
    }
}
