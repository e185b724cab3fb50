//! The pod network's routes and tunnels on one node, as they are or as they should be.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::wireguard::{self, Device};
use crate::links::{Neighbour, NextHops, Target, Vxlan};
use crate::{Family, Mac, PerFamily};

type Routes = BTreeMap<IpNet, Hop>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub routes: Routes,
    pub tunnels: PerFamily<Option<Tunnel>>,
    /// Routes to other Nodes' addresses, which only the packets from `node_route_sources` take that our table marks.
    pub node_routes: Routes,
    pub node_route_sources: BTreeSet<IpNet>,
    pub wireguard: Option<Device>,
    /// Unreachable routes behind those into WireGuard. When the link goes, they keep its packets off the default route.
    pub guards: Routes,
    /// The routes of the packets that our table has marked for WireGuard, in each of `marked_families`.
    pub marked_routes: Routes,
    pub marked_families: BTreeSet<Family>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteTable {
    Main,
    Nodes,
    Guards,
    Marked,
}

impl RouteTable {
    pub const ALL: [Self; 4] = [Self::Main, Self::Nodes, Self::Guards, Self::Marked];
}

impl Network {
    pub fn table(&self, table: RouteTable) -> &Routes {
        match table {
            RouteTable::Main => &self.routes,
            RouteTable::Nodes => &self.node_routes,
            RouteTable::Guards => &self.guards,
            RouteTable::Marked => &self.marked_routes,
        }
    }

    pub(super) fn has_multipath(&self) -> bool {
        self.routes.values().any(|hop| matches!(hop, Hop::Multipath(_)))
    }

    /// Raises each tunnel's MTU to `least`. Returns the lowest that it has raised.
    pub(super) fn widen_tunnels(&mut self, least: u32) -> Option<u32> {
        let mut narrowest = None;
        let mut widen = |mtu: &mut u32| {
            if *mtu < least {
                narrowest = Some(narrowest.unwrap_or(least).min(std::mem::replace(mtu, least)));
            }
        };
        for family in Family::ALL {
            self.tunnels[family].iter_mut().for_each(|tunnel| widen(&mut tunnel.mtu));
        }
        self.wireguard.iter_mut().for_each(|device| widen(&mut device.mtu));
        narrowest
    }

