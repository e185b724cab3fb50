//! Admits TCP connections to the cache, looks after the silent ones, and frees their records.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use nodeweir_ebpf_common::fast_path::Tuple;
use nodeweir_ebpf_common::fast_path::connection::{
    CatchUpRequest, ConnectionRecord, Handle, IngressPath, MAX_CONNECTIONS,
};
use nodeweir_ebpf_common::fast_path::stream::{Sender, Snapshot, Stream};

use super::port_filter::PortFilter;
use super::tuples;
use crate::Error;
use crate::bpf::take_map;
use crate::conntrack::TcpConnection;

/// The pinned maps.
pub(super) const RECORDS: &str = "connections_v1";
pub(super) const HANDLES: &str = "handles_v1";

/// So that no pod can use up the records.
const CONNECTIONS_PER_POD: u32 = MAX_CONNECTIONS / 4;
/// A connection loses its record when the cache has forwarded none of its segments for this long.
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
    hits: u32,
    last_hit: Instant,
    /// What our own catch-up has shown conntrack. The record does not say so.
    told: Option<Snapshot>,
    /// It was given up before this sweep, so no CPU is still forwarding a segment.
    is_leaving: bool,
}

impl SweepState {
    fn new() -> Self {
        Self { seen: Snapshot::default(), hits: 0, last_hit: Instant::now(), told: None, is_leaving: false }
    }
}

/// Which connections a sweep acts on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sweep {
    /// Catches up on those that have fallen silent, and frees those that have ended or are unused.
    Routine,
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
        self.admitted.insert(slot, SweepState::new());
        *self.shares.entry(record.pod).or_default() += 1;
        record.ingresses.iter().try_for_each(|ingress| self.filter.add(&ingress.tuple))
    }

    /// `None` if there is no room, or if a connection with one of these tuples has a record.
    pub fn admit(&mut self, connection: &TcpConnection, pod: u32) -> Result<Option<Slot>, Error> {
        let ends = [connection.client, connection.server];
        let tuples = ends.map(|end| tuples::of_tcp(end.source, end.destination));
        let is_over_share = pod != 0 && self.shares.get(&pod).is_some_and(|&share| share >= CONNECTIONS_PER_POD);
        let is_full = self.len() >= MAX_CONNECTIONS as usize;
        if self.admission != Admission::Open
            || is_full
            || is_over_share
            || tuples.iter().any(|it| self.handles.get(it, 0).is_ok())
        {
            return Ok(None);
        }
        let slot = self.next_free_slot();
        let record = ConnectionRecord {
            serial: self.serial,
            stream: Stream::new(ends.map(|end| end.window_scale)),
            ingresses: tuples.map(|tuple| IngressPath { tuple, ..IngressPath::default() }),
            pod,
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
        if std::mem::replace(&mut watch.hits, record.stream.hits) != record.stream.hits {
            watch.last_hit = Instant::now();
        }
        let is_silent = std::mem::replace(&mut watch.seen, snapshot) == snapshot;
        let gives_up = sweep == Sweep::GiveUpAll || record.stream.is_given_up() || watch.last_hit.elapsed() > UNUSED;
        if gives_up || needs_catch_up && (is_silent || sweep == Sweep::CatchUpAll) {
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
