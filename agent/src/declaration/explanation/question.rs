//! The question of `explain`, as the agent has understood it.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use nodeweir_model::Family;
use nodeweir_model::policy::DomainName;
use nodeweir_model::services::Name;

use super::location::AddressLocation;
use crate::options::parse_name;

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

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = text.parse().map(Self::Address).ok().or_else(|| parse_name(text).map(Self::Service).ok());
        let found = found.or_else(|| domain_name(text));
        found.ok_or_else(|| format!("{text:?} is neither NAMESPACE/NAME nor ADDRESS:PORT nor DOMAIN[:PORT]"))
    }
}

fn domain_name(text: &str) -> Option<Target> {
    let (name, port) = text.split_once(':').unwrap_or((text, "443"));
    let is_address = name.chars().all(|it| it.is_ascii_digit() || it == '.');
    Some(Target::DomainName(name.parse().ok().filter(|_| !is_address)?, port.parse().ok()?))
}