    pub fn table_mut(&mut self, table: RouteTable) -> &mut Routes {
        match table {
            RouteTable::Main => &mut self.routes,
            RouteTable::Nodes => &mut self.node_routes,
            RouteTable::Guards => &mut self.guards,
            RouteTable::Marked => &mut self.marked_routes,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hop {
    Plain(Target),
    /// Each has a gateway.
    Multipath(NextHops),
    /// The tunnel is given by its family, since it has no index until it is made.
    Tunnel {
        underlay: Family,
        gateway: IpAddr,
    },
    WireGuard,
}

impl Hop {
    /// Packets leave the node unencrypted.
    pub fn is_clear(&self) -> bool {
        !matches!(self, Self::WireGuard | Self::Plain(Target::Unreachable))
    }

    /// Packets leave the node in no tunnel.
    pub fn is_direct(&self) -> bool {
        matches!(self, Self::Plain(Target::Link(_) | Target::Gateway { .. }) | Self::Multipath(_))
    }

    pub fn uses_tunnel(&self, family: Family) -> bool {
        matches!(self, Self::Tunnel { underlay, .. } if *underlay == family)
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

#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// The rule by which marked packets take their routes.
    AddMarkRule(Family),
    DeleteMarkRule(Family),
    WireGuard(wireguard::Step),
    DeleteWireGuard,
}

/// The steps that turn `present` into `wanted`. A tunnel is complete before a route leads into it, and a route is
/// replaced before its old tunnel is deleted. A guard comes before its route, and goes after it.
pub fn diff(present: &Network, wanted: &Network) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut created = Vec::new();
    steps.extend(set_routes(RouteTable::Guards, &present.guards, &wanted.guards));
    // These go at once, since the link that should take their place may fail.
    let is_exposed = |range: &IpNet, hop: &Hop| hop.is_clear() && wanted.routes.get(range) == Some(&Hop::WireGuard);
    let exposed = present.routes.iter().filter(|(range, hop)| is_exposed(range, hop));
    steps.extend(exposed.map(|(&range, hop)| Step::DeleteRoute(RouteTable::Main, range, hop.clone())));
    if let Some(device) = &wanted.wireguard {
        steps.extend(wireguard::diff(present.wireguard.as_ref(), device).into_iter().map(Step::WireGuard));
    }
    for family in Family::ALL {
        let Some(new) = &wanted.tunnels[family] else { continue };
        match &present.tunnels[family] {
            Some(old) if (old.vxlan, old.mac) == (new.vxlan, new.mac) => diff_tunnel(family, old, new, &mut steps),
            old => {
                if old.is_some() {
                    steps.push(Step::DeleteTunnel(family));
                }
                steps.push(Step::CreateTunnel(family, new.vxlan, new.mac));
                diff_tunnel(family, &Tunnel::default(), new, &mut steps);
                created.push(family);
            }
        }
    }
    for table in [RouteTable::Main, RouteTable::Nodes, RouteTable::Marked] {
        let mut old = present.table(table).clone();
        let new = wanted.table(table);
        old.retain(|_, hop| !created.iter().any(|&family| hop.uses_tunnel(family)));
        steps.extend(set_routes(table, &old, new).chain(delete_routes(table, &old, new)));
    }
    steps.extend(delete_routes(RouteTable::Guards, &present.guards, &wanted.guards));
    let old = &present.marked_families;
    let new = &wanted.marked_families;
    steps.extend(new.difference(old).copied().map(Step::AddMarkRule));
    steps.extend(old.difference(new).copied().map(Step::DeleteMarkRule));
    let old = &present.node_route_sources;
    let new = &wanted.node_route_sources;
    steps.extend(new.difference(old).copied().map(Step::AddRule));
    steps.extend(old.difference(new).copied().map(Step::DeleteRule));
    let is_unused = |&family: &Family| present.tunnels[family].is_some() && wanted.tunnels[family].is_none();
    steps.extend(Family::ALL.into_iter().filter(is_unused).map(Step::DeleteTunnel));
    if present.wireguard.is_some() && wanted.wireguard.is_none() {
        steps.push(Step::DeleteWireGuard);
    }
    steps
}

fn set_routes(table: RouteTable, old: &Routes, new: &Routes) -> impl Iterator<Item = Step> {
    let changed = new.iter().filter(|(range, hop)| old.get(range) != Some(hop));
    changed.map(move |(&range, hop)| Step::SetRoute(table, range, hop.clone()))
}

fn delete_routes(table: RouteTable, old: &Routes, new: &Routes) -> impl Iterator<Item = Step> {
    let stale = old.iter().filter(|(range, _)| !new.contains_key(range));
    stale.map(move |(&range, hop)| Step::DeleteRoute(table, range, hop.clone()))
}

fn diff_tunnel(family: Family, old: &Tunnel, new: &Tunnel, steps: &mut Vec<Step>) {
    if old.mtu != new.mtu {
        steps.push(Step::SetMtu(family, new.mtu));
    }
    if !old.up {
        steps.push(Step::SetUp(family));
    }
    // New addresses first: a link that loses its last IPv4 address loses its routes too.
    steps.extend(new.addresses.difference(&old.addresses).map(|&ip| Step::AddAddress(family, ip)));
    steps.extend(old.addresses.difference(&new.addresses).map(|&ip| Step::DeleteAddress(family, ip)));
    // Old neighbours first: a new one may have the same address or MAC.
    steps.extend(old.neighbours.difference(&new.neighbours).map(|&it| Step::DeleteNeighbour(family, it)));
    steps.extend(new.neighbours.difference(&old.neighbours).map(|&it| Step::SetNeighbour(family, it)));
}
