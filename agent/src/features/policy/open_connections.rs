//! Finds out which learnt addresses still have connections. Those records outlast their expiry.

use std::collections::HashSet;
use std::time::Instant;

use nodeweir_kernel::Error;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_link::packet_path;
use nodeweir_model::policy::{Connection, Planner, SharedLearnt};
use nodeweir_model::{Digest, Family, Protocol};

/// Each look walks the conntrack table, so it rests for much longer than it works.
pub struct OpenConnections {
    rests_until: Instant,
}

impl Default for OpenConnections {
    fn default() -> Self {
        Self { rests_until: Instant::now() }
    }
}

impl OpenConnections {
    /// Returns whether it has looked, which it does not while it rests.
    pub fn look(&mut self, learnt: &SharedLearnt) -> Result<bool, Error> {
        let started = Instant::now();
        if started < self.rests_until {
            return Ok(false);
        }
        let mut in_use = HashSet::new();
        for family in packet_path::families() {
            Conntrack::open()?.for_each(family, |entry| {
                let pair = (entry.client, entry.server.ip());
                if learnt.lock().has(pair) {
                    in_use.insert(pair);
                }
            })?;
        }
        learnt.lock().in_use = in_use;
        self.rests_until = Instant::now() + 50 * started.elapsed();
        Ok(true)
    }
}

/// The set `learnt-v1` lost a record at its expiry. Its table marked each open connection instead, with one of the
/// labels 64 to 95, chosen by a hash of the policy's name. This gives those connections their records back.
pub fn adopt_labelled(planner: &mut Planner, family: Family) -> Result<(), Error> {
    let now = Instant::now();
    Conntrack::open()?.for_each(family, |entry| {
        let bits = (entry.labels >> 64) as u32;
        if let Some(protocol) = Protocol::from_number(entry.protocol).filter(|_| bits != 0) {
            let connection = Connection { client: entry.client, server: entry.server, protocol };
            planner.adopt(connection, |policy| bits & 1 << (Digest::of(policy).short() % 32) != 0, now);
        }
    })
}
