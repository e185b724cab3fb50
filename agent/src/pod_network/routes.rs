//! Routes to the pods of other nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_cni::Pool;
use nodeweir_link::{Error, LOOPBACK, Netlink, Route, Target};
use nodeweir_model::peers::{self, Path, Peer, Underlay, Unreachable};
use nodeweir_model::{Family, PerFamily};

use super::tunnel::{self, Tunnel};
use crate::options::PodNetworkFlags;

/// Marks our routes, so that stale ones can be told from other programs'.
pub const PROTOCOL: u8 = 119;

pub struct Outcome {
    pub pod_mtu: u32,
    /// Each is about one Node, and has not stopped the others.
    pub problems: BTreeSet<String>,
}

/// The path to each pod range, and what it was chosen from.
pub struct Paths {
    plan: peers::Plan,
    /// The node's route to each Node's address.
    underlay: BTreeMap<IpAddr, Route>,
}

impl Paths {
    pub fn choose(
        netlink: &mut Netlink,
        flags: &PodNetworkFlags,
        own_name: &str,
        nodes: &BTreeMap<String, Peer>,
    ) -> Result<Self, Error> {
        let mut underlay = BTreeMap::new();
        for &address in nodes.values().flat_map(|peer| &peer.addresses) {
            underlay.extend(netlink.route_to(address, None)?.map(|route| (address, route)));
        }
        let on_link = |address| {
            underlay
                .get(&address)
                .is_some_and(|route| matches!(route.target, Target::Link(_)) && route.destination.prefix_len() > 0)
        };
        Ok(Self { plan: peers::plan(own_name, nodes, flags.underlay, on_link), underlay })
    }

    pub fn tunnelled(&self) -> Vec<IpNet> {
        let tunnelled = self.plan.paths.iter().filter(|(_, path)| matches!(path, Path::Tunnel { .. }));
        tunnelled.map(|(&range, _)| range).filter(|&range| nodes_within(&self.underlay, range).is_none()).collect()
    }
}

pub fn reconcile(
    netlink: &mut Netlink,
    flags: &PodNetworkFlags,
    own: &Peer,
    Paths { plan, underlay }: Paths,
) -> Result<Outcome, Error> {
    let mut problems: BTreeSet<_> = plan.unreachable.iter().map(explain).collect();

    let present = netlink.routes()?;
    let uplink_mtu = uplink_mtu(netlink, own)?;
    let gateways: Vec<_> =
        own.pod_ranges.iter().filter_map(|&range| Pool::try_from(range).ok()).map(Pool::gateway).collect();
    let mut tunnels = PerFamily::<Option<Tunnel>>::default();
    let mut pod_mtu = uplink_mtu;
    for family in Family::ALL {
        let used = plan.paths.values().any(|path| matches!(path, Path::Tunnel { node } if family.has(*node)));
        // Forced tunnels count before the first peer joins, so that early pods get the right MTU.
        let forced = flags.underlay == Underlay::Vxlan && (family == Family::V4 || own.address(Family::V4).is_none());
        if let Some(local) = own.address(family).filter(|_| used || forced) {
            pod_mtu = uplink_mtu.saturating_sub(tunnel::overhead(family));
            let tunnel = Tunnel::ensure(netlink, local, flags.vxlan_port, uplink_mtu, &gateways);
            tunnels[family] = tunnel.map_err(|error| problems.insert(error.to_string())).ok();
        } else if netlink.link(&tunnel::name(family))?.is_some() {
            netlink.delete_link(&tunnel::name(family))?;
        }
    }

    // Without the first, packets for a pod that is gone would leave by the default route.
    let mut wanted: BTreeMap<_, _> = own.pod_ranges.iter().map(|&range| (range, Target::Unreachable)).collect();
    for (&range, &path) in &plan.paths {
        let (Path::Direct { node } | Path::Tunnel { node }) = path;
        // Such a route would cut the node off from the cluster.
        if let Some(swallowed) = nodes_within(&underlay, range) {
            problems.insert(format!("not routing pod range {range}: it holds node address {swallowed}"));
            continue;
        }
        let target = match (path, underlay.get(&node).map(|route| route.target)) {
            (Path::Tunnel { .. }, _) => tunnels[Family::of(node)].as_mut().map(|tunnel| tunnel.towards(range, node)),
            (Path::Direct { .. }, Some(Target::Link(link))) => Some(Target::Gateway { address: node, link }),
            // Direct routes were forced, so the routers in between are trusted to know the range.
            (Path::Direct { .. }, target) => target.filter(|target| matches!(target, Target::Gateway { .. })),
        };
        match target {
            Some(target) => drop(wanted.insert(range, target)),
            None => {
                _ = problems.insert(format!("cannot route pod range {range}: there is no way to its node at {node}"))
            }
        }
    }
    for family in Family::ALL {
        problems.extend(
            tunnels[family].take().and_then(|tunnel| tunnel.commit(netlink).err()).map(|error| error.to_string()),
        );
    }

    let ours: BTreeSet<_> = present.into_iter().filter(|route| route.protocol == PROTOCOL).collect();
    for (&destination, &target) in &wanted {
        let route = Route { destination, target, protocol: PROTOCOL };
        if !ours.contains(&route) {
            problems.extend(netlink.replace_route(route).err().map(|error| error.to_string()));
        }
    }
    ours.iter()
        .filter(|route| !wanted.contains_key(&route.destination))
        .try_for_each(|&route| netlink.delete_route(route))?;
    Ok(Outcome { pod_mtu: flags.pod_mtu.unwrap_or(pod_mtu), problems })
}

fn nodes_within(underlay: &BTreeMap<IpAddr, Route>, range: IpNet) -> Option<IpAddr> {
    underlay.range(range.network()..=range.broadcast()).next().map(|(&address, _)| address)
}

fn explain((node, range, reason): &(String, IpNet, Unreachable)) -> String {
    match reason {
        Unreachable::NoAddress => {
            format!("cannot route pod range {range} of Node {node}: we share no address family that could carry it")
        }
        Unreachable::Taken { by } => format!("not routing pod range {range} to Node {node}: it belongs to Node {by}"),
    }
}

/// The smallest MTU of the links that hold the node's addresses, or else of those with a default route.
fn uplink_mtu(netlink: &mut Netlink, own: &Peer) -> Result<u32, Error> {
    let holding = netlink.addresses()?.into_iter().filter(|address| own.addresses.contains(&address.net.addr()));
    let mut uplinks: Vec<_> = holding.map(|address| address.link).filter(|&link| link != LOOPBACK).collect();
    if uplinks.is_empty() {
        uplinks = netlink.default_links()?;
    }
    let links = uplinks.into_iter().map(|index| netlink.link_at(index)).collect::<Result<Vec<_>, _>>()?;
    Ok(links.iter().flatten().map(|link| link.mtu.min(65535)).min().unwrap_or(1500))
}
