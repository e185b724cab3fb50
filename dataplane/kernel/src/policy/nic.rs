//! The policy tables of one claimed NIC. They are in its pod's namespace, which they keep alive.

use std::collections::{BTreeSet, HashSet};

use nodeweir_link::tcp_sockets::{self, TcpEnds};
use nodeweir_link::{Namespace, packet_path};
use nodeweir_model::drops::FlowEvent;
use nodeweir_model::policy::{Direction, NicSubject, Planner, PolicyChanges, UpdateScope};
use nodeweir_model::{Family, PerFamily};

use super::place::{Place, nic_drops, nic_names};
use super::{PolicyTable, names, sets};
use crate::conntrack::{Conntrack, Reversed};
use crate::drops::DropLog;
use crate::nft::TableId;
use crate::{Error, Nftables};

pub struct NicTables {
    namespace: Namespace,
    /// It owns the tables, if they are locked.
    nftables: Nftables,
    link: u32,
    /// `None` until the first write, and after an error.
    tables: PerFamily<Option<PolicyTable>>,
    /// `None` if the kernel cannot log, or the pod has taken the group.
    log: Option<DropLog>,
}

impl NicTables {
    /// Changes nothing yet. `link` is the NIC's index in the pod.
    pub fn open(namespace: Namespace, link: u32) -> Result<Self, Error> {
        let nftables = inside(&namespace, Nftables::open)?;
        Ok(Self { namespace, nftables, link, tables: PerFamily::default(), log: None })
    }

    /// As [`Nftables::lock_tables`].
    pub fn lock(&self) {
        self.nftables.lock_tables();
    }

    fn table(&self, family: Family) -> TableId {
        TableId { family, name: nic_drops(self.link).table }
    }

    /// Whether this agent or an earlier one has written them.
    pub fn exist(&self) -> Result<bool, Error> {
        let [table, standby] = nic_names(self.link);
        Ok(self.nftables.has_table(table)? || self.nftables.has_table(standby)?)
    }

    /// The directions in which the kernel isolates the NIC now.
    pub fn isolated(&self) -> Result<BTreeSet<Direction>, Error> {
        let mut found = BTreeSet::new();
        for direction in Direction::ALL {
            self.nftables.elements(self.table(Family::V4), &sets::isolated(direction), |_, _| {
                found.insert(direction);
            })?;
        }
        Ok(found)
    }

    /// Pass in the changes of every plan, as for [`PolicyTable::update`].
    pub fn write(&mut self, planner: &Planner, subject: NicSubject, changes: &PolicyChanges) -> Result<(), Error> {
        let outcome = self.write_each(planner, subject, changes);
        if outcome.is_err() {
            // The other family's table may have missed these changes.
            self.tables = PerFamily::default();
        }
        outcome
    }

    fn write_each(&mut self, planner: &Planner, subject: NicSubject, changes: &PolicyChanges) -> Result<(), Error> {
        let is_loaded = self.tables[Family::V4].is_some();
        if !is_loaded && self.log.is_none() && self.nftables.can_log() {
            self.log = inside(&self.namespace, || DropLog::open(self.nftables.clone(), nic_drops(self.link))).ok();
        }
        // Conntrack starts with the first table, and would take whoever sends next on a connection for its client.
        let starts_tracking = !is_loaded && !self.exist()?;
        let adopted = starts_tracking.then(|| self.adopt_connections(&HashSet::new(), Reversed::Keep));
        for family in packet_path::families() {
            match &mut self.tables[family] {
                Some(table) => table.update(planner, changes, UpdateScope::All)?,
                unloaded => {
                    let place = Place::Nic { link: self.link, subject };
                    *unloaded = Some(PolicyTable::load_at(self.nftables.clone(), family, place, planner)?);
                }
            }
        }
        // Again, for those that have opened meanwhile. An error counts only now, so that it keeps no rule out.
        adopted.map_or(Ok(()), |adopted| self.adopt_connections(&adopted?, Reversed::Replace).map(drop))
    }

    /// Returns those that are not among the `known`.
    fn adopt_connections(&self, known: &HashSet<TcpEnds>, reversed: Reversed) -> Result<HashSet<TcpEnds>, Error> {
        let mut connections = self.namespace.run(tcp_sockets::connections)?;
        connections.retain(|it| !known.contains(it));
        inside(&self.namespace, Conntrack::open)?.adopt(&connections, reversed)?;
        Ok(connections.into_iter().collect())
    }

    /// Makes the next write a load if the pod has deleted or flushed a table.
    pub fn check(&mut self) {
        // The table of a NIC that no policy selects has no base chain to show a flush.
        let can_drop =
            |table| self.nftables.count_rules(table, &names::denial(Direction::Ingress)).is_ok_and(|it| it > 0);
        let is_whole = |table| self.nftables.is_whole(table) && can_drop(table);
        if !packet_path::families().all(|family| is_whole(self.table(family))) {
            self.tables = PerFamily::default();
        }
    }

    pub fn remove(self) -> Result<(), Error> {
        for family in packet_path::families() {
            for name in nic_names(self.link) {
                self.nftables.remove(family, name)?;
            }
        }
        Ok(())
    }

    /// As [`DropLog::read`].
    pub fn read_log(&mut self, limit: usize) -> Result<Vec<FlowEvent>, Error> {
        self.log.as_mut().map_or(Ok(Vec::new()), |log| log.read(limit))
    }

    /// The packets that have had no record in the last seconds, as a count that may start again from 0.
    pub fn unlogged(&self) -> Result<u64, Error> {
        let mut sum = 0;
        for family in packet_path::families() {
            let counts = nic_drops(self.link).counts(&self.nftables, family)?;
            sum += counts.iter().filter(|(counted, _)| counted.cause.is_none()).map(|(_, count)| count).sum::<u64>();
        }
        Ok(sum)
    }

    /// Packets dropped since the tables were last loaded.
    pub fn drops(&self, direction: Direction) -> Result<u64, Error> {
        packet_path::families().map(|it| self.nftables.counted(self.table(it), &names::denial(direction))).sum()
    }
}

fn inside<T>(namespace: &Namespace, open: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    namespace.run(|| Ok(open()))?
}
