//! Keeps the cluster on the pod's primary interface when a NIC gets a route that covers it, such as the default.
//!
//! The primary's default route goes into a table of its own. The cluster's ranges get copies of it, and a rule sends
//! there what has the primary's address, such as the replies to probes and to clients of a NodePort.

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_link::{DefaultRoute, Lookup, MAIN_TABLE, Netlink};
use nodeweir_model::dra::routes::{PrimaryRoutes, primary_routes};
use nodeweir_model::dra::{Attachment, PRIMARY_TABLE};
use nodeweir_model::{Family, IPV6_LINK_LOCAL};

use super::device;

/// Ahead of any rule that a claim may have.
const REPLY_PRIORITY: u32 = 1;

/// Call before the attachment's routes are written.
pub fn keep(attachment: &Attachment, cluster_ranges: &[IpNet], pod: &mut Netlink) -> Result<()> {
    for PrimaryRoutes { family, table, ranges } in primary_routes(attachment, cluster_ranges) {
        let Some(primary) = primary_default(family, pod)? else { continue };
        for range in ranges {
            pod.copy_route(&primary, range, table)?;
        }
    }
    Ok(())
}

/// The default route of the primary interface. The first call saves it in `PRIMARY_TABLE`.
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
