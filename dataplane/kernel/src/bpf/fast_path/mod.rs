//! The flow cache, and its maps.

mod candidates;
mod connections;
mod delivery;
mod port_filter;
mod programs;
mod sample;
mod settings;
mod topics;
mod tuples;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{fs, thread};

use aya::maps::{HashMap, MapData, PerCpuArray};
use nodeweir_ebpf_common::fast_path::connection::Candidate;
use nodeweir_ebpf_common::fast_path::topic::Topic;
pub use nodeweir_ebpf_common::fast_path::{Counts, MAX_FLOWS};
use nodeweir_ebpf_common::fast_path::{Flow, Pod, Tuple};
use nodeweir_model::Concern;

pub use self::candidates::Candidates;
pub use self::connections::Admission;
use self::connections::{Connections, HANDLES, RECORDS, Sweep};
pub use self::delivery::Delivery;
pub use self::programs::{Hooks, Programs};
use self::settings::SettingsMaps;
pub use self::settings::{Lifetimes, Segmentation, Tunnels};
pub use self::tuples::CachedFlow;
use super::take_map;
use crate::Error;
use crate::conntrack::{Conntrack, TcpConnection};
use crate::mutex::lock;

/// Long enough for a program that is running to end, and for a CPU to work off its backlog.
const SETTLING: Duration = Duration::from_millis(10);
/// A catch-up fails only while the backlog or the memory is full.
const MOST_SWEEPS: u32 = 100;

/// Each part has a lock of its own, so that [`invalidate`](Self::invalidate) never waits for the others. Whoever needs
/// both `connections` and `programs` takes them in that order.
pub struct FlowCache {
    pins: PathBuf,
    programs: Mutex<Programs>,
    settings: Mutex<SettingsMaps>,
    pods: Mutex<(HashMap<MapData, u32, Pod>, Pods)>,
    flows: HashMap<MapData, Tuple, Flow>,
    counts: PerCpuArray<MapData, Counts>,
    connections: Mutex<Connections>,
}

/// By the index of each pod's link.
type Pods = BTreeMap<u32, Delivery>;

/// While one exists, the cache forwards nothing.
pub struct Pause(Arc<FlowCache>);

impl FlowCache {
    /// The subdirectory of the bpffs that holds its pins.
    pub const PINS: &str = "fast-path";

    /// Tries the programs, and changes nothing.
    pub fn is_supported() -> Result<(), Error> {
        programs::load(None).map(drop)
    }

    /// Whether conntrack may still depend on the records of an agent that has not called [`close`](Self::close).
    pub fn is_left_open(bpf_dir: &Path) -> bool {
        bpf_dir.join(Self::PINS).join(HANDLES).exists()
    }

    pub fn load(bpf_dir: &Path, tunnel_port: u16) -> Result<(Self, Candidates), Error> {
        let pins = bpf_dir.join(Self::PINS);
        let mut object = programs::load(Some(&pins))?;
        let candidates = Candidates(take_map(&mut object, "flow_candidates")?);
        let this = Self {
            settings: Mutex::new(SettingsMaps::new(&mut object, tunnel_port)?),
            pods: Mutex::new((take_map(&mut object, "flow_pods")?, BTreeMap::new())),
            flows: take_map(&mut object, "flows")?,
            counts: take_map(&mut object, "flow_counts")?,
            connections: Mutex::new(Connections::open(&mut object)?),
            programs: Mutex::new(Programs::new(object, &pins)?),
            pins,
        };
        Ok((this, candidates))
    }

