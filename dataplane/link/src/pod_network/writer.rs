//! Reads the pod network's routes and tunnels from the kernel, and carries out the planner's steps.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_model::pod_network::wireguard::{self, Device, PrivateKey, PublicKey};
use nodeweir_model::pod_network::{Hop, Network, RouteTable, Step, Tunnel, diff, tunnel};
use nodeweir_model::{Family, PerFamily};

use crate::route::{GUARD_PROTOCOL, MAIN_TABLE, ROUTE_PROTOCOL, WholeRoute};
use crate::rule::{MARKED_TABLE, NODES_TABLE, RoutingRule};
use crate::wireguard::WireGuard;
use crate::{Address, Error, Link, Netlink, Route, Target, sysctl};

/// Behind any other route to the same range.
const GUARD_METRIC: u32 = 0x6e77;

/// The table's number, and the protocol and metric of our routes in it.
fn place(table: RouteTable) -> (u32, u8, Option<u32>) {
    match table {
        RouteTable::Main => (MAIN_TABLE, ROUTE_PROTOCOL, None),
        RouteTable::Nodes => (NODES_TABLE, ROUTE_PROTOCOL, None),
        RouteTable::Guards => (MAIN_TABLE, GUARD_PROTOCOL, Some(GUARD_METRIC)),
        RouteTable::Marked => (MARKED_TABLE, ROUTE_PROTOCOL, None),
    }
}

pub struct Writer<'a> {
    pub present: Network,
    netlink: &'a mut Netlink,
    /// Without one, the WireGuard link keeps the key that it has.
    private_key: Option<&'a PrivateKey>,
    /// The index of each tunnel that exists.
    tunnels: PerFamily<Option<u32>>,
    wireguard: Option<(u32, WireGuard)>,
    public_key: Option<PublicKey>,
}

pub struct Written {
    pub errors: Vec<Error>,
    /// `None` unless the WireGuard link is ready.
    pub public_key: Option<PublicKey>,
}

impl<'a> Writer<'a> {
    fn new(netlink: &'a mut Netlink, private_key: Option<&'a PrivateKey>) -> Self {
        Self {
            present: Network::default(),
            netlink,
            private_key,
            tunnels: PerFamily::default(),
            wireguard: None,
            public_key: None,
        }
    }

    /// Takes steps that make no link and set no key, and reads nothing but the links' indexes. It stops at the first
    /// that fails. Returns each route that it has set or deleted, as the kernel's event will show it.
    pub fn take_steps(netlink: &'a mut Netlink, steps: &[Step]) -> Result<Vec<Route>, Error> {
        let mut this = Self::new(netlink, None);
        for family in Family::ALL {
            this.tunnels[family] = this.netlink.link(&tunnel::name(family))?.map(|link| link.index);
        }
        if let Some(link) = this.wireguard_link()? {
            this.wireguard = Some((link.index, WireGuard::require()?));
        }
        let mut routes = Vec::new();
        for step in steps {
            this.apply(step.clone())?;
            if let Step::SetRoute(table, range, hop) | Step::DeleteRoute(table, range, hop) = step {
                let ways = this.route(*table, *range, hop.clone()).into_iter().flat_map(|whole| whole.ways());
                routes.extend(ways.map(|route| Route { metric: None, ..route }));
            }
        }
        Ok(routes)
    }

    pub fn observe(netlink: &'a mut Netlink, private_key: Option<&'a PrivateKey>) -> Result<Self, Error> {
        let mut this = Self::new(netlink, private_key);
        this.observe_tunnels()?;
        this.observe_wireguard()?;
        this.observe_routes().map(|()| this)
    }

    /// Brings the node to `wanted`. A step that fails does not stop the others.
    pub fn write(mut self, wanted: &Network) -> Written {
        let steps = diff(&self.present, wanted);
        let mut errors: Vec<_> = steps.into_iter().filter_map(|step| self.apply(step).err()).collect();
        // Loose, since other Nodes' addresses come in on these links but are routed to the uplink. WireGuard and our
        // table check the sources. Set on every write, as udev gives a new link the system's value.
        let carries_nodes = |&family: &Family| self.tunnels[family].is_some() && !wanted.node_routes.is_empty();
        let tunnels = Family::ALL.into_iter().filter(carries_nodes).map(tunnel::name);
        for link in tunnels.chain(self.wireguard.is_some().then(|| wireguard::LINK.into())) {
            errors.extend(sysctl::set(&format!("net/ipv4/conf/{link}/rp_filter"), 2).err());
        }
        errors.extend(self.netlink.delete_stray_rules().err());
        Written { errors, public_key: self.wireguard.and(self.public_key) }
    }

