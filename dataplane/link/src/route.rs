use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{self, DelRoute, GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use nodeweir_model::Family;
use nodeweir_model::links::NextHops;

use crate::error::{allow_existing, optional};
use crate::netlink::address_family;
use crate::next_hops::{self, gateway_attribute, gateway_in, ip};
use crate::{Error, Netlink, Target};

pub const MAIN_TABLE: u32 = RouteHeader::RT_TABLE_MAIN as u32;
/// Marks our routes, so that stale ones can be told from other programs'.
pub const ROUTE_PROTOCOL: u8 = 119;
/// Marks the guards, which share the main table and their destinations with our other routes.
pub const GUARD_PROTOCOL: u8 = 110;
/// Marks the routes and the proxy neighbour entries of floating addresses.
pub const FLOATING_PROTOCOL: u8 = 120;
/// Marks the routes and the routing rules of egress addresses.
pub const EGRESS_PROTOCOL: u8 = 121;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub destination: IpNet,
    pub target: Target,
    /// Who made it, as in `/etc/iproute2/rt_protos`.
    pub protocol: u8,
    pub table: u32,
    /// `None` writes the default, and deletes a route of any metric. Routes that are read have none.
    pub metric: Option<u32>,
}

/// A route with all its next hops. A [`Route`] alone has only the first.
#[derive(Clone, Debug)]
pub struct WholeRoute {
    pub route: Route,
    /// `None` unless it has several.
    pub next_hops: Option<NextHops>,
}

impl WholeRoute {
    fn of_answer(answer: &RouteNetlinkMessage) -> Option<Self> {
        if let NewRoute(message) = answer { Self::read(message) } else { None }
    }

    pub(crate) fn read(message: &RouteMessage) -> Option<Self> {
        let hops = next_hops::read(message);
        Some(Self { route: Route::read(message)?, next_hops: (hops.len() > 1).then(|| hops.into()) })
    }

    /// A route for each next hop.
    pub fn ways(&self) -> Vec<Route> {
        let Some(hops) = &self.next_hops else { return vec![self.route] };
        hops.iter().map(|hop| Route { target: hop.target(), ..self.route }).collect()
    }

    fn message(&self) -> RouteMessage {
        let Some(hops) = &self.next_hops else { return self.route.message() };
        let mut message = self.route.message_without_target();
        message.attributes.push(next_hops::attribute(Family::of(self.route.destination.addr()), hops));
        message
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub link: u32,
    /// The address that the kernel would pick.
    pub source: Option<IpAddr>,
}

pub struct DefaultRoute {
    /// Of its first hop.
    pub link: u32,
    message: RouteMessage,
}

impl Route {
    pub fn new(destination: impl Into<IpNet>, target: Target) -> Self {
        Self { destination: destination.into(), target, protocol: libc::RTPROT_BOOT, table: MAIN_TABLE, metric: None }
    }

    /// Whether it leads to pods, or belongs to a floating or an egress address.
    pub fn is_ours(&self) -> bool {
        [ROUTE_PROTOCOL, GUARD_PROTOCOL].contains(&self.protocol) || self.is_of_edge()
    }

    /// Whether it belongs to a floating or an egress address.
    pub fn is_of_edge(&self) -> bool {
        [FLOATING_PROTOCOL, EGRESS_PROTOCOL].contains(&self.protocol)
    }

    pub(crate) fn read(message: &RouteMessage) -> Option<Self> {
        let family = match message.header.address_family {
            AddressFamily::Inet => Family::V4,
            AddressFamily::Inet6 => Family::V6,
            _ => return None,
        };
        let mut destination = family.unspecified();
        let mut gateway = gateway_in(&message.attributes);
        let mut link = None;
        let mut table = message.header.table.into();
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => destination = ip(address)?,
                RouteAttribute::Table(number) => table = *number,
                RouteAttribute::Oif(index) => link = Some(*index),
                _ => {}
            }
        }
        if let Some(first) = next_hops::read(message).first() {
            gateway = first.gateway;
            link = Some(first.link);
        }
        let target = match (message.header.kind, gateway, link) {
            (RouteType::Local, ..) => Target::Local,
            (RouteType::Unicast, Some(address), Some(link)) => Target::Gateway { address, link },
            (RouteType::Unicast, None, Some(link)) => Target::Link(link),
            _ => Target::Unreachable,
        };
        let destination = IpNet::new(destination, message.header.destination_prefix_length).ok()?;
        Some(Self { destination, target, protocol: message.header.protocol.into(), table, metric: None })
    }

    fn message_without_target(self) -> RouteMessage {
        let mut message = towards(self.destination);
        message.attributes.push(RouteAttribute::Table(self.table));
        if let Some(metric) = self.metric {
            message.attributes.push(RouteAttribute::Priority(metric));
        }
        message.header.protocol = RouteProtocol::from(self.protocol);
        message.header.kind = RouteType::Unicast;
        message
    }

    pub(crate) fn message(self) -> RouteMessage {
        let mut message = self.message_without_target();
        if let Some(link) = self.target.link() {
            message.attributes.push(RouteAttribute::Oif(link));
        }
        match self.target {
            Target::Local => message.header.kind = RouteType::Local,
            Target::Unreachable => message.header.kind = RouteType::Unreachable,
            Target::Link(_) => message.header.scope = RouteScope::Link,
            Target::Gateway { address, .. } => {
                message.header.flags = RouteFlags::Onlink;
                message.attributes.push(gateway_attribute(Family::of(self.destination.addr()), address));
            }
        }
        message
    }
}

