//! The flow cache, and its maps.

mod programs;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use nix::time::ClockId;
pub use nodeweir_ebpf_common::fast_path::{Counts, MAX_FLOWS};
use nodeweir_ebpf_common::fast_path::{Flow, MAX_RESETS, Pod, Settings, Tuple};
use nodeweir_link::packet_path::FAST_PATH_MARK;
use nodeweir_model::pod_network::tunnel;
use nodeweir_model::{Family, PerFamily};

pub use self::programs::{Hooks, Programs};
use super::take_map;
use crate::Error;
use crate::mutex::lock;

/// After this, a flow's next packet takes the stack. That renews its conntrack entry, and every firewall judges it.
const LIFETIME: Duration = Duration::from_secs(1);

const HAS_NETWORK_ID: u32 = 0x0800_0000;

/// Each part has a lock of its own, so that [`invalidate`](Self::invalidate) never waits for the others.
pub struct FlowCache {
    programs: Mutex<Programs>,
    settings: Mutex<(Array<MapData, Settings>, Settings)>,
    pods: Mutex<(HashMap<MapData, u32, Pod>, Pods)>,
    flows: HashMap<MapData, Tuple, Flow>,
    counts: PerCpuArray<MapData, Counts>,
    /// With the keys that it had at the last look.
    resets: Mutex<(HashMap<MapData, Tuple, u32>, Tuples)>,
}

type Tuples = Vec<Tuple>;

/// By the index of each pod's link.
pub type Pods = BTreeMap<u32, Delivery>;

/// How cached packets get into a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Direct,
    /// Through the queue of its link, where a bandwidth limit is.
    Queued,
}

/// One direction of a connection, as its packets arrive on the node.
pub struct CachedFlow {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl FlowCache {
    /// Its folder among the pins.
    pub const PINS: &str = "fast-path";

    /// Tries the programs, and changes nothing.
    pub fn is_supported() -> Result<(), Error> {
        programs::load().map(drop)
    }

    pub fn load(pins: &Path, tunnel_port: u16) -> Result<Self, Error> {
        let mut object = programs::load()?;
        let tick = ClockId::CLOCK_MONOTONIC_COARSE.res().map_err(Error::bpf("read the length of the kernel's tick"))?;
        let settings = Settings {
            generation: 0,
            lifetime: LIFETIME.div_duration_f32(tick.into()).round() as u32,
            mark: FAST_PATH_MARK,
            tunnel_port: tunnel_port.into(),
            vxlan_header: [HAS_NETWORK_ID.to_be(), (tunnel::NETWORK_ID << 8).to_be()],
            tunnels: [0; 2],
        };
        let this = Self {
            settings: Mutex::new((take_map(&mut object, "flow_settings")?, settings)),
            pods: Mutex::new((take_map(&mut object, "flow_pods")?, BTreeMap::new())),
            flows: take_map(&mut object, "flows")?,
            counts: take_map(&mut object, "flow_counts")?,
            resets: Mutex::new((take_map(&mut object, "flow_resets")?, Vec::new())),
            programs: Mutex::new(Programs::new(object, &pins.join(Self::PINS))?),
        };
        this.invalidate().map(|()| this)
    }

    pub fn programs(&self) -> MutexGuard<'_, Programs> {
        lock(&self.programs)
    }

    /// Sends every flow's next packet through the stack. A packet that is in the stack now teaches nothing.
    pub fn invalidate(&self) -> Result<(), Error> {
        let (map, settings) = &mut *lock(&self.settings);
        settings.generation = settings.generation.wrapping_add(1);
        map.set(0, *settings, 0).map_err(Error::bpf("invalidate the fast path's flows"))
    }

    /// Takes the index of each tunnel's link.
    pub fn set_tunnels(&self, tunnels: PerFamily<Option<u32>>) -> Result<(), Error> {
        let tunnels = Family::ALL.map(|family| tunnels[family].unwrap_or(0));
        let old = std::mem::replace(&mut lock(&self.settings).1.tunnels, tunnels);
        if old == tunnels { Ok(()) } else { self.invalidate() }
    }

    pub fn set_pods(&self, wanted: &Pods) -> Result<(), Error> {
        let (map, written) = &mut *lock(&self.pods);
        for (link, _) in written.extract_if(.., |link, _| !wanted.contains_key(link)) {
            map.remove(&link).map_err(Error::bpf("remove a pod from the fast path"))?;
        }
        for (&link, &delivery) in wanted {
            if written.get(&link) != Some(&delivery) {
                let pod = Pod { skips_queue: (delivery == Delivery::Direct).into(), ..Pod::default() };
                map.insert(link, pod, 0).map_err(Error::bpf("add a pod to the fast path"))?;
                written.insert(link, delivery);
                self.invalidate()?;
            }
        }
        Ok(())
    }

    pub fn counts(&self) -> Result<Counts, Error> {
        let cpus = self.counts.get(&0, 0).map_err(Error::bpf("read the fast path's counters"))?;
        Ok(Counts { hits: cpus.iter().map(|it| it.hits).sum(), misses: cpus.iter().map(|it| it.misses).sum() })
    }

    /// The flows whose next packet the cache would forward.
    pub fn flows(&self) -> Result<Vec<CachedFlow>, Error> {
        let (now, generation) = (self.programs().ticks()?, lock(&self.settings).1.generation);
        let is_valid = |flow: &Flow| {
            flow.generation == generation && flow.expires != 0 && (flow.expires as u32).wrapping_sub(now) as i32 > 0
        };
        // The walk starts again whenever the kernel evicts the current key, hence the bound.
        let entries = self.flows.iter().take(MAX_FLOWS as usize).flatten();
        Ok(entries.filter(|(_, flow)| is_valid(flow)).map(|(tuple, _)| CachedFlow::of(tuple)).collect())
    }

    /// A flow of each connection that had been reset by the time of the last call, and has been silent since.
    pub fn take_resets(&self) -> Vec<CachedFlow> {
        let (map, earlier) = &mut *lock(&self.resets);
        earlier.iter().for_each(|tuple| _ = map.remove(tuple));
        let mut due = std::mem::replace(earlier, map.keys().take(MAX_RESETS as usize).flatten().collect());
        // A reset ends the flow of its answers. If that is back, the reset was refused or its ports are in use again.
        due.retain(|tuple| !self.flows.get(tuple, 0).is_ok_and(|flow| flow.expires != 0));
        due.into_iter().map(CachedFlow::of).collect()
    }
}

impl CachedFlow {
    fn of(Tuple { source, destination, ports, ether_type, protocol }: Tuple) -> Self {
        let end = |words: [u32; 4], port: u32| {
            let ip: IpAddr = match i32::from(u16::from_be(ether_type)) {
                libc::ETH_P_IP => words[0].to_ne_bytes().into(),
                _ => {
                    Ipv6Addr::from_bits(words.iter().fold(0, |bits, &word| bits << 32 | u128::from(u32::from_be(word))))
                        .into()
                }
            };
            SocketAddr::new(ip, port as u16)
        };
        let ports = u32::from_be(ports);
        Self { protocol: protocol as u8, source: end(source, ports >> 16), destination: end(destination, ports) }
    }
}
