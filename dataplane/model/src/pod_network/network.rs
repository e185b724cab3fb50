//! The pod network's routes and tunnels on one node, as they are or as they should be.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use crate::links::{Neighbour, Target, Vxlan};
use crate::{Family, Mac, PerFamily};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub routes: BTreeMap<IpNet, Hop>,
    pub tunnels: PerFamily<Option<Tunnel>>,
    /// Routes to other Nodes' addresses, which only packets from `node_route_sources` take.
    pub node_routes: BTreeMap<IpNet, Hop>,
    pub node_route_sources: BTreeSet<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteTable {
    Main,
    Nodes,
}

impl RouteTable {
    pub const ALL: [Self; 2] = [Self::Main, Self::Nodes];
}

impl Network {
    pub fn table(&self, table: RouteTable) -> &BTreeMap<IpNet, Hop> {
        if table == RouteTable::Main { &self.routes } else { &self.node_routes }
    }

    pub fn table_mut(&mut self, table: RouteTable) -> &mut BTreeMap<IpNet, Hop> {
        if table == RouteTable::Main { &mut self.routes } else { &mut self.node_routes }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    Plain(Target),
    /// The tunnel is given by its family, since it has no index until it is made.
    Tunnel {
        underlay: Family,
        gateway: IpAddr,
    },
}

impl Hop {
    pub fn uses_tunnel(self, family: Family) -> bool {
        matches!(self, Self::Tunnel { underlay, .. } if underlay == family)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tunnel {
    pub vxlan: Vxlan,
    pub mac: Mac,
    pub mtu: u32,
    pub up: bool,
    pub addresses: BTreeSet<IpAddr>,
    pub neighbours: BTreeSet<Neighbour>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The tunnel's addresses, neighbours and routes go with it.
    DeleteTunnel(Family),
    CreateTunnel(Family, Vxlan, Mac),
    SetMtu(Family, u32),
    SetUp(Family),
    AddAddress(Family, IpAddr),
    DeleteAddress(Family, IpAddr),
    DeleteNeighbour(Family, Neighbour),
    SetNeighbour(Family, Neighbour),
    SetRoute(RouteTable, IpNet, Hop),
    DeleteRoute(RouteTable, IpNet, Hop),
    /// The rule by which packets from this range take the node routes.
    AddRule(IpNet),
    DeleteRule(IpNet),
}

/// The steps that turn `present` into `wanted`. A tunnel is complete before a route leads into it, and a route is
/// replaced before its old tunnel is deleted.
pub fn diff(present: &Network, wanted: &Network) -> Vec<Step> {
    let (mut steps, mut created) = (Vec::new(), Vec::new());
    for family in Family::ALL {
        let Some(new) = &wanted.tunnels[family] else { continue };
        match &present.tunnels[family] {
            Some(old) if (old.vxlan, old.mac) == (new.vxlan, new.mac) => diff_tunnel(family, old, new, &mut steps),
            old => {
                steps.extend(old.is_some().then_some(Step::DeleteTunnel(family)));
                steps.push(Step::CreateTunnel(family, new.vxlan, new.mac));
                diff_tunnel(family, &Tunnel::default(), new, &mut steps);
                created.push(family);
            }
        }
    }
    for table in RouteTable::ALL {
        let (mut old, new) = (present.table(table).clone(), wanted.table(table));
        old.retain(|_, hop| !created.iter().any(|&family| hop.uses_tunnel(family)));
        let changed = new.iter().filter(|(range, hop)| old.get(range) != Some(hop));
        steps.extend(changed.map(|(&range, &hop)| Step::SetRoute(table, range, hop)));
        let stale = old.iter().filter(|(range, _)| !new.contains_key(range));
        steps.extend(stale.map(|(&range, &hop)| Step::DeleteRoute(table, range, hop)));
    }
    let (old, new) = (&present.node_route_sources, &wanted.node_route_sources);
    steps.extend(new.difference(old).copied().map(Step::AddRule));
    steps.extend(old.difference(new).copied().map(Step::DeleteRule));
    let is_unused = |&family: &Family| present.tunnels[family].is_some() && wanted.tunnels[family].is_none();
    steps.extend(Family::ALL.into_iter().filter(is_unused).map(Step::DeleteTunnel));
    steps
}

fn diff_tunnel(family: Family, old: &Tunnel, new: &Tunnel, steps: &mut Vec<Step>) {
    steps.extend((old.mtu != new.mtu).then_some(Step::SetMtu(family, new.mtu)));
    steps.extend((!old.up).then_some(Step::SetUp(family)));
    // New addresses first: a link that loses its last IPv4 address loses its routes too.
    steps.extend(new.addresses.difference(&old.addresses).map(|&ip| Step::AddAddress(family, ip)));
    steps.extend(old.addresses.difference(&new.addresses).map(|&ip| Step::DeleteAddress(family, ip)));
    // Old neighbours first: a new one may have the same address or MAC.
    steps.extend(old.neighbours.difference(&new.neighbours).map(|&it| Step::DeleteNeighbour(family, it)));
    steps.extend(new.neighbours.difference(&old.neighbours).map(|&it| Step::SetNeighbour(family, it)));
}