/// Every link has such a route, and no packet is forwarded by it.
fn is_to_link_local(attributes: &[RouteAttribute]) -> bool {
    attributes
        .iter()
        .any(|it| matches!(it, RouteAttribute::Destination(RouteAddress::Inet6(ip)) if ip.is_unicast_link_local()))
}

impl Netlink {
    /// The routes of the main table.
    pub fn routes(&mut self) -> Result<Vec<Route>, Error> {
        Ok(self.routes_of_all_tables()?.map(|whole| whole.route).filter(|route| route.table == MAIN_TABLE).collect())
    }

    pub(crate) fn routes_of_all_tables(&mut self) -> Result<impl Iterator<Item = WholeRoute> + use<>, Error> {
        Ok(self
            .dump("list routes", GetRoute(RouteMessage::default()))?
            .into_iter()
            .filter_map(|answer| WholeRoute::of_answer(&answer)))
    }

    /// The links of every hop of the default routes, in any table but ours.
    pub fn default_links(&mut self) -> Result<Vec<u32>, Error> {
        let is_ours =
            |it: &RouteHeader| [ROUTE_PROTOCOL, FLOATING_PROTOCOL, EGRESS_PROTOCOL].contains(&it.protocol.into());
        self.links_of_routes(|it| it.destination_prefix_length == 0 && !is_ours(it))
    }

    /// The links of every hop of every route, in any table. No packet leaves by a floating address's own route.
    pub fn routed_links(&mut self) -> Result<BTreeSet<u32>, Error> {
        Ok(self.links_of_routes(|it| u8::from(it.protocol) != FLOATING_PROTOCOL)?.into_iter().collect())
    }

    fn links_of_routes(&mut self, is_wanted: impl Fn(&RouteHeader) -> bool) -> Result<Vec<u32>, Error> {
        let mut links = Vec::new();
        for answer in self.dump("list routes", GetRoute(RouteMessage::default()))? {
            let NewRoute(RouteMessage { header, attributes, .. }) = answer else { continue };
            if header.kind != RouteType::Unicast || !is_wanted(&header) || is_to_link_local(&attributes) {
                continue;
            }
            for attribute in &attributes {
                match attribute {
                    RouteAttribute::Oif(index) => links.push(*index),
                    RouteAttribute::MultiPath(hops) => links.extend(hops.iter().map(|hop| hop.interface_index)),
                    _ => {}
                }
            }
        }
        Ok(links)
    }

    /// The route that a packet would take, if there is one. A link-local address needs its `link`.
    pub fn route_to(&mut self, address: IpAddr, link: Option<u32>) -> Result<Option<Route>, Error> {
        Ok(self.whole_route_to(address, link)?.map(|whole| whole.route))
    }

    pub(crate) fn whole_route_to(&mut self, address: IpAddr, link: Option<u32>) -> Result<Option<WholeRoute>, Error> {
        let mut request = towards(address.into());
        request.header.flags = RouteFlags::FibMatch;
        if let Some(link) = link {
            request.attributes.push(RouteAttribute::Oif(link));
        }
        Ok(self.look_up(address, request)?.iter().find_map(WholeRoute::of_answer))
    }

    /// How a socket's packets would leave, or `None` if they could not. `bound` is the address that it is bound to.
    pub fn way_to(&mut self, address: IpAddr, bound: Option<IpAddr>) -> Result<Option<Way>, Error> {
        let mut request = towards(address.into());
        if let Some(source) = bound {
            request.header.source_prefix_length = IpNet::from(source).prefix_len();
            request.attributes.push(RouteAttribute::Source(source.into()));
        }
        let way = |answer: RouteNetlinkMessage| {
            let NewRoute(message) = answer else { return None };
            let chosen = |it: &RouteAttribute| if let RouteAttribute::PrefSource(it) = it { ip(it) } else { None };
            Some(Way {
                link: Route::read(&message)?.target.link()?,
                source: message.attributes.iter().find_map(chosen),
            })
        };
        Ok(self.look_up(address, request)?.into_iter().find_map(way))
    }