    fn observe_tunnels(&mut self) -> Result<(), Error> {
        for family in Family::ALL {
            let Some(link) = self.netlink.link(&tunnel::name(family))? else { continue };
            self.tunnels[family] = Some(link.index);
            self.present.tunnels[family] = Some(Tunnel {
                vxlan: link.vxlan.unwrap_or_default(),
                mac: link.mac,
                mtu: link.mtu,
                up: link.up,
                addresses: self.addresses_of(&link)?,
                neighbours: self.netlink.neighbours(link.index)?.into_iter().collect(),
            });
        }
        Ok(())
    }

    fn wireguard_link(&mut self) -> Result<Option<Link>, Error> {
        Ok(self.netlink.link(wireguard::LINK)?.filter(|link| link.kind == "wireguard"))
    }

    fn observe_wireguard(&mut self) -> Result<(), Error> {
        let Some(link) = self.wireguard_link()? else { return Ok(()) };
        let mut socket = WireGuard::require()?;
        let reading = socket.read()?;
        self.present.wireguard = Some(Device {
            has_key: reading.private_key.is_some_and(|found| self.private_key.is_none_or(|key| *key == found)),
            port: reading.port,
            mtu: link.mtu,
            up: link.up,
            addresses: self.addresses_of(&link)?,
            peers: reading.peers.into_iter().map(|(key, peer)| (key, peer.settings)).collect(),
        });
        self.wireguard = Some((link.index, socket));
        self.public_key = reading.public_key;
        Ok(())
    }

    fn observe_routes(&mut self) -> Result<(), Error> {
        for WholeRoute { route, next_hops } in self.netlink.routes_of_all_tables()? {
            let Route { destination, target, protocol, table, .. } = route;
            let is_here = |&it: &RouteTable| (place(it).0, place(it).1) == (table, protocol);
            let Some(table) = RouteTable::ALL.into_iter().find(is_here) else { continue };
            let tunnel = Family::ALL.into_iter().find(|&family| self.tunnels[family] == target.link());
            let hop = match (tunnel, target) {
                (Some(underlay), Target::Gateway { address, .. }) => Hop::Tunnel { underlay, gateway: address },
                (_, Target::Link(link)) if self.wireguard_index() == Some(link) => Hop::WireGuard,
                _ => next_hops.map_or(Hop::Plain(target), Hop::Multipath),
            };
            self.present.table_mut(table).insert(destination, hop);
        }
        for rule in self.netlink.rules()? {
            match rule {
                RoutingRule::Source(range) => self.present.node_route_sources.insert(range),
                RoutingRule::Marked(family) => self.present.marked_families.insert(family),
            };
        }
        Ok(())
    }

    /// We add only /32 and /128 addresses. This leaves out the link-local one that the kernel adds.
    fn addresses_of(&mut self, link: &Link) -> Result<BTreeSet<IpAddr>, Error> {
        let addresses = self.netlink.addresses()?.into_iter().filter(|it| it.link == link.index).map(|it| it.net);
        Ok(addresses.filter(|net| net.prefix_len() == net.max_prefix_len()).map(|net| net.addr()).collect())
    }

    fn wireguard_index(&self) -> Option<u32> {
        self.wireguard.as_ref().map(|(index, _)| *index)
    }

    /// `None` if its link is missing.
    fn route(&self, table: RouteTable, destination: IpNet, hop: Hop) -> Option<WholeRoute> {
        let next_hops = if let Hop::Multipath(hops) = &hop { Some(hops.clone()) } else { None };
        let target = match hop {
            Hop::Plain(target) => target,
            Hop::Multipath(hops) => hops.first()?.target(),
            Hop::Tunnel { underlay, gateway } => Target::Gateway { address: gateway, link: self.tunnels[underlay]? },
            Hop::WireGuard => Target::Link(self.wireguard_index()?),
        };
        let (table, protocol, metric) = place(table);
        Some(WholeRoute { route: Route { destination, target, protocol, table, metric }, next_hops })
    }

