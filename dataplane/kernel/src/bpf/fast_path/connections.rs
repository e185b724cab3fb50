//! Admits TCP connections to the cache, looks after the silent ones, and frees their records.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use nodeweir_ebpf_common::fast_path::Tuple;
use nodeweir_ebpf_common::fast_path::connection::{
    Candidate, CatchUpRequest, ConnectionRecord, Handle, IngressPath, MAX_CONNECTIONS,
};
use nodeweir_ebpf_common::fast_path::stream::{Sender, Snapshot, Stream};
use nodeweir_ebpf_common::fast_path::topic::Topic;

use super::port_filter::PortFilter;
use super::topics;
use super::tuples::{self, CachedFlow};
use crate::Error;
use crate::bpf::take_map;
use crate::conntrack::TcpConnection;

/// The pinned maps.
pub(super) const RECORDS: &str = "connections_v1";
pub(super) const HANDLES: &str = "handles_v1";

/// So that no pod can use up the records.
const CONNECTIONS_PER_POD: u32 = MAX_CONNECTIONS / 4;
/// Connections that are not busy may take this many eighths of the records, and of a pod's share.
const EIGHTHS_FOR_POOLS: u32 = 7;
/// A connection loses its record when it has been silent for this long.
const UNUSED: Duration = Duration::from_secs(30);

/// The index of a connection's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(u16);

/// Whether the cache takes TCP connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Open,
    Suspended,
    /// For good.
    Closed,
}

pub(super) struct Connections {
    records: Array<MapData, ConnectionRecord>,
    handles: HashMap<MapData, Tuple, Handle>,
    lasting: Array<MapData, u32>,
    filter: PortFilter,
    admitted: BTreeMap<Slot, SweepState>,
    /// How many each pod has, by the index of its link.
    shares: BTreeMap<u32, u32>,
    /// That of the newest record. Its low bits are the slot.
    serial: u32,
    pub admission: Admission,
}

/// What the last sweep has seen of a connection.
struct SweepState {
    seen: Snapshot,
    /// When `seen` last changed.
    last_use: Instant,
    /// Its flows outlast their second.
    may_last: bool,
    /// Those of the routes to its ends.
    topics: [[Topic; 3]; 2],
    /// One of them has changed, so its next segment may come in on a link where no program sees it.
    may_have_moved: bool,
    /// What our own catch-up has shown conntrack. The record does not say so.
    told: Option<Snapshot>,
    /// It was given up before this sweep, so no CPU is still forwarding a segment.
    is_leaving: bool,
}

impl SweepState {
    fn new(record: &ConnectionRecord) -> Self {
        Self {
            seen: Snapshot::default(),
            last_use: Instant::now(),
            topics: record.ingresses.map(|ingress| topics::of_route_to(CachedFlow::of(ingress.tuple).source.ip())),
            may_last: false,
            may_have_moved: false,
            told: None,
            is_leaving: false,
        }
    }
}

/// Which connections a sweep acts on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sweep {
    /// Catches up on those that have fallen silent, and frees those that have ended or are unused. One that
    /// is at rest needs no catch-up for the `lifetime` of its flows, and its next use would pay for it.
    Routine {
        lifetime: Duration,
    },
    /// Also catches up on the busy ones.
    CatchUpAll,
    GiveUpAll,
}

impl Connections {
    /// Takes over the connections that an earlier agent has left in the pinned maps.
    pub fn open(object: &mut Ebpf) -> Result<Self, Error> {
        let mut this = Self {
            records: take_map(object, RECORDS)?,
            handles: take_map(object, HANDLES)?,
            lasting: take_map(object, "flow_lasting")?,
            filter: PortFilter::new(take_map(object, "flow_ports")?),
            admitted: BTreeMap::new(),
            shares: BTreeMap::new(),
            serial: 0,
            admission: Admission::Suspended,
        };
        let handles: Result<Vec<_>, _> = this.handles.iter().collect();
        for (_, handle) in handles.map_err(Error::bpf("list the fast path's connections"))? {
            this.serial = this.serial.max(handle.serial);
            if !this.admitted.contains_key(&Slot(handle.slot)) {
                this.watch(Slot(handle.slot), &this.record(Slot(handle.slot))?)?;
            }
        }
        Ok(this)
    }

    pub fn len(&self) -> usize {
        self.admitted.len()
    }

    fn record(&self, Slot(index): Slot) -> Result<ConnectionRecord, Error> {
        self.records.get(&index.into(), 0).map_err(Error::bpf("read a connection of the fast path"))
    }

    fn watch(&mut self, slot: Slot, record: &ConnectionRecord) -> Result<(), Error> {
        self.admitted.insert(slot, SweepState::new(record));
        *self.shares.entry(record.pod).or_default() += 1;
        record.ingresses.iter().try_for_each(|ingress| self.filter.add(&ingress.tuple))
    }

    pub fn has_room_for(&self, candidate: &Candidate) -> bool {
        let allowed = |all: u32| if candidate.is_busy == 0 { all / 8 * EIGHTHS_FOR_POOLS } else { all };
        let share = self.shares.get(&candidate.pod).copied().unwrap_or(0);
        self.admission == Admission::Open
            && self.len() < allowed(MAX_CONNECTIONS) as usize
            && (candidate.pod == 0 || share < allowed(CONNECTIONS_PER_POD))
    }

