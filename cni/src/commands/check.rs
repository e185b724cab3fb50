//! Compares the kernel and the database with `prevResult`, which has the changes of later plugins too.

use nodeweir_link::{Address, Limit, Link, Netlink, Target};

use crate::agent::{self, Request};
use crate::attachment::ifb_name;
use crate::error::Error;
use crate::protocol::{CniResult, Config, Environment, Interface, RouteEntry};
use crate::store::Store;

macro_rules! require {
    ($condition:expr, $($problem:tt)+) => {
        if !$condition {
            return Err(Error::Mismatch(format!($($problem)+)));
        }
    };
}

pub fn check(environment: &Environment, config: &Config) -> Result<(), Error> {
    let attachment = environment.attachment()?;
    let mut pod = environment.container_network()?.netlink;
    let expected =
        config.details.prev_result.as_ref().ok_or_else(|| Error::Config("prevResult: CHECK needs it".into()))?;
    let name = attachment.link();
    let ifname = &attachment.ifname;
    let mut node = Netlink::open()?;
    let mut store = Store::open(&config.state_dir, &mut node)?;
    let leased = store.addresses(&name)?;
    let host_ports = store.host_ports()?;
    drop(store);
    if leased.is_empty() {
        return Err(Error::UnknownContainer(attachment.container_id));
    }

    let (_, listed) = find_interface(expected, &name, Side::Node)?;
    let outer = check_link(&mut node, listed)?;
    let (position, listed) = find_interface(expected, ifname, Side::Container)?;
    let inner = check_link(&mut pod, listed)?;
    require!(inner.peer == Some(outer.index), "{ifname} is not the other end of {name}");

    let ips: Vec<_> = expected.ips.iter().filter(|ip| ip.interface == Some(position)).collect();
    let in_pod = pod.addresses()?;
    let on_node = node.addresses()?;
    for ip in &ips {
        require!(
            in_pod.contains(&Address { link: inner.index, net: ip.address }),
            "{ifname} lacks address {}",
            ip.address
        );
    }
    for address in leased {
        let ip = ips.iter().find(|ip| ip.address.addr() == address);
        require!(ip.is_some(), "prevResult lacks the leased address {address}");
        let route = node.route_to(address, None)?;
        require!(
            route.is_some_and(|route| route.target == Target::Link(outer.index)),
            "the node does not route {address} to {name}"
        );
        if let Some(gateway) = ip.and_then(|ip| ip.gateway) {
            require!(
                on_node.contains(&Address { link: outer.index, net: gateway.into() }),
                "{name} lacks gateway address {gateway}"
            );
        }
    }
    let routes = pod.routes()?;
    let is_via_our_gateway = |route: &&RouteEntry| route.gw.is_some() && ips.iter().any(|ip| ip.gateway == route.gw);
    for listed in expected.routes.iter().filter(is_via_our_gateway) {
        let target = listed.gw.map(|address| Target::Gateway { address, link: inner.index });
        let present = routes.iter().any(|route| route.destination == listed.dst && Some(route.target) == target);
        require!(present, "the container lacks its route to {}", listed.dst);
    }

    let limits = config.limits();
    if let Some(limit) = limits.ingress {
        check_limit(&mut node, &name, limit)?;
    }
    if let Some(limit) = limits.egress {
        check_limit(&mut node, &ifb_name(&name), limit)?;
    }
    let wanted = config.host_ports()?;
    for &(frontend, port) in &wanted {
        let stored = host_ports.iter().any(|it| it.link == name && it.frontend == frontend && it.pod.port() == port);
        require!(stored, "hostPort {frontend} is not mapped to port {port}");
    }
    if !wanted.is_empty() {
        agent::ask::<()>(&config.state_dir, &Request::SyncHostPorts)?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Node,
    Container,
}

/// Also returns the interface's position, by which the result's addresses refer to it.
fn find_interface<'a>(result: &'a CniResult, name: &str, side: Side) -> Result<(i64, &'a Interface), Error> {
    for (position, interface) in (0..).zip(&result.interfaces) {
        let listed_side = match interface.sandbox.as_deref() {
            None | Some("") => Side::Node,
            Some(_) => Side::Container,
        };
        if interface.name == name && listed_side == side {
            return Ok((position, interface));
        }
    }
    Err(Error::Mismatch(format!("prevResult lacks interface {name}")))
}

fn check_limit(node: &mut Netlink, name: &str, limit: Limit) -> Result<(), Error> {
    let rate = match node.link(name)? {
        Some(link) => node.rate(&link)?,
        None => None,
    };
    let wanted = u32::try_from(limit.bytes_per_second).unwrap_or(u32::MAX);
    require!(rate == Some(wanted), "{name} is not limited to {} bytes a second", limit.bytes_per_second);
    Ok(())
}

/// Returns the interface's link, or fails if that differs from the description.
fn check_link(netlink: &mut Netlink, Interface { name, mac, mtu, .. }: &Interface) -> Result<Link, Error> {
    let link = netlink.link(name)?.ok_or_else(|| Error::Mismatch(format!("interface {name} is gone")))?;
    require!(link.up, "interface {name} is down");
    require!(
        mac.as_ref().is_none_or(|mac| mac.eq_ignore_ascii_case(&link.mac.to_string())),
        "{name} now has MAC {}",
        link.mac
    );
    require!(mtu.is_none_or(|mtu| mtu == link.mtu), "{name} now has MTU {}", link.mtu);
    Ok(link)
}
