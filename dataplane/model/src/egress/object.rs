//! An EgressAddress, and the order among all of them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::status::Status;
use crate::directory::Selector;
use crate::pod_network::Peer;
use crate::{Family, PerFamily};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EgressAddress {
    pub name: String,
    /// Its resource version.
    pub version: u64,
    pub generation: i64,
    /// Seconds since the epoch.
    pub created: i64,
    pub addresses: PerFamily<Option<IpAddr>>,
    pub namespaces: Selector,
    pub pods: Selector,
    pub destinations: Vec<IpNet>,
    pub nodes: Selector,
    pub floats: bool,
    pub uses_bgp: bool,
    /// Why its addresses cannot be used. It still selects its pods, so that they do not leave with another.
    pub flaw: Option<String>,
    pub status: Status,
}

impl EgressAddress {
    /// None if it has a flaw.
    pub fn usable_address(&self, family: Family) -> Option<IpAddr> {
        self.addresses[family].filter(|_| self.flaw.is_none())
    }

    pub fn usable_addresses(&self) -> impl Iterator<Item = IpAddr> {
        Family::ALL.into_iter().filter_map(|family| self.usable_address(family))
    }
}

/// The objects from the oldest to the newest, and then by name, each with what is wrong with it among the others.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Ranking(Vec<EgressAddress>);

impl Ranking {
    pub fn new<'a>(
        objects: impl IntoIterator<Item = EgressAddress>,
        nodes: impl IntoIterator<Item = (&'a str, &'a Peer)>,
    ) -> Self {
        let mut objects = Vec::from_iter(objects);
        objects.sort_by(|one, other| (one.created, &one.name).cmp(&(other.created, &other.name)));
        let mut owners = BTreeMap::new();
        for (place, object) in objects.iter().enumerate() {
            for &address in object.addresses.iter().flatten() {
                owners.entry(address).or_insert(place);
            }
        }
        let mut flaws = BTreeMap::new();
        for (name, node) in nodes {
            for address in node.addresses.iter().filter(|address| owners.contains_key(address)) {
                flaws.insert(*address, format!("{address} is the main address of Node {name}, which all its pods use"));
            }
            for (address, _) in node.pod_ranges.iter().flat_map(|it| owners.range(it.network()..=it.broadcast())) {
                flaws.insert(*address, format!("{address} is in the pod range of Node {name}"));
            }
        }
        for place in 0..objects.len() {
            let flaw_of = |address: &IpAddr| match owners[address] {
                owner if owner == place => flaws.get(address).cloned(),
                owner => Some(format!("the older EgressAddress {} has {address}", objects[owner].name)),
            };
            let flaw = objects[place].addresses.iter().flatten().find_map(flaw_of);
            objects[place].flaw = objects[place].flaw.take().or(flaw);
        }
        Self(objects)
    }

    pub fn objects(&self) -> &[EgressAddress] {
        &self.0
    }
}