    /// `None` if there is no room, or if a connection with one of these tuples has a record.
    pub fn admit(&mut self, connection: &TcpConnection, candidate: &Candidate) -> Result<Option<Slot>, Error> {
        let ends = [connection.client, connection.server];
        let tuples = ends.map(|end| tuples::of_tcp(end.source, end.destination));
        if !self.has_room_for(candidate) || tuples.iter().any(|it| self.handles.get(it, 0).is_ok()) {
            return Ok(None);
        }
        let slot = self.next_free_slot();
        let record = ConnectionRecord {
            serial: self.serial,
            stream: Stream::new(ends.map(|end| end.window_scale)),
            ingresses: tuples.map(|tuple| IngressPath { tuple, ..IngressPath::default() }),
            pod: candidate.pod,
        };
        let failed = || Error::bpf("admit a connection to the fast path");
        self.records.set(slot.0.into(), record, 0).map_err(failed())?;
        self.watch(slot, &record)?;
        // If only one end gets its handle, the cache forwards nothing, and a sweep frees the record.
        for (tuple, sender) in tuples.into_iter().zip([Sender::Client, Sender::Server]) {
            self.handles.insert(tuple, Handle::new(record.serial, slot.0, sender), 0).map_err(failed())?;
        }
        Ok(Some(slot))
    }

    /// Lets the connection's flows outlast their second. Conntrack must report its deletion.
    pub fn let_last(&mut self, slot: Slot) -> Result<(), Error> {
        let serial = self.record(slot)?.serial;
        self.admitted.entry(slot).and_modify(|watch| watch.may_last = true);
        self.lasting.set(slot.0.into(), serial, 0).map_err(Error::bpf("let a connection of the fast path last"))
    }

    pub fn note_changes(&mut self, changed: &BTreeSet<Topic>) {
        for watch in self.admitted.values_mut() {
            watch.may_have_moved |= watch.topics.as_flattened().iter().any(|topic| changed.contains(topic));
        }
    }

    /// Slots are used in turn, so that a program which has just found a freed record is long done with it.
    fn next_free_slot(&mut self) -> Slot {
        loop {
            self.serial = self.serial.wrapping_add(1);
            let slot = Slot((self.serial % MAX_CONNECTIONS) as u16);
            if self.serial != 0 && !self.admitted.contains_key(&slot) {
                return slot;
            }
        }
    }

    /// `run` carries out a request. A failure for one connection does not hold up the others.
    pub fn sweep(
        &mut self,
        sweep: Sweep,
        mut run: impl FnMut(CatchUpRequest) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let slots = Vec::from_iter(self.admitted.keys().copied());
        let failures = slots.into_iter().filter_map(|slot| self.visit(slot, sweep, &mut run).err());
        failures.last().map_or(Ok(()), Err)
    }

    fn visit(
        &mut self,
        slot: Slot,
        sweep: Sweep,
        run: impl FnOnce(CatchUpRequest) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let record = self.record(slot)?;
        let Some(watch) = self.admitted.get_mut(&slot) else { return Ok(()) };
        let snapshot = record.stream.snapshot();
        let needs_catch_up = record.stream.is_ahead() && watch.told != Some(snapshot);
        if watch.is_leaving && !needs_catch_up && sweep != Sweep::CatchUpAll {
            return self.free(slot, &record);
        }
        let is_silent = std::mem::replace(&mut watch.seen, snapshot) == snapshot;
        if !is_silent {
            watch.last_use = Instant::now();
        }
        watch.may_have_moved &= needs_catch_up;
        let is_due = match sweep {
            Sweep::Routine { lifetime } => {
                let may_rest = watch.may_last && record.stream.is_at_rest() && watch.last_use.elapsed() < lifetime;
                is_silent && (watch.may_have_moved || !may_rest)
            }
            Sweep::CatchUpAll | Sweep::GiveUpAll => true,
        };
        let gives_up = sweep == Sweep::GiveUpAll || record.stream.is_given_up() || watch.last_use.elapsed() > UNUSED;
        if gives_up || needs_catch_up && is_due {
            run(if gives_up { slot.give_up_request() } else { slot.catch_up_request() })?;
            watch.told = Some(snapshot);
            watch.is_leaving = gives_up;
        }
        Ok(())
    }

    fn free(&mut self, slot: Slot, record: &ConnectionRecord) -> Result<(), Error> {
        for IngressPath { tuple, .. } in &record.ingresses {
            if self.handles.get(tuple, 0).is_ok_and(|handle| handle.serial == record.serial) {
                self.handles.remove(tuple).map_err(Error::bpf("free a connection of the fast path"))?;
            }
        }
        self.admitted.remove(&slot);
        self.shares.entry(record.pod).and_modify(|share| *share -= 1);
        if self.shares.get(&record.pod) == Some(&0) {
            self.shares.remove(&record.pod);
        }
        record.ingresses.iter().try_for_each(|ingress| self.filter.remove(&ingress.tuple))
    }
}

impl Slot {
    fn catch_up_request(self) -> CatchUpRequest {
        CatchUpRequest { slot: self.0.into(), gives_up: 0 }
    }

    pub(super) fn give_up_request(self) -> CatchUpRequest {
        CatchUpRequest { slot: self.0.into(), gives_up: 1 }
    }
}