    fn look_up(&mut self, address: IpAddr, request: RouteMessage) -> Result<Vec<RouteNetlinkMessage>, Error> {
        // The last two are what prohibit and blackhole routes answer.
        const NO_WAY: [i32; 4] = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL];
        match self.ask(format_args!("find the route to {address}"), GetRoute(request), 0) {
            Err(error) if error.code().is_some_and(|code| NO_WAY.contains(&code)) => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    /// Fails if the destination has a route.
    pub fn add_route(&mut self, route: Route) -> Result<(), Error> {
        self.ask(
            format_args!("add a route to {}", route.destination),
            NewRoute(route.message()),
            NLM_F_CREATE | NLM_F_EXCL,
        )
        .map(drop)
    }

    pub fn replace_route(&mut self, route: Route) -> Result<(), Error> {
        self.replace_whole_route(&WholeRoute { route, next_hops: None })
    }

    /// Sockets that have no address of their own get `source` on this route.
    pub fn replace_route_from(&mut self, route: Route, source: Option<IpAddr>) -> Result<(), Error> {
        let mut message = route.message();
        message.attributes.extend(source.map(|ip| RouteAttribute::PrefSource(ip.into())));
        self.replace(route.destination, message)
    }

    pub(crate) fn replace_whole_route(&mut self, whole: &WholeRoute) -> Result<(), Error> {
        self.replace(whole.route.destination, whole.message())
    }

    fn replace(&mut self, destination: IpNet, message: RouteMessage) -> Result<(), Error> {
        self.ask(format_args!("set the route to {destination}"), NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE)
            .map(drop)
    }

    /// The default route of `table`, whole, as another program has made it.
    pub fn default_route(&mut self, family: Family, table: u32) -> Result<Option<DefaultRoute>, Error> {
        let found = self.dump("list routes", GetRoute(RouteMessage::default()))?.into_iter().find_map(|answer| {
            let NewRoute(message) = answer else { return None };
            let route =
                Route::read(&message).filter(|it| (it.destination, it.table) == (family.everything(), table))?;
            Some(DefaultRoute { link: route.target.link()?, message })
        });
        Ok(found)
    }

    /// Sends packets for `destination` the way of `original`, with its next hops and its MTU. A route that the
    /// destination already has stays, since it may be the one that leads to the gateway.
    pub fn copy_route(&mut self, original: &DefaultRoute, destination: IpNet, table: u32) -> Result<(), Error> {
        use RouteAttribute::{Gateway, Metrics, MultiPath, Oif, PrefSource, Table, Via};
        let mut copy = towards(destination);
        let RouteMessage { header, attributes, .. } = &original.message;
        copy.header.protocol = header.protocol;
        copy.header.scope = header.scope;
        copy.header.kind = header.kind;
        copy.header.flags = header.flags & RouteFlags::Onlink;
        let way = attributes
            .iter()
            .filter(|it| matches!(it, Gateway(_) | Via(_) | Oif(_) | MultiPath(_) | Metrics(_) | PrefSource(_)));
        copy.attributes.extend(way.cloned().chain([Table(table)]));
        allow_existing(self.ask(
            format_args!("add a route to {destination}"),
            NewRoute(copy),
            NLM_F_CREATE | NLM_F_EXCL,
        ))
    }

    /// Deletes the route of this destination, table and protocol, with whatever next hops it has.
    pub(crate) fn delete_whole_route(&mut self, route: Route) -> Result<(), Error> {
        let mut message = route.message_without_target();
        message.header.kind = RouteType::Unspec;
        message.header.scope = RouteScope::NoWhere;
        optional(self.ask(format_args!("delete the route to {}", route.destination), DelRoute(message), 0)).map(drop)
    }

    pub fn delete_route(&mut self, route: Route) -> Result<(), Error> {
        optional(self.ask(format_args!("delete the route to {}", route.destination), DelRoute(route.message()), 0))
            .map(drop)
    }
}

pub(crate) fn towards(destination: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = address_family(Family::of(destination.addr()));
    message.header.destination_prefix_length = destination.prefix_len();
    message.attributes.push(RouteAttribute::Destination(destination.network().into()));
    message
}
