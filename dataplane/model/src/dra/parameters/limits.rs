//! What a class lets its claims set.

use ipnet::IpNet;

use super::fields::{Interface, Limits, Parameters};

const NOT_ALLOWED: &str = "is not allowed by the class's limits";

pub fn permit(class: &Parameters, asked: &Parameters) -> Result<(), String> {
    let reserved = [
        ("mode", asked.mode.is_some()),
        ("vlan", asked.vlan.is_some()),
        ("ranges", !asked.ranges.is_empty()),
        ("guard", asked.guard.is_some()),
        ("limitBandwidth", asked.limit_bandwidth.is_some()),
        ("probe", asked.probe.is_some()),
        ("rdma", asked.rdma.is_some()),
        ("virtualFunction", asked.virtual_function.is_some()),
        ("limits", asked.limits.is_some()),
    ];
    for (field, given) in reserved {
        require!(!given, "{field}: only a DeviceClass may set it");
    }
    for &address in &asked.interface.addresses {
        permit_address(class, address)?;
    }
    match &class.limits {
        Some(limits) => limits.permit(asked),
        None if class.mode().moves_nic(class.vlan) => Ok(()),
        None => permit_on_shared_nic(class, &asked.interface),
    }
}

/// The node and other tenants use the same NIC, and a claim could take their place on its network.
fn permit_on_shared_nic(class: &Parameters, asked: &Interface) -> Result<(), String> {
    const NEEDS: &str = "on a shared NIC, a claim needs the class's limits";
    if let Some(mac) = asked.hardware_addr {
        return Err(format!("interface.hardwareAddr: to choose {mac} {NEEDS}.hardwareAddr"));
    }
    for address in &asked.addresses {
        let is_of_class = class.ranges.iter().any(|range| range.leases(address.addr()));
        require!(is_of_class, "interface.addresses: to choose {address} {NEEDS}.addresses");
    }
    Ok(())
}

/// Other machines have the rest of a range's subnet, so only `limits` can open that to claims.
fn permit_address(class: &Parameters, address: IpNet) -> Result<(), String> {
    let ip = address.addr();
    if let Some(limits) = &class.limits {
        let allowed = limits.addresses.iter().any(|range| range.contains(&ip));
        require!(allowed, "interface.addresses: {address} is outside the class's limits.addresses");
    }
    let ranges: Vec<_> = class.ranges.iter().filter(|range| range.cidr.contains(&ip)).collect();
    let is_leased = ranges.iter().any(|range| range.leases(ip));
    let is_opened_by_limits = class.limits.is_some() && !ranges.iter().any(|range| range.reserves(ip));
    let is_for_pods = ranges.is_empty() || is_leased || is_opened_by_limits;
    require!(is_for_pods, "interface.addresses: {address} is not among the addresses of the class's range");
    Ok(())
}

impl Limits {
    fn permit(&self, asked: &Parameters) -> Result<(), String> {
        let Interface { mtu, hardware_addr, dhcp, .. } = asked.interface;
        if let Some(mtu) = mtu {
            require!(mtu <= self.max_mtu, "interface.mtu: {mtu} is above the class's limits.maxMtu");
        }
        if let Some(mac) = hardware_addr {
            require!(self.hardware_addr, "interface.hardwareAddr: {mac} {NOT_ALLOWED}.hardwareAddr");
        }
        if let Some(dhcp) = dhcp {
            require!(self.dhcp, "interface.dhcp: {dhcp} {NOT_ALLOWED}.dhcp");
        }
        if let Some(route) = asked.routes.first() {
            require!(self.routes, "routes: {} {NOT_ALLOWED}.routes", route.destination);
        }
        if let Some(table) = asked.routes.iter().find_map(|route| route.table) {
            require!(self.tables, "routes: table {table} {NOT_ALLOWED}.tables");
        }
        if let Some(rule) = asked.rules.first() {
            require!(self.rules, "rules: a rule for table {} {NOT_ALLOWED}.rules", rule.table);
        }
        if let Some(neighbor) = asked.neighbors.first() {
            require!(self.neighbors, "neighbors: {} {NOT_ALLOWED}.neighbors", neighbor.destination);
        }
        for name in asked.sysctls.keys() {
            require!(self.sysctls.contains(name), "sysctls: {name} {NOT_ALLOWED}.sysctls");
        }
        for name in asked.ethtool.features.keys() {
            require!(self.ethtool.contains(name), "ethtool.features: {name:?} {NOT_ALLOWED}.ethtool");
        }
        for (field, size) in asked.interface.offload_sizes().named() {
            require!(self.offload_sizes || size.is_none(), "interface.{field}: it {NOT_ALLOWED}.offloadSizes");
        }
        Ok(())
    }
}
