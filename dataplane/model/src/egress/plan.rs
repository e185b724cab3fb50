//! All that the kernel must know, and which of its connections no longer fit that.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::selection::{Fate, Profile};
use crate::floating::LinkRoute;
use crate::{Family, IPV6_LINK_LOCAL};

/// The packet mark has room for this many addresses of each family on one node.
pub const MOST_LANES: u8 = 250;

/// The destinations that no EgressAddress affects, beside the node's own addresses.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Inside {
    ranges: Vec<IpNet>,
    pub nodes: BTreeSet<IpAddr>,
    /// The ClusterIPs of the API server, whose endpoints need not be Nodes.
    pub api_server: Vec<IpAddr>,
}

impl Inside {
    pub fn new(pod_ranges: impl IntoIterator<Item = IpNet>, nodes: BTreeSet<IpAddr>, api_server: Vec<IpAddr>) -> Self {
        let of_link = ["169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32", "ff00::/8"];
        let of_link = of_link.into_iter().flat_map(str::parse).chain([IPV6_LINK_LOCAL]);
        Self { ranges: IpNet::aggregate(&pod_ranges.into_iter().chain(of_link).collect()), nodes, api_server }
    }

    pub fn ranges(&self, family: Family) -> Vec<IpNet> {
        family.ranges(&self.ranges)
    }

    pub fn has(&self, addressed_to: IpAddr, server: IpAddr) -> bool {
        self.api_server.contains(&addressed_to)
            || self.nodes.contains(&server)
            || self.ranges.iter().any(|range| range.contains(&server))
    }
}

/// An address's way out of this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    /// Picks the mark and the routing table.
    pub number: u8,
    pub way: Way,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
    Nowhere,
    /// Through the tunnel, to the gateway with this end.
    Tunnel(IpAddr),
    Here(Exit),
}

/// How packets leave their gateway.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exit {
    /// The address is on one of the node's links, where masquerading could pick it.
    pub is_own: bool,
    /// Those of the address's link, if the node's default route takes another.
    pub routes: Vec<LinkRoute>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// This node's end of the tunnel.
    pub end: IpAddr,
    pub port: u16,
    pub mtu: u32,
    pub own_ranges: Vec<IpNet>,
    pub inside: Arc<Inside>,
    /// The ends of all other Nodes.
    pub peers: Arc<BTreeSet<IpAddr>>,
    /// By the addresses of the selected pods.
    pub pods: Arc<BTreeMap<IpAddr, Profile>>,
    /// By the egress address.
    pub lanes: BTreeMap<IpAddr, Lane>,
    /// The pod ranges of the nodes that use this one as a gateway, by their ends.
    pub clients: Arc<BTreeMap<IpAddr, Vec<IpNet>>>,
}

/// A connection that a pod of this node has opened.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub client: IpAddr,
    pub addressed_to: IpAddr,
    pub server: IpAddr,
    /// The client's address as its packets leave the node.
    pub source: IpAddr,
    /// The number of the lane that its first packet took.
    pub lane: Option<u8>,
}

impl Plan {
    /// `None` if the packet goes its usual way.
    pub fn fate(&self, client: IpAddr, addressed_to: IpAddr, server: IpAddr) -> Option<Fate> {
        self.pods.get(&client)?.fate(server).filter(|_| !self.inside.has(addressed_to, server))
    }

    pub fn held(&self) -> impl Iterator<Item = (IpAddr, u8, &Exit)> {
        self.lanes.iter().filter_map(|(&address, lane)| match &lane.way {
            Way::Here(exit) => Some((address, lane.number, exit)),
            Way::Nowhere | Way::Tunnel(_) => None,
        })
    }

    /// `None` if the connection can go on as it has begun. `moved` are the addresses that have a new gateway.
    pub fn misfit(&self, connection: Connection, moved: &BTreeSet<IpAddr>) -> Option<Misfit> {
        let Connection { client, addressed_to, server, source, lane } = connection;
        let (address, wanted) = match self.fate(client, addressed_to, server) {
            None => return lane.map(|_| Misfit::Refused),
            Some(_) if lane.is_none() && source == client => return Some(Misfit::Exposed),
            Some(Fate::NoAddress | Fate::Unplaced) => return Some(Misfit::Moved),
            Some(Fate::LeavesAs(address)) => (address, self.lanes.get(&address)),
        };
        let Some(wanted) = wanted.filter(|wanted| lane == Some(wanted.number)) else { return Some(Misfit::Refused) };
        let has_source = match wanted.way {
            Way::Nowhere => false,
            Way::Tunnel(_) => source == client,
            Way::Here(_) => source == address,
        };
        (!has_source || moved.contains(&address)).then_some(Misfit::Moved)
    }
}

/// How an outdated connection must be ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misfit {
    /// The table resets it while it has its conntrack entry.
    Refused,
    /// The table resets it once that is gone.
    Moved,
    /// As `Refused`, and the entry must stay. The server knows the pod's own address, and its next packet would make
    /// the pod's pass for answers.
    Exposed,
}

/// The lanes' numbers. An address keeps its own, since open connections have it in their marks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Numbers(pub BTreeMap<IpAddr, u8>);

impl Numbers {
    /// Those that find no room get no number.
    pub fn assign(&mut self, addresses: &BTreeSet<IpAddr>) {
        self.0.retain(|address, _| addresses.contains(address));
        for family in Family::ALL {
            let taken = BTreeSet::from_iter(self.0.iter().filter(|it| family.has(*it.0)).map(|it| *it.1));
            let free = (1..=MOST_LANES).filter(|number| !taken.contains(number));
            let new = Vec::from_iter(addresses.iter().filter(|it| family.has(**it) && !self.0.contains_key(it)));
            self.0.extend(new.into_iter().copied().zip(free));
        }
    }
}
