//! A device's settings, addresses, routes, rules and neighbours inside the pod.

use anyhow::{Context, Result};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_link::{Address, Link, Lookup, Neighbour, Netlink, Route, Target, sysctl};
use nodeweir_model::dra::routes::{PodRule, pod_rules};
use nodeweir_model::dra::{Attachment, NeighborEntry, RouteEntry};

use super::cluster_routes;
use super::entered_namespace::EnteredNamespace;

/// Brings the link up. The kernel then announces its addresses, which may have had another MAC in their last pod.
pub fn start(attachment: &Attachment, link: &Link, pod: &mut EnteredNamespace) -> Result<()> {
    pod.namespace.run(|| sysctl::set(&format!("net/ipv4/conf/{}/arp_notify", link.name), 1))?;
    if attachment.addresses.iter().any(|it| it.addr().is_ipv6()) {
        pod.namespace.run(|| sysctl::enable_ipv6(&link.name))?;
        pod.namespace.run(|| sysctl::set(&format!("net/ipv6/conf/{}/ndisc_notify", link.name), 1))?;
    }
    for (name, &value) in &attachment.sysctls {
        pod.namespace.run(|| sysctl::set(&name.path(&link.name), value)).with_context(|| format!("sysctls: {name}"))?;
    }
    add_addresses(attachment, link, &mut pod.netlink)?;
    Ok(pod.netlink.set_up(&link.name)?)
}

pub fn add_addresses(attachment: &Attachment, link: &Link, pod: &mut Netlink) -> Result<()> {
    for &net in &attachment.addresses {
        pod.add_address(Address { link: link.index, net })?;
    }
    add_leased_address(attachment, link, pod)
}

/// The kernel ends it with its lease, whether an agent runs or not.
pub fn add_leased_address(attachment: &Attachment, link: &Link, pod: &mut Netlink) -> Result<()> {
    let Some(lease) = attachment.lease() else { return Ok(()) };
    let address = Address { link: link.index, net: lease.address.into() };
    Ok(pod.add_expiring_address(address, lease.seconds_left(Timestamp::now()))?)
}

/// Leaves alone what is already there.
pub fn add_routing(attachment: &Attachment, link: &Link, cluster_ranges: &[IpNet], pod: &mut Netlink) -> Result<()> {
    for &NeighborEntry { destination: ip, hardware_addr: mac } in &attachment.neighbors {
        pod.set_neighbour(link.index, Neighbour::Gateway { ip, mac }).context("neighbors")?;
    }
    cluster_routes::keep(attachment, cluster_ranges, pod)?;
    for entry in attachment.all_routes() {
        pod.replace_route_from(route(entry, link), entry.source).context("routes")?;
    }
    for rule in lookups(attachment) {
        pod.add_lookup(rule).context("rules")?;
    }
    Ok(())
}

/// Removes what the `old` DHCP lease has brought, and the `new` one lacks.
pub fn remove_lease(old: &Attachment, new: &Attachment, link: &Link, pod: &mut Netlink) -> Result<()> {
    let routes = new.all_routes();
    let addresses = new.all_addresses();
    for entry in old.all_routes().into_iter().filter(|it| !routes.contains(it)) {
        pod.delete_route(route(entry, link))?;
    }
    for net in old.all_addresses().into_iter().filter(|it| !addresses.contains(it)) {
        pod.delete_address(Address { link: link.index, net })?;
    }
    cluster_routes::restore_default(pod)
}

/// Removes what has not left the pod with the device.
pub fn remove(attachment: &Attachment, pod: &mut Netlink) -> Result<()> {
    for rule in lookups(attachment) {
        pod.delete_lookup(rule)?;
    }
    // The pod may have broken its own routing, which must not keep the NIC from being restored.
    let _ = cluster_routes::restore_default(pod);
    Ok(())
}

fn route(entry: RouteEntry, link: &Link) -> Route {
    let link = link.index;
    let target = entry.gateway.map_or(Target::Link(link), |address| Target::Gateway { address, link });
    Route { table: entry.table(), ..Route::new(entry.destination.trunc(), target) }
}

fn lookups(attachment: &Attachment) -> Vec<Lookup> {
    let lookup = |PodRule { priority, source, destination, table }| Lookup { priority, source, destination, table };
    pod_rules(attachment).into_iter().map(lookup).collect()
}
