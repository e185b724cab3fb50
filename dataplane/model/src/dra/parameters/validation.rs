//! Checks that the merged parameters make sense together.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::fields::{Interface, Mode, Parameters};
use super::routing::{NeighborEntry, PRIMARY_TABLE, RouteEntry, RuleEntry, is_usable};
use crate::{Family, Mac};

const MAX_ADDRESSES: usize = 16;
const MAX_ENTRIES: usize = 64;
/// Up to the kernel's own limit.
const OFFLOAD_SIZES: RangeInclusive<u32> = 1..=8 * 65535;
const UNIVERSE_SCOPE: u8 = 0;
const LINK_SCOPE: u8 = 253;
const LOCAL_TABLE: u32 = 255;
/// The priority of the kernel's rule for the main table, after which no rule would count.
const MAIN_PRIORITY: u32 = 32766;

pub fn validate(all: &Parameters) -> Result<(), String> {
    let Interface { name, mtu, hardware_addr, addresses, .. } = &all.interface;
    if let Some(name) = name {
        let plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        require!(plain && name.len() < 16, "interface.name: {name:?} is not 1 to 15 letters, digits, - _ or .");
        require!(
            !["lo", "eth0", "all", "default"].contains(&&**name),
            "interface.name: {name:?} is taken in every pod"
        );
    }
    if let Some(mac @ Mac([first, ..])) = *hardware_addr {
        require!(first & 1 == 0 && mac != Mac::default(), "interface.hardwareAddr: {mac} is not a unicast address");
        require!(all.mode() != Mode::Ipvlan, "interface.hardwareAddr: {mac}: an ipvlan child has its parent's");
    }
    if let Some(id) = all.vlan {
        require!((1..=4094).contains(&id), "vlan: {id} is not between 1 and 4094");
    }
    let nets: Vec<_> = addresses.iter().copied().chain(all.open_ranges().map(|range| range.cidr)).collect();
    let count = nets.len() + usize::from(all.uses_dhcp());
    require!(count <= MAX_ADDRESSES, "interface.addresses: {count} are more than {MAX_ADDRESSES}");
    let own: Vec<IpAddr> = addresses.iter().map(IpNet::addr).collect();
    for (at, address) in addresses.iter().enumerate() {
        require!(is_usable(own[at]), "interface.addresses: {address} is not an address that a link can have");
        require!(!own[..at].contains(&own[at]), "interface.addresses: {address} is given twice");
    }
    if let Some(mtu) = mtu {
        let least = if Family::V6.ranges(&nets).is_empty() { Family::V4 } else { Family::V6 }.least_mtu();
        require!((least..=65535).contains(mtu), "interface.mtu: {mtu} is not between {least} and 65535");
    }
    validate_hardware(all)?;
    validate_routing(all, &own)
}

fn validate_hardware(all: &Parameters) -> Result<(), String> {
    for (field, size) in all.interface.offload_sizes().named() {
        let Some(size) = size else { continue };
        require!(OFFLOAD_SIZES.contains(&size), "interface.{field}: {size} is not within {OFFLOAD_SIZES:?}");
    }
    let count = all.ethtool.features.len();
    require!(count <= MAX_ENTRIES, "ethtool.features: {count} are more than {MAX_ENTRIES}");
    if let Some(function) = all.virtual_function {
        require!(all.mode().moves_nic(all.vlan), "virtualFunction: it needs mode move, and no vlan beside it");
        let id = function.vlan.unwrap_or(0);
        require!(id <= 4094, "virtualFunction.vlan: {id} is not between 0 and 4094");
    }
    Ok(())
}

fn validate_route(route: RouteEntry, own: &[IpAddr]) -> Result<(), String> {
    let RouteEntry { destination, gateway, source, scope, .. } = route;
    let is_of_family = |ip| Family::of(destination.addr()).has(ip) && is_usable(ip);
    if let Some(gateway) = gateway {
        let fits = is_of_family(gateway) && !own.contains(&gateway);
        require!(fits, "routes: {gateway} cannot be the gateway to {destination}");
    }
    if let Some(source) = source {
        let fits = is_of_family(source) && own.contains(&source);
        require!(fits, "routes: the source {source} is not among interface.addresses, in the family of {destination}");
    }
    if let Some(scope) = scope {
        let (fitting, kind) = if gateway.is_some() { (UNIVERSE_SCOPE, "with") } else { (LINK_SCOPE, "without") };
        require!(scope == fitting, "routes: {destination} has scope {scope}, but {kind} a gateway that is {fitting}");
    }
    Ok(())
}

fn validate_routing(Parameters { routes, rules, neighbors, .. }: &Parameters, own: &[IpAddr]) -> Result<(), String> {
    for (field, count) in [("routes", routes.len()), ("rules", rules.len()), ("neighbors", neighbors.len())] {
        require!(count <= MAX_ENTRIES, "{field}: {count} are more than {MAX_ENTRIES}");
    }
    let tables = routes.iter().map(|it| ("routes", it.table())).chain(rules.iter().map(|it| ("rules", it.table)));
    for (field, table) in tables {
        require!(![0, LOCAL_TABLE, PRIMARY_TABLE].contains(&table), "{field}: table {table} is reserved");
    }
    routes.iter().try_for_each(|&route| validate_route(route, own))?;
    for rule in rules {
        let priority = rule.priority();
        let RuleEntry { source, destination, .. } = *rule;
        require!(priority < MAIN_PRIORITY, "rules: priority {priority} is not below {MAIN_PRIORITY}");
        let Some((source, destination)) = source.zip(destination) else { continue };
        require!(
            Family::of(source.addr()).has(destination.addr()),
            "rules: {source} and {destination} differ in family"
        );
    }
    for NeighborEntry { destination, .. } in neighbors {
        require!(is_usable(*destination), "neighbors: {destination} is not an address that a neighbour can have");
    }
    Ok(())
}