    pub fn programs(&self) -> MutexGuard<'_, Programs> {
        lock(&self.programs)
    }

    /// Sends every flow's next packet through the stack. No flow is learnt from a packet that is there now.
    pub fn invalidate(&self) -> Result<(), Error> {
        lock(&self.settings).end([Topic::EVERYTHING])
    }

    /// As [`invalidate`](Self::invalidate), for at least the flows that are concerned.
    pub fn end(&self, concerns: &[Concern]) -> Result<(), Error> {
        if concerns.is_empty() {
            return Ok(());
        }
        lock(&self.settings).end(concerns.iter().copied().flat_map(topics::of))
    }

    /// Says that every change before `checked` has ended its flows. For a moment, flows then outlast their second.
    pub fn vouch(&self, checked: Instant, lifetimes: Lifetimes) -> Result<(), Error> {
        let now = self.programs().ticks()?;
        lock(&self.settings).vouch(now, checked, lifetimes)
    }

    /// How long a new TCP flow would stay.
    pub fn tcp_lifetime(&self) -> Result<Duration, Error> {
        let now = self.programs().ticks()?;
        Ok(lock(&self.settings).tcp_lifetime(now))
    }

    /// Stops the cache, and brings conntrack up to date. Call it before a link loses the forwarding program, since
    /// conntrack could not judge the segments that then arrive there.
    pub fn pause(self: &Arc<Self>) -> Result<Pause, Error> {
        lock(&self.settings).pauses += 1;
        let pause = Pause(self.clone());
        self.invalidate()?;
        if self.connections() != 0 {
            thread::sleep(SETTLING);
            self.sweep(Sweep::CatchUpAll)?;
            thread::sleep(SETTLING);
        }
        Ok(pause)
    }

    pub fn set_tunnels(&self, tunnels: &Tunnels) -> Result<(), Error> {
        lock(&self.settings).set_tunnels(tunnels)
    }

    /// `None` for a link that is no pod's, or no longer.
    pub fn set_pod(&self, link: u32, delivery: Option<Delivery>) -> Result<(), Error> {
        let (map, written) = &mut *lock(&self.pods);
        if written.get(&link).copied() == delivery {
            return Ok(());
        }
        let Some(delivery) = delivery else {
            written.remove(&link);
            return map.remove(&link).map_err(Error::bpf("remove a pod from the fast path"));
        };
        let pod = Pod { skips_queue: (delivery == Delivery::Direct).into(), ..Pod::default() };
        map.insert(link, pod, 0).map_err(Error::bpf("add a pod to the fast path"))?;
        written.insert(link, delivery);
        self.end(&[Concern::Link(link)])
    }

    /// Lets the cache carry the candidate's connection, if that is established and there is room.
    pub fn admit(&self, candidate: &Candidate, conntrack: &mut Conntrack) -> Result<(), Error> {
        if !lock(&self.connections).has_room_for(candidate) {
            return Ok(());
        }
        let CachedFlow { source, destination, .. } = CachedFlow::of(candidate.tuple);
        let Some(connection) = conntrack.tcp_connection(source, destination)?.filter(|it| it.is_established) else {
            return Ok(());
        };
        let connections = &mut *lock(&self.connections);
        let Some(slot) = connections.admit(&connection, candidate)? else { return Ok(()) };
        // The programs see a connection's end only from now on. Another may have taken its ports, with other scales.
        let is_same = |it: TcpConnection| TcpConnection { time_left: connection.time_left, ..it } == connection;
        if !conntrack.tcp_connection(source, destination).is_ok_and(|current| current.is_some_and(is_same)) {
            return self.programs().send_request(slot.give_up_request());
        }
        // A firewall can give a connection time-outs of its own, which cached packets would not restart.
        if connection.time_left > 2 * Lifetimes::LONGEST.tcp && conntrack.reports_deletion(&connection)? {
            connections.let_last(slot)?;
        }
        Ok(())
    }

    /// Brings conntrack up to date on the connections that have been silent since the last call, and frees the records
    /// of those that have ended.
    pub fn sweep_connections(&self) -> Result<(), Error> {
        let lifetime = self.tcp_lifetime()?;
        let changed = lock(&self.settings).take_changed();
        lock(&self.connections).note_changes(&changed);
        self.sweep(Sweep::Routine { lifetime })
    }

    /// Unless it is open, the cache also gives up the connections that it has.
    pub fn set_admission(&self, wanted: Admission) -> Result<(), Error> {
        let mut connections = lock(&self.connections);
        if connections.admission != Admission::Closed {
            connections.admission = wanted;
        }
        drop(connections);
        if wanted == Admission::Open { Ok(()) } else { self.sweep(Sweep::GiveUpAll) }
    }

    /// Hands all TCP connections back to conntrack for good, so that none depends on the programs or the pins.
    pub fn close(&self) -> Result<(), Error> {
        lock(&self.connections).admission = Admission::Closed;
        let mut outcome = Ok(());
        for _ in 0..MOST_SWEEPS {
            if self.connections() == 0 {
                let unpinned = [HANDLES, RECORDS].iter().try_for_each(|name| fs::remove_file(self.pins.join(name)));
                return unpinned.map_err(Error::bpf("unpin the fast path's connections"));
            }
            outcome = self.sweep(Sweep::GiveUpAll);
            thread::sleep(SETTLING);
        }
        outcome.and(Err(Error::bpf("hand the fast path's connections back to conntrack")("some are still cached")))
    }

    fn sweep(&self, sweep: Sweep) -> Result<(), Error> {
        lock(&self.connections).sweep(sweep, |request| self.programs().send_request(request))
    }

    /// How many TCP connections are admitted.
    pub fn connections(&self) -> usize {
        lock(&self.connections).len()
    }

    pub fn counts(&self) -> Result<Counts, Error> {
        let cpus = self.counts.get(&0, 0).map_err(Error::bpf("read the fast path's counters"))?;
        Ok(Counts { hits: cpus.iter().map(|it| it.hits).sum(), misses: cpus.iter().map(|it| it.misses).sum() })
    }

    /// The flows whose next packet the cache would forward.
    pub fn flows(&self) -> Result<Vec<CachedFlow>, Error> {
        let is_valid = self.validity()?;
        // The walk starts again whenever the kernel evicts the current key, hence the bound.
        let entries = self.flows.iter().take(MAX_FLOWS as usize).flatten();
        Ok(entries.filter(|(_, flow)| is_valid(flow)).map(|(tuple, _)| CachedFlow::of(tuple)).collect())
    }

    /// The number of [`flows`](Self::flows), at a cost that does not grow with the map.
    pub fn estimate_flows(&self) -> Result<u64, Error> {
        sample::estimate(&self.flows, self.validity()?).map_err(Error::bpf("count the fast path's flows"))
    }

    fn validity(&self) -> Result<impl Fn(&Flow) -> bool + use<>, Error> {
        let now = self.programs().ticks()?;
        let holds = lock(&self.settings).judge(now);
        Ok(move |flow: &Flow| holds(&flow.term))
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        lock(&self.0.settings).pauses -= 1;
        // If this fails, the next invalidation ends the pause.
        let _ = self.0.invalidate();
    }
}
