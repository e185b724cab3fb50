//! Tells the programs which of their entries still hold.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use aya::Ebpf;
use aya::maps::{Array, MapData};
use nix::time::ClockId;
use nodeweir_ebpf_common::fast_path::term::Term;
use nodeweir_ebpf_common::fast_path::topic::Topic;
use nodeweir_ebpf_common::fast_path::{Extensions, Settings};
use nodeweir_link::packet_path::FAST_PATH_MARK;
use nodeweir_model::pod_network::tunnel;
use nodeweir_model::{Family, PerFamily};

use crate::Error;
use crate::bpf::take_map;

/// After this, an entry holds only while the agent vouches for it. Without it, every firewall judges a flow this often.
const LIFETIME: Duration = Duration::from_secs(1);
/// How long the agent's word counts.
const VOUCHED_FOR: Duration = Duration::from_millis(1500);
/// Only the tunnel's device makes the kernel check that a neighbour still answers.
const PEER_LIFETIME: Duration = Duration::from_secs(15);

const HAS_NETWORK_ID: u32 = 0x0800_0000;

/// How long a flow may stay in the cache while the agent vouches for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetimes {
    pub tcp: Duration,
    pub udp: Duration,
}

impl Lifetimes {
    pub const LONGEST: Self = Self { tcp: Duration::from_secs(100), udp: Duration::from_secs(2) };
}

/// What the programs need to do the work of the tunnels' devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnels {
    /// The index of each one's link.
    pub links: PerFamily<Option<u32>>,
    /// The lower of their MTUs.
    pub mtu: u32,
    pub local_ports: RangeInclusive<u16>,
    pub segmentation: Segmentation,
}

/// Who cuts a tunnel's offloaded packets into datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segmentation {
    EveryUplink,
    Kernel,
}

pub(super) struct SettingsMaps {
    settings: Array<MapData, Settings>,
    changes: Array<MapData, u32>,
    values: Settings,
    tunnels: Option<Tunnels>,
    /// While there are any, no entry holds.
    pub pauses: u32,
    /// What `changes` holds.
    last_changes: Vec<u32>,
    /// The topics that have changed since [`take_changed`](Self::take_changed).
    changed: BTreeSet<Topic>,
    tick: Duration,
}

impl SettingsMaps {
    pub fn new(object: &mut Ebpf, tunnel_port: u16) -> Result<Self, Error> {
        let tick = ClockId::CLOCK_MONOTONIC_COARSE.res().map_err(Error::bpf("read the length of the kernel's tick"))?;
        let mut this = Self {
            settings: take_map(object, "flow_settings")?,
            changes: take_map(object, "flow_changes")?,
            values: Settings::default(),
            tunnels: None,
            pauses: 0,
            last_changes: vec![0; Topic::COUNT as usize],
            changed: BTreeSet::new(),
            tick: tick.into(),
        };
        this.values = Settings {
            lifetime: this.ticks(LIFETIME),
            mark: FAST_PATH_MARK,
            tunnel_port: tunnel_port.into(),
            vxlan_header: [HAS_NETWORK_ID.to_be(), (tunnel::NETWORK_ID << 8).to_be()],
            ..Settings::default()
        };
        this.write().map(|()| this)
    }

    fn ticks(&self, time: Duration) -> u32 {
        time.div_duration_f64(self.tick).round() as u32
    }

    fn write(&mut self) -> Result<(), Error> {
        let paused = Settings { lifetime: 0, vouched_for: 0, ..self.values };
        let values = if self.pauses == 0 { self.values } else { paused };
        self.settings.set(0, values, 0).map_err(Error::bpf("write the fast path's settings"))
    }

    pub fn set_tunnels(&mut self, tunnels: &Tunnels) -> Result<(), Error> {
        if self.tunnels.as_ref() == Some(tunnels) {
            return Ok(());
        }
        self.values.tunnels = Family::ALL.map(|family| tunnels.links[family].unwrap_or(0));
        self.values.tunnel_mtu = tunnels.mtu;
        self.values.local_ports = [*tunnels.local_ports.start(), *tunnels.local_ports.end()].map(u32::from);
        self.values.uplinks_segment_tunnels = (tunnels.segmentation == Segmentation::EveryUplink).into();
        self.end([Topic::EVERYTHING]).map(|()| self.tunnels = Some(tunnels.clone()))
    }

    /// Ends the entries that have any of these topics, and those that are being learnt.
    pub fn end(&mut self, topics: impl IntoIterator<Item = Topic>) -> Result<(), Error> {
        let generation = self.values.generation.wrapping_add(1);
        // The programs look at the topics only once they see the new generation, so that comes last.
        for topic in topics {
            self.changes.set(topic.0.into(), generation, 0).map_err(Error::bpf("end flows of the fast path"))?;
            self.last_changes[usize::from(topic.0)] = generation;
            self.changed.insert(topic);
        }
        self.values.generation = generation;
        self.write()
    }

    pub fn take_changed(&mut self) -> BTreeSet<Topic> {
        std::mem::take(&mut self.changed)
    }

    /// `now` is the programs' clock.
    pub fn vouch(&mut self, now: u32, checked: Instant, lifetimes: Lifetimes) -> Result<(), Error> {
        // An entry must not come back to life, since the changes since the last word may not have been read yet.
        if !self.values.is_vouched(now.into()) {
            self.end([Topic::EVERYTHING])?;
        }
        let extension = |lifetime: Duration| self.ticks(lifetime.saturating_sub(LIFETIME));
        self.values = Settings {
            vouched_at: now.wrapping_sub(self.ticks(checked.elapsed())),
            vouched_for: self.ticks(VOUCHED_FOR),
            extensions: Extensions {
                tcp: extension(lifetimes.tcp),
                udp: extension(lifetimes.udp),
                peer: extension(lifetimes.tcp.min(PEER_LIFETIME)),
            },
            ..self.values
        };
        self.write()
    }

    /// How long a new TCP flow would hold. `now` is the programs' clock.
    pub fn tcp_lifetime(&self, now: u32) -> Duration {
        let extension = if self.values.is_vouched(now.into()) { self.values.extensions.tcp } else { 0 };
        LIFETIME + self.tick * extension
    }

    /// Judges terms as the programs do. `now` is their clock.
    pub fn judge(&self, now: u32) -> impl Fn(&Term) -> bool + use<> {
        let values = self.values;
        let last_changes = self.last_changes.clone();
        move |term| {
            // We have only the clock's low bits.
            let age = now.wrapping_sub(term.expires as u32) as i32;
            term.expires != 0
                && term.has_time_left(term.expires.wrapping_add_signed(age.into()), &values)
                && term.is_untouched(|topic| last_changes[usize::from(topic.0)])
        }
    }
}
