//! Ends the connections that a plan has outdated, and counts the ports in use.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use nodeweir_kernel::Announcer;
use nodeweir_kernel::conntrack::{Conntrack, Entry, Stage};
use nodeweir_link::packet_path::{self, egress_mark};
use nodeweir_model::Protocol;
use nodeweir_model::egress::{Connection, Misfit, Plan};
use tracing::debug;

fn lane_of(entry: &Entry) -> Option<u8> {
    (entry.mark & egress_mark::KIND_FIELD == egress_mark::KIND).then_some(entry.mark as u8)
}

/// `moved` are the addresses that have a new gateway. `own_addresses` are the node's.
pub fn end_outdated(
    plan: &Plan,
    moved: &BTreeSet<IpAddr>,
    own_addresses: &BTreeSet<IpAddr>,
    announcer: &Announcer,
) -> Result<()> {
    let held = BTreeSet::from_iter(plan.held().map(|(address, ..)| address));
    end_misfits(announcer, |entry| {
        if entry.mark & egress_mark::FIELD == egress_mark::ANSWER {
            return (!held.contains(&entry.source)).then_some(Misfit::Moved);
        }
        let Entry { client, addressed_to, server, source, .. } = entry;
        let connection =
            Connection { client, addressed_to: addressed_to.ip(), server: server.ip(), source, lane: lane_of(&entry) };
        let is_to_node = connection.lane.is_none() && own_addresses.contains(&connection.server);
        plan.misfit(connection, moved).filter(|_| !is_to_node)
    })
}

/// Without the table, these would leave with a pod's own address, or with the egress address.
pub fn end_all(announcer: &Announcer) -> Result<()> {
    end_misfits(announcer, |entry| lane_of(&entry).map(|_| Misfit::Moved))
}

fn end_misfits(announcer: &Announcer, misfit: impl Fn(Entry) -> Option<Misfit>) -> Result<()> {
    let moved = RefCell::new(Vec::new());
    let must_go = |entry: Entry| {
        let Some(misfit) = misfit(entry) else { return false };
        match misfit {
            Misfit::Moved => moved.borrow_mut().push(entry),
            Misfit::Refused | Misfit::Exposed => nudge(entry),
        }
        misfit != Misfit::Exposed
    };
    let mut conntrack = Conntrack::open()?;
    for family in packet_path::families() {
        conntrack.delete_where(family, announcer, must_go)?;
        moved.take().into_iter().for_each(nudge);
    }
    Ok(())
}

/// A pod of this node that only waits for data would otherwise wait for ever.
fn nudge(entry: Entry) {
    let is_open = entry.protocol == Protocol::Tcp.number() && entry.stage == Stage::Assured;
    if is_open && entry.mark & egress_mark::FIELD != egress_mark::ANSWER {
        let client = SocketAddr::new(entry.client, entry.client_port);
        nodeweir_link::nudge(client, entry.addressed_to, egress_mark::ANSWER).unwrap_or_else(|error| debug!("{error}"));
    }
}

#[derive(Clone, Copy, Default)]
pub struct PortUsage {
    pub connections: u64,
    /// Each destination address, port and protocol has all of the address's ports to itself.
    pub of_busiest_destination: u64,
}

/// It walks all of conntrack.
pub fn port_usage(held: &BTreeSet<IpAddr>) -> Result<BTreeMap<IpAddr, PortUsage>> {
    let mut counts = HashMap::<(IpAddr, u8, SocketAddr), u64>::new();
    for family in packet_path::families().filter(|family| held.iter().any(|&address| family.has(address))) {
        Conntrack::open()?.for_each(family, |entry| {
            if lane_of(&entry).is_some() && held.contains(&entry.source) {
                *counts.entry((entry.source, entry.protocol, entry.server)).or_default() += 1;
            }
        })?;
    }
    let mut usages = BTreeMap::from_iter(held.iter().map(|&address| (address, PortUsage::default())));
    for ((address, ..), count) in counts {
        let usage = usages.entry(address).or_default();
        usage.connections += count;
        usage.of_busiest_destination = usage.of_busiest_destination.max(count);
    }
    Ok(usages)
}
