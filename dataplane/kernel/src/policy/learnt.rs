//! The addresses that pods have learnt for domain names. The kernel expires them, and keeps them for the next agent.

use std::collections::BTreeMap;
use std::time::Instant;

use nodeweir_model::Digest;
use nodeweir_model::policy::{Expiries, Expiring, Record};

use super::{names, sets};
use crate::nft::Field::{self, Destination, Source};
use crate::nft::{Batch, Data, Element, Holds, Set, TableId, Value, address};
use crate::{Error, Nftables};

/// No rule reads this set. Each element is a client, a server and a hash of a name, and has the name as its note.
pub const RECORDS: Set = Set::new("learnt-v1", &[Source, Destination, Field::constant(0)], Holds::Expiring);

pub fn write(batch: &mut Batch, expiries: &Expiries) {
    // By set and then by key, since two names may have the same hash.
    let (mut sets, now) = (BTreeMap::<_, (_, BTreeMap<_, _>)>::new(), Instant::now());
    for (element, expires) in expiries {
        let (set, key, note) = match element {
            Expiring::Address { names, client, server } => (Some(names), Value::from(*client).ip(*server), None),
            Expiring::Record(Record { client, server, name }) => {
                (None, Value::from(*client).ip(*server).number(Digest::of(&name.as_str()).short()), Some(name.as_str()))
            }
        };
        let after = expires.and_then(|expires| expires.checked_duration_since(now));
        let data = after.map(|after| Data::Timeout { after, note: note.map(Into::into) });
        sets.entry(set.map(|set| set.id))
            .or_insert((set, BTreeMap::new()))
            .1
            .insert(key.as_bytes().to_vec(), (key, data));
    }
    for (set, elements) in sets.into_values() {
        let name = set.map(|set| names::set(set));
        let set = set.zip(name.as_deref()).map_or(RECORDS, |(set, name)| sets::of(set, name));
        // Before Linux 6.12, only a new element can have a new timeout.
        batch.delete_if_present(&set, &Vec::from_iter(elements.values().map(|(key, _)| *key)));
        batch.add_elements(&set, elements.into_values().filter_map(|(key, data)| Some(Element { key, data: data? })));
    }
}

pub fn read(nftables: &Nftables, table: TableId) -> Result<Vec<(Record, Instant)>, Error> {
    let record = |key: &[u8], name: &str| {
        let (addresses, _hash) = key.split_last_chunk::<4>()?;
        let (client, server) = addresses.split_at(addresses.len() / 2);
        Some(Record { client: address(client)?, server: address(server)?, name: name.parse().ok()? })
    };
    let mut found = Vec::new();
    nftables.noted_elements(table, &RECORDS, |key, left, name| {
        found.extend(record(key, name).zip(Instant::now().checked_add(left)));
    })?;
    Ok(found)
}
