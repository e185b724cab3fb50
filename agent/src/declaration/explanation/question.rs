//! The question of `explain`, as the agent has understood it.

use std::net::{IpAddr, SocketAddr};

use nodeweir_model::Family;
use nodeweir_model::policy::DomainName;
use nodeweir_model::services::Name;

use super::location::AddressLocation;

#[derive(Clone, Debug)]
pub struct Question {
    pub target: Target,
    /// The client's addresses. Empty asks about every kind of client.
    pub from: Vec<IpAddr>,
    pub from_port: Option<u16>,
    pub client_location: Option<AddressLocation>,
    /// The target is one of the node's own addresses.
    pub is_to_node: bool,
}

impl Question {
    pub fn client(&self, family: Family) -> Option<IpAddr> {
        self.from.iter().copied().find(|&ip| family.has(ip))
    }

    /// For a path that all clients of the family take.
    pub fn clients(&self, family: Family) -> Vec<String> {
        self.client(family).iter().map(IpAddr::to_string).collect()
    }
}

#[derive(Clone, Debug)]
pub enum Target {
    Service(Name),
    Address(SocketAddr),
    DomainName(DomainName, u16),
}

/// The error of a step that finds no Service for the target, which may then be a pod. It has the message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownService(pub String);
