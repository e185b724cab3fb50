//! The program that marks DNS packets for the cache.

use std::net::IpAddr;
use std::path::Path;

use aya::Ebpf;
use aya::maps::{Array, MapData, PerCpuArray};
use aya::programs::TcAttachType::Ingress;
use aya::programs::{TestRun, TestRunOptions};
use nodeweir_ebpf_common::{Queries, Steering};
use nodeweir_model::Family;

use super::hook::{AttachPoint, LinkPins, loaded};
use super::{Hook, Logging, take_map, words};
use crate::Error;

const PROGRAM: &str = "nodeweir_dns";

/// Readable when the program has logged; `flush` passes the lines to the `log` crate.
pub type ProgramLog = aya_log::EbpfLogger<&'static dyn log::Log>;

pub struct DnsProgram {
    object: Ebpf,
    links: LinkPins,
    steering: Array<MapData, Steering>,
    queries: PerCpuArray<MapData, Queries>,
}

impl DnsProgram {
    /// The subdirectory of the bpffs that holds its pins.
    pub const PINS: &str = "dns";

    pub fn load(pins: &Path, logging: Logging) -> Result<(Self, Option<ProgramLog>), Error> {
        let directory = pins.join(Self::PINS);
        let mut object =
            super::load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/dns")), &directory, logging)?;
        loaded(&mut object, PROGRAM)?;
        let log = match logging {
            Logging::On => Some(ProgramLog::init(&mut object).map_err(Error::bpf("read the eBPF log"))?),
            Logging::Off => None,
        };
        let links = LinkPins::open(directory.join("links"))?;
        let steering = take_map(&mut object, "steering_v1")?;
        let queries = take_map(&mut object, "queries_v1")?;
        Ok((Self { object, links, steering, queries }, log))
    }

    pub fn attach(&mut self, hook: Hook, index: u32, name: &str) -> Result<(), Error> {
        hook.attach(loaded(&mut self.object, PROGRAM)?, name, AttachPoint::First(Ingress), &self.links.of(index))
    }

    pub fn retain(&self, wanted: impl Fn(u32) -> bool) -> Result<(), Error> {
        self.links.retain(wanted)
    }

    pub fn unpin(&self, index: u32) -> Result<(), Error> {
        self.links.remove(index)
    }

    /// For [`Hook::Clsact`], which has no pin to remove.
    pub fn detach(name: &str) {
        Hook::detach(name, AttachPoint::First(Ingress));
    }

    /// `addresses` are those of the cluster DNS and of the cache. If the cache's is unchanged, its health is kept.
    pub fn steer(&mut self, family: Family, addresses: Option<(IpAddr, IpAddr)>, mark: u32) -> Result<(), Error> {
        let (cluster_dns, cache) = addresses.map(|(dns, cache)| (words(dns), words(cache))).unwrap_or_default();
        self.edit(family, |old| {
            let cache_answers = if old.cache == cache { old.cache_answers } else { 0 };
            Steering { cluster_dns, cache, mark, cache_answers }
        })
    }

    pub fn set_cache_answers(&mut self, family: Family, answers: bool) -> Result<(), Error> {
        self.edit(family, |old| Steering { cache_answers: answers.into(), ..old })
    }

    pub fn cache_answers(&self, family: Family) -> bool {
        self.steering.get(&(family as u32), 0).is_ok_and(|steering| steering.cache_answers != 0)
    }

    /// Whether the program takes this to be the address of the cluster DNS.
    pub fn steers(&self, address: IpAddr) -> bool {
        let steering = self.steering.get(&(Family::of(address) as u32), 0);
        !address.is_unspecified() && steering.is_ok_and(|steering| steering.cluster_dns == words(address))
    }

    fn edit(&mut self, family: Family, change: impl FnOnce(Steering) -> Steering) -> Result<(), Error> {
        let outcome =
            self.steering.get(&(family as u32), 0).and_then(|old| self.steering.set(family as u32, change(old), 0));
        outcome.map_err(Error::bpf("write the DNS program's settings"))
    }

    /// The number of queries sent to the cache, and the number sent to the cluster DNS.
    pub fn queries(&self, family: Family) -> [u64; 2] {
        let Ok(cpus) = self.queries.get(&(family as u32), 0) else { return [0; 2] };
        [cpus.iter().map(|it| it.to_cache).sum(), cpus.iter().map(|it| it.to_cluster).sum()]
    }

    /// The mean time that the kernel takes to run the program on this frame.
    pub fn time(&mut self, frame: &[u8]) -> Result<std::time::Duration, Error> {
        let options = TestRunOptions { data_in: Some(frame), repeat: 1_000_000, ..TestRunOptions::new() };
        Ok(loaded(&mut self.object, PROGRAM)?.test_run(options).map_err(Error::bpf("time the DNS program"))?.duration)
    }
}
