//! Checks that the merged parameters make sense together.

use std::net::IpAddr;

use ipnet::IpNet;

use super::fields::{Interface, Mode, Parameters};
use super::routing::{NeighborEntry, PRIMARY_TABLE, RouteEntry, RuleEntry, is_usable};
use crate::{Family, Mac};

const MAX_ADDRESSES: usize = 16;
const MAX_ENTRIES: usize = 64;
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
    validate_routing(all, &own)
}

fn validate_routing(Parameters { routes, rules, neighbors, .. }: &Parameters, own: &[IpAddr]) -> Result<(), String> {
    for (field, count) in [("routes", routes.len()), ("rules", rules.len()), ("neighbors", neighbors.len())] {
        require!(count <= MAX_ENTRIES, "{field}: {count} are more than {MAX_ENTRIES}");
    }
    let tables = routes.iter().map(|it| ("routes", it.table())).chain(rules.iter().map(|it| ("rules", it.table)));
    for (field, table) in tables {
        require!(![0, LOCAL_TABLE, PRIMARY_TABLE].contains(&table), "{field}: table {table} is reserved");
    }
    for &RouteEntry { destination, gateway, .. } in routes {
        let Some(gateway) = gateway else { continue };
        let fits = Family::of(destination.addr()).has(gateway) && is_usable(gateway) && !own.contains(&gateway);
        require!(fits, "routes: {gateway} cannot be the gateway to {destination}");
    }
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
