//! Which sets of one family's table hold what each pod has learnt, and what a record changes in them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::{Learnt, Record, Set};
use crate::Family;

/// An element that has an expiry.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expiring {
    /// Lets `client` open connections to `server` under a rule with these `names`.
    Address { names: Arc<Set>, client: IpAddr, server: IpAddr },
    /// Tells the next agent what has been learnt.
    Record(Record),
}

/// Each element with its new expiry, which may have passed, or with `None` if it must go.
pub type Expiries = HashMap<Expiring, Option<Instant>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameSets {
    pub(super) family: Family,
    pub(super) by_client: HashMap<IpAddr, Vec<Arc<Set>>>,
}

impl NameSets {
    /// Pass in the records that have changed, or gone.
    pub fn expiries(&self, learnt: &Learnt, records: &[Record]) -> Expiries {
        records.iter().flat_map(|record| self.of_record(learnt, record, &[])).collect()
    }

    pub(super) fn of_client(&self, client: IpAddr) -> &[Arc<Set>] {
        self.by_client.get(&client).map_or(&[], Vec::as_slice)
    }

    /// All that follows from one record. `earlier` has the sets that may still hold its address.
    pub(super) fn of_record(&self, learnt: &Learnt, record: &Record, earlier: &[Arc<Set>]) -> Expiries {
        let &Record { client, server, ref name } = record;
        if !self.family.has(client) {
            return Expiries::new();
        }
        let present = self.of_client(client);
        let address = |names: &Arc<Set>| {
            let patterns = names.patterns().filter(|patterns| patterns.matches(name))?;
            let latest = learnt.latest(client, server, patterns).filter(|_| present.contains(names));
            Some((Expiring::Address { names: names.clone(), client, server }, latest.map(|(_, expires)| expires)))
        };
        let addresses = present.iter().chain(earlier).filter_map(address);
        addresses.chain([(Expiring::Record(record.clone()), learnt.expiry(record))]).collect()
    }
}
