//! The addresses that pods have learnt for domain names. The kernel expires them, and keeps them for the next agent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nodeweir_model::Digest;
use nodeweir_model::policy::{Expiries, Expiring, Record};

use super::{names, sets};
use crate::nft::Field::{self, Destination, Source};
use crate::nft::{Batch, Data, Element, Holds, Set, TableId, Value, address};
use crate::{Error, Nftables};

/// No rule reads this set. Each element is a client, a server and a hash of a name, and has the name as its note. Its
/// timeout ends [`RETENTION`] after the record's expiry, since open connections still need the record.
pub const RECORDS: Set = Set::new("learnt-v2", &[Source, Destination, Field::constant(0)], Holds::Expiring);
const RETENTION: Duration = Duration::from_hours(1000 * 24);
/// The first release's set, whose timeouts end at the expiry. It is only read.
pub const RECORDS_V1: Set = Set { name: "learnt-v1", ..RECORDS };

/// Names only ever allow, so an open connection notices only that its pair leaves the set of open connections.
pub fn write(batch: &mut Batch, expiries: &Expiries) {
    let now = Instant::now();
    let mut addresses = BTreeMap::new();
    // By key, since two names may have the same hash.
    let mut records = BTreeMap::new();
    for (element, expires) in expiries {
        let left = expires.map(|expires| expires.saturating_duration_since(now));
        match element {
            Expiring::Address { names, client, server } => {
                let (_, pairs) = addresses.entry(names.id).or_insert((names, Vec::new()));
                pairs.push((Value::from(*client).ip(*server), left));
            }
            Expiring::Record(Record { client, server, name }) => {
                let key = Value::from(*client).ip(*server).number(Digest::of(&name.as_str()).short());
                let data = left.map(|left| Data::Timeout { after: left + RETENTION, note: Some(name.as_str().into()) });
                records.insert(key.as_bytes().to_vec(), (key, data));
            }
        }
    }
    renew(batch, &RECORDS, records.into_values().collect());
    for (set, pairs) in addresses.into_values() {
        // The kernel takes a timeout of no whole millisecond for none.
        let timeout = |after: Duration| (after.as_millis() > 0).then_some(Data::Timeout { after, note: None });
        let unexpired = pairs.iter().map(|&(key, left)| (key, left.and_then(timeout)));
        renew(batch, &sets::of(set, &names::set(set)), unexpired.collect());

        let name = names::open_connections(set);
        let forgotten: Vec<Value> = pairs.iter().filter(|(_, left)| left.is_none()).map(|&(key, _)| key).collect();
        let held = pairs.iter().filter(|(_, left)| left.is_some()).map(|&(key, _)| Element::key(key));
        batch.delete_if_present(&sets::open_connections(&name), &forgotten);
        batch.harmless(|batch| batch.add_elements(&sets::open_connections(&name), held));
    }
}

/// Before Linux 6.12, only a new element can have a new timeout.
fn renew(batch: &mut Batch, set: &Set, elements: Vec<(Value, Option<Data>)>) {
    batch.harmless(|batch| {
        batch.delete_if_present(set, &Vec::from_iter(elements.iter().map(|(key, _)| *key)));
        batch.add_elements(set, elements.into_iter().filter_map(|(key, data)| Some(Element { key, data: data? })));
    });
}

pub fn read(nftables: &Nftables, table: TableId) -> Result<Vec<(Record, Instant)>, Error> {
    let record = |key: &[u8], name: &str| {
        let (addresses, _hash) = key.split_last_chunk::<4>()?;
        let (client, server) = addresses.split_at(addresses.len() / 2);
        Some(Record { client: address(client)?, server: address(server)?, name: name.parse().ok()? })
    };
    let mut found = Vec::new();
    for (set, retention) in [(RECORDS_V1, Duration::ZERO), (RECORDS, RETENTION)] {
        nftables.noted_elements(table, &set, |key, left, name| {
            let expires = Instant::now().checked_add(left.saturating_sub(retention));
            if let Some(record) = record(key, name)
                && let Some(expires) = expires
            {
                found.push((record, expires));
            }
        })?;
    }
    Ok(found)
}
