//! What a class lets its claims set.

use ipnet::IpNet;

use super::fields::{Interface, Limits, Parameters};

pub fn permit(class: &Parameters, asked: &Parameters) -> Result<(), String> {
    let reserved = [
        ("mode", asked.mode.is_some()),
        ("vlan", asked.vlan.is_some()),
        ("ranges", !asked.ranges.is_empty()),
        ("guard", asked.guard.is_some()),
        ("limitBandwidth", asked.limit_bandwidth.is_some()),
        ("limits", asked.limits.is_some()),
    ];
    for (field, given) in reserved {
        require!(!given, "{field}: only a DeviceClass may set it");
    }
    asked.interface.addresses.iter().try_for_each(|&address| permit_address(class, address))?;
    class.limits.as_ref().map_or(Ok(()), |limits| limits.permit(asked))
}

/// Other machines have the rest of a range's subnet, so only `limits` can open that to claims.
fn permit_address(class: &Parameters, address: IpNet) -> Result<(), String> {
    let ip = address.addr();
    if let Some(limits) = &class.limits {
        let allowed = limits.addresses.iter().any(|range| range.contains(&ip));
        require!(allowed, "interface.addresses: {address} is outside the class's limits.addresses");
    }
    let of_subnet = || class.ranges.iter().filter(|range| range.cidr.contains(&ip));
    let is_for_pods = of_subnet().next().is_none()
        || of_subnet().any(|range| range.leases(ip))
        || class.limits.is_some() && of_subnet().all(|range| !range.reserves(ip));
    require!(is_for_pods, "interface.addresses: {address} is not among the addresses of the class's range");
    Ok(())
}

impl Limits {
    fn permit(&self, asked: &Parameters) -> Result<(), String> {
        let Interface { mtu, hardware_addr, dhcp, .. } = asked.interface;
        if let Some(mtu) = mtu {
            require!(mtu <= self.max_mtu, "interface.mtu: {mtu} is above the class's limits.maxMtu");
        }
        let table = asked.routes.iter().find_map(|route| route.table);
        let sysctl = asked.sysctls.keys().find(|name| !self.sysctls.contains(name));
        for (field, value, limit, allowed) in [
            ("interface.hardwareAddr", hardware_addr.map(|it| it.to_string()), "hardwareAddr", self.hardware_addr),
            ("interface.dhcp", dhcp.map(|it| it.to_string()), "dhcp", self.dhcp),
            ("routes", asked.routes.first().map(|it| it.destination.to_string()), "routes", self.routes),
            ("routes", table.map(|it| format!("table {it}")), "tables", self.tables),
            ("rules", asked.rules.first().map(|it| format!("a rule for table {}", it.table)), "rules", self.rules),
            ("neighbors", asked.neighbors.first().map(|it| it.destination.to_string()), "neighbors", self.neighbors),
            ("sysctls", sysctl.map(|it| it.to_string()), "sysctls", false),
        ] {
            let Some(value) = value else { continue };
            require!(allowed, "{field}: {value} is not allowed by the class's limits.{limit}");
        }
        Ok(())
    }
}
