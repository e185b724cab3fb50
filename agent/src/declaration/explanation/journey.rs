//! A packet on its way through the steps, with the reasons that they have given so far.

use std::collections::BTreeMap;
use std::net::IpAddr;

use nodeweir_model::services::Name;

use super::location::AddressLocation;
use super::question::Question;
use super::report::FrontendReport;

pub struct Journey {
    pub question: Question,
    /// One for each address, port and protocol that the question covers.
    pub frontends: Vec<FrontendReport>,
    /// False while the target is a name that no step has turned into frontends.
    pub is_target_known: bool,
    /// Empty before [`Stage::Routed`](super::Stage::Routed), and if the question names no client.
    pub ends: Ends,
}

impl Journey {
    /// For a step that knows what the target's name stands for.
    pub fn resolve_target(&mut self, frontends: Vec<FrontendReport>) {
        self.frontends = frontends;
        self.is_target_known = true;
    }
}

/// What is known of the client's addresses, and of those of the chosen endpoints.
#[derive(Default)]
pub struct Ends {
    pub locations: BTreeMap<IpAddr, AddressLocation>,
    pub pods: BTreeMap<IpAddr, Name>,
    /// The Node that has the address, as its own or in its pod ranges.
    pub nodes: BTreeMap<IpAddr, String>,
}

impl Ends {
    pub fn location(&self, ip: IpAddr) -> Option<AddressLocation> {
        self.locations.get(&ip).copied()
    }

    /// Whether the address is this node's, or one of its pods'.
    pub fn is_here(&self, ip: IpAddr) -> bool {
        self.location(ip).is_some_and(AddressLocation::is_here)
    }
}
