//! Keeps the cluster on the pod's primary interface when a NIC gets a route that covers it, such as the default.
//!
//! The primary's default route goes into a table of its own. The cluster's ranges get copies of it, and a rule sends
//! there what has the primary's address, such as the replies to probes and to clients of a NodePort.

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_link::{DefaultRoute, Lookup, MAIN_TABLE, Netlink};
use nodeweir_model::{Family, IPV6_LINK_LOCAL};

use super::device;
use crate::features::dra::claim::Attachment;
use crate::features::dra::parameters::{PRIMARY_TABLE, RouteEntry, RuleEntry};

/// Ahead of any rule that a claim may have.
const REPLY_PRIORITY: u32 = 1;

/// Call before the attachment's routes are written.
pub fn keep(attachment: &Attachment, cluster_ranges: &[IpNet], pod: &mut Netlink) -> Result<()> {
    // A table that only some sources look in takes nothing from the primary interface.
    let is_for_all = |rule: &RuleEntry| rule.source.is_none_or(|source| source.prefix_len() == 0);
    let is_general =
        |table| table == MAIN_TABLE || attachment.rules.iter().any(|it| it.table == table && is_for_all(it));
    let routes: Vec<_> = attachment.all_routes().into_iter().filter(|route| is_general(route.table())).collect();
    let subnets = attachment.all_addresses().into_iter().map(|destination| RouteEntry {
        destination,
        gateway: None,
        table: None,
    });
    for route in routes.iter().copied().chain(subnets) {
        let covered = covered(&route, &routes, cluster_ranges);
        if covered.is_empty() && route.destination.prefix_len() > 0 {
            continue;
        }
        let Some(primary) = primary_default(Family::of(route.destination.addr()), pod)? else { continue };
        covered.into_iter().try_for_each(|range| pod.copy_route(&primary, range, route.table()))?;
    }
    Ok(())
}

/// The ranges that `route` would take. One that the claim routes by its own name stays as the claim says.
fn covered(route: &RouteEntry, all: &[RouteEntry], cluster_ranges: &[IpNet]) -> Vec<IpNet> {
    let is_named = |range: &IpNet| all.iter().chain([route]).any(|it| it.destination.trunc() == *range);
    cluster_ranges.iter().filter(|range| route.destination.contains(*range) && !is_named(range)).copied().collect()
}

/// Sets it aside first, if that is still to do.
fn primary_default(family: Family, pod: &mut Netlink) -> Result<Option<DefaultRoute>> {
    if let Some(saved) = pod.default_route(family, PRIMARY_TABLE)? {
        return Ok(Some(saved));
    }
    let Some(default) = pod.default_route(family, MAIN_TABLE)? else { return Ok(None) };
    if pod.link_at(default.link)?.is_none_or(|link| device::is_claimed(&link)) {
        return Ok(None);
    }
    let own = pod.addresses()?.into_iter().filter(|it| it.link == default.link).map(|it| it.net.addr());
    for ip in own.filter(|ip| family.has(*ip) && !IPV6_LINK_LOCAL.contains(ip)) {
        let source = ip.into();
        let destination = family.everything();
        pod.add_lookup(Lookup { priority: REPLY_PRIORITY, source, destination, table: PRIMARY_TABLE })?;
    }
    pod.copy_route(&default, family.everything(), PRIMARY_TABLE)?;
    Ok(Some(default))
}

/// Gives the primary interface back its default route, once no NIC has one.
pub fn restore_default(pod: &mut Netlink) -> Result<()> {
    for family in Family::ALL {
        if let Some(saved) = pod.default_route(family, PRIMARY_TABLE)?
            && pod.default_route(family, MAIN_TABLE)?.is_none()
        {
            pod.copy_route(&saved, family.everything(), MAIN_TABLE)?;
        }
    }
    Ok(())
}
