//! The veth pair of one attachment, with its addresses, routes and limits.
//!
//! A pod has host addresses (/32, /128) and sends everything to the gateway, which is on the node's
//! end of every pair. So all traffic is routed, and passes the node's netfilter hooks.

use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use nodeweir_link::{Address, Link, Namespace, Netlink, Route, Target, packet_path, sysctl};
use nodeweir_model::Family;

use crate::Pool;
use crate::attachment::{Attachment, alias, aliased_addresses, ifb_name};
use crate::error::Error;
use crate::protocol::Limits;

/// The node needs a link-local source for neighbour solicitations, and the automatic one stays tentative for a second.
const LINK_LOCAL: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1));
const LINK_UP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Wiring<'a> {
    pub attachment: &'a Attachment,
    pub leases: &'a [(Pool, IpAddr)],
    pub namespace: &'a Namespace,
    pub node: &'a mut Netlink,
    pub pod: &'a mut Netlink,
}

impl Wiring<'_> {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.leases.iter().map(|&(_, address)| address).collect()
    }

    /// Creates the veth pair. Its existence is what marks the leases as in use.
    pub fn create(&mut self, mtu: u32) -> Result<Link, Error> {
        let name = self.attachment.link();
        let link = self.node.create_veth(&name, self.attachment.mac(), mtu, &self.attachment.ifname, self.namespace)?;
        self.node.set_alias(&name, alias(&self.addresses()))?;
        Ok(link)
    }

    /// Configures both ends, waits until they can carry packets, and returns the pod's end.
    pub fn connect(&mut self, outer: &Link) -> Result<Link, Error> {
        let ifname = &self.attachment.ifname;
        let ipv6 = self.addresses().into_iter().find(IpAddr::is_ipv6);
        if ipv6.is_some() {
            sysctl::enable_ipv6(&outer.name)?;
            self.namespace.run(|| sysctl::enable_ipv6(ifname))?;
        }
        // Ignore router advertisements, or a pod could get routes to itself and so use other pods' addresses.
        // A link whose MTU is too small for IPv6 has no such setting.
        if packet_path::has_family(Family::V6) && outer.mtu >= Family::V6.least_mtu() {
            sysctl::set(&format!("net/ipv6/conf/{}/accept_ra", outer.name), 0)?;
        }
        self.node.set_up(&outer.name)?;
        self.pod.set_up(ifname)?;
        let inner = self.pod.existing_link(ifname)?;
        for &(pool, address) in self.leases {
            let family = Family::of(address);
            let gateway = pool.gateway();
            sysctl::enable_forwarding(family)?;
            // This fails if another link has the route, which is the last defence against assigning an address twice.
            self.node.add_route(Route::new(address, Target::Link(outer.index)))?;
            self.node.add_address(Address { link: outer.index, net: gateway.into() })?;
            self.pod.add_address(Address { link: inner.index, net: address.into() })?;
            self.pod.add_route(Route::new(gateway, Target::Link(inner.index)))?;
            let through = Target::Gateway { address: gateway, link: inner.index };
            let destination = self.route_destination(pool)?;
            self.pod.add_route(Route::new(destination, through))?;
        }
        if ipv6.is_some() {
            self.node.add_address(Address { link: outer.index, net: IpNet::new_assert(LINK_LOCAL, 64) })?;
        }

        // The kernel starts the queues and the IPv6 addresses in the background.
        let deadline = Instant::now() + LINK_UP_TIMEOUT;
        while !self.is_usable(outer, &inner, ipv6)? {
            if Instant::now() > deadline {
                return Err(Error::NotUsable(outer.name.clone()));
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(inner)
    }

    /// The destination of the pod's route: the default, or only the pool's range if another interface has the default.
    fn route_destination(&mut self, pool: Pool) -> Result<IpNet, Error> {
        let everything = Family::of(pool.gateway()).everything();
        let taken = self.pod.routes()?.iter().any(|route| route.destination == everything);
        Ok(if taken { pool.range() } else { everything })
    }

    fn is_usable(&mut self, outer: &Link, inner: &Link, ipv6: Option<IpAddr>) -> Result<bool, Error> {
        let outer_address = ipv6.is_some().then_some(LINK_LOCAL);
        Ok(is_ready(self.node, outer, outer_address)? && is_ready(self.pod, inner, ipv6)?)
    }

    /// Both limits are on the node's side, where the pod cannot lift them.
    pub fn limit(&mut self, outer: &Link, limits: Limits) -> Result<(), Error> {
        if let Some(limit) = limits.ingress {
            self.node.limit(outer, limit)?;
        }
        if let Some(limit) = limits.egress {
            self.node.limit_received(outer, &ifb_name(&outer.name), limit)?;
        }
        Ok(())
    }
}

/// Whether the link runs, and the kernel has added the local route of its IPv6 `address`.
fn is_ready(netlink: &mut Netlink, link: &Link, address: Option<IpAddr>) -> Result<bool, Error> {
    if let Some(address) = address {
        let route = netlink.route_to(address, Some(link.index))?;
        if route.is_none_or(|route| route.target != Target::Local) {
            return Ok(false);
        }
    }
    Ok(netlink.existing_link(&link.name)?.running)
}

/// Deleting the node's end takes the pod's end, the addresses and the routes with it.
pub fn remove(node: &mut Netlink, link: &str) -> Result<(), nodeweir_link::Error> {
    node.delete_link(link)?;
    node.delete_link(&ifb_name(link))
}

/// Takes every pod off the network, and returns their links' names.
pub fn unplug_all(node: &mut Netlink) -> Result<Vec<String>, nodeweir_link::Error> {
    let mut removed = Vec::new();
    for link in node.links()? {
        if !aliased_addresses(&link).is_empty() {
            remove(node, &link.name)?;
            removed.push(link.name);
        }
    }
    Ok(removed)
}
