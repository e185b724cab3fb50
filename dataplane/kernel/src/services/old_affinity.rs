//! Carries over the affinity records of versions that had a rule for each endpoint.
//!
//! Their records are keys of a client and an id, which is a hash of the Service port and the endpoint.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nodeweir_model::Frontend;
use nodeweir_model::services::{Layout, PortPlan, ServiceRoute};
use sha2::{Digest, Sha256};

use super::scheduling::LONGEST_AFFINITY;
use super::sets::CLIENTS;
use crate::nft::{self, Batch, Data, Element, Field, Holds, Set, TableId, Value};
use crate::{Error, Nftables};

const RECORDS: Set = Set::new("affinity", &[Field::Source, Field::constant(0), Field::constant(0)], Holds::Records);

type Id = [u8; 8];

/// Call before the load that deletes the old set, with the routes in that load's order, which decides ports' numbers.
///
/// The new records get a commit of their own. Until a commit has ended, a rule that renews a record overlooks those
/// that the commit adds, and would put another in front of the client's own.
pub fn carry_over<'a>(
    nftables: &Nftables,
    table: TableId,
    routes: impl Iterator<Item = (Frontend, &'a ServiceRoute)>,
) -> Result<(), Error> {
    let old = read(nftables, table)?;
    if old.is_empty() {
        return Ok(());
    }
    let mut layout = Layout::default();
    for (frontend, route) in routes {
        layout.update([(frontend, Some(route))]);
    }
    // A client may have records for several endpoints of a port, and keeps the one that it used last.
    let mut latest = HashMap::new();
    for (plan, port, tag, endpoint) in layout.sticky_members() {
        for &(client, left) in old.get(&id(plan, endpoint)).into_iter().flatten() {
            let kept = latest.entry((client, port)).or_insert((left, tag));
            *kept = (left, tag).max(*kept);
        }
    }
    let records = latest.into_iter().map(|((client, port), (left, tag))| Element {
        key: Value::from(client).number(port.0),
        data: Data::Record {
            value: Value::EMPTY.number(tag.0),
            timeout: Duration::from_secs(LONGEST_AFFINITY.into()),
            left,
        },
    });
    let mut batch = Batch::new(table);
    batch.add_set(&CLIENTS);
    // An earlier attempt may have come this far.
    batch.flush_set(CLIENTS.name);
    batch.add_elements(&CLIENTS, records);
    nftables.commit(batch)
}

/// Each record's client, and the time that it has left.
fn read(nftables: &Nftables, table: TableId) -> Result<HashMap<Id, Vec<(IpAddr, Duration)>>, Error> {
    let mut records = HashMap::<_, Vec<_>>::new();
    nftables.expiring_elements(table, &RECORDS, |key, left| {
        if let Some((client, id)) = key.split_last_chunk()
            && let Some(client) = nft::address(client)
        {
            records.entry(*id).or_default().push((client, left));
        }
    })?;
    Ok(records)
}

/// Two numbers, as the kernel holds them.
fn id(plan: &PortPlan, endpoint: SocketAddr) -> Id {
    let hash = Sha256::digest(format!("{} {}/{} {endpoint}", plan.service, plan.port, plan.protocol));
    [3, 2, 1, 0, 7, 6, 5, 4].map(|at| hash[at])
}