    /// Skips the steps for a link that could not be made or set up, since that failure is already reported.
    fn apply(&mut self, step: Step) -> Result<(), Error> {
        let Self { netlink, tunnels, .. } = self;
        let outcome = match step {
            Step::SetRoute(table, range, hop) => {
                self.route(table, range, hop).map(|it| self.netlink.replace_whole_route(&it))
            }
            Step::DeleteRoute(table, range, hop) => {
                self.route(table, range, hop).map(|it| self.netlink.delete_whole_route(it.route))
            }
            Step::AddRule(source) => Some(netlink.add_rule(RoutingRule::Source(source))),
            Step::DeleteRule(source) => Some(netlink.delete_rule(RoutingRule::Source(source))),
            Step::AddMarkRule(family) => Some(netlink.add_rule(RoutingRule::Marked(family))),
            Step::DeleteMarkRule(family) => Some(netlink.delete_rule(RoutingRule::Marked(family))),
            Step::DeleteTunnel(family) => tunnels[family].take().map(|_| netlink.delete_link(&tunnel::name(family))),
            Step::CreateTunnel(family, vxlan, mac) => Some(
                netlink.create_vxlan(&tunnel::name(family), mac, vxlan).map(|link| tunnels[family] = Some(link.index)),
            ),
            Step::SetMtu(family, mtu) => tunnels[family].map(|_| netlink.set_mtu(&tunnel::name(family), mtu)),
            Step::SetUp(family) => {
                tunnels[family].map(|_| netlink.set_up(&tunnel::name(family)).inspect_err(|_| tunnels[family] = None))
            }
            Step::AddAddress(family, ip) => {
                tunnels[family].map(|link| add_gateway(netlink, &tunnel::name(family), link, ip))
            }
            Step::DeleteAddress(family, ip) => {
                tunnels[family].map(|link| netlink.delete_address(Address { link, net: ip.into() }))
            }
            Step::SetNeighbour(family, it) => tunnels[family].map(|link| netlink.set_neighbour(link, it)),
            Step::DeleteNeighbour(family, it) => tunnels[family].map(|link| netlink.delete_neighbour(link, it)),
            Step::DeleteWireGuard => self.wireguard.take().map(|_| netlink.delete_link(wireguard::LINK)),
            Step::WireGuard(step) => {
                use wireguard::Step::{SetKey, SetPort, SetUp};
                let is_essential = matches!(step, SetKey | SetPort(_) | SetUp);
                let outcome = self.apply_to_wireguard(step);
                if outcome.is_err() && is_essential {
                    self.wireguard = None;
                }
                Some(outcome)
            }
        };
        outcome.unwrap_or(Ok(()))
    }

    fn apply_to_wireguard(&mut self, step: wireguard::Step) -> Result<(), Error> {
        use wireguard::{LINK, Step};
        let Self { netlink, private_key, public_key, .. } = self;
        match (step, &mut self.wireguard) {
            (Step::Create, made) => {
                let socket = WireGuard::require()?;
                netlink.create_wireguard(LINK).map(|link| *made = Some((link.index, socket)))
            }
            (_, None) => Ok(()),
            (Step::SetKey, Some((_, socket))) => {
                if let Some(key) = private_key {
                    socket.set_key(key)?;
                }
                socket.read().map(|reading| *public_key = reading.public_key)
            }
            (Step::SetPort(port), Some((_, socket))) => socket.set_port(port),
            (Step::SetMtu(mtu), _) => netlink.set_mtu(LINK, mtu),
            (Step::SetUp, _) => netlink.set_up(LINK),
            (Step::AddAddress(ip), &mut Some((link, _))) => add_gateway(netlink, LINK, link, ip),
            (Step::DeleteAddress(ip), &mut Some((link, _))) => netlink.delete_address(Address { link, net: ip.into() }),
            (Step::AddPeer(key, peer), Some((_, socket))) => socket.add_peer(key, &peer),
            (Step::SetEndpoint(key, endpoint), Some((_, socket))) => socket.set_endpoint(key, endpoint),
            (Step::SetAllowed(key, ranges), Some((_, socket))) => socket.set_allowed(key, &ranges),
            (Step::DeletePeer(key), Some((_, socket))) => socket.delete_peer(key),
        }
    }
}

fn add_gateway(netlink: &mut Netlink, name: &str, link: u32, ip: IpAddr) -> Result<(), Error> {
    if ip.is_ipv6() {
        sysctl::enable_ipv6(name)?;
    }
    netlink.add_address(Address { link, net: ip.into() })
}
