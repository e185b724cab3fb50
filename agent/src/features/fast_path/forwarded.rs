//! The TCP connections that a cache may have carried, for when its records are not to be had.

use std::collections::HashSet;

use anyhow::Result;
use nodeweir_kernel::conntrack::{Conntrack, TcpConnection};
use nodeweir_link::{Netlink, packet_path};

/// Keeps them alive, although conntrack may have missed their segments.
pub fn make_liberal() -> Result<()> {
    let is_forwarded = is_forwarded()?;
    let mut conntrack = Conntrack::open()?;
    Ok(packet_path::families().try_for_each(|family| conntrack.make_liberal(family, &is_forwarded))?)
}

pub fn any_is_liberal() -> Result<bool> {
    let is_forwarded = is_forwarded()?;
    let mut conntrack = Conntrack::open()?;
    for family in packet_path::families() {
        if conntrack.has_tcp_connection(family, |it| it.is_established && it.is_liberal && is_forwarded(it))? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_forwarded() -> Result<impl Fn(&TcpConnection) -> bool> {
    let own = HashSet::<_>::from_iter(Netlink::open()?.ips()?);
    Ok(move |it: &TcpConnection| !own.contains(&it.client.source.ip()) && !own.contains(&it.server.source.ip()))
}
