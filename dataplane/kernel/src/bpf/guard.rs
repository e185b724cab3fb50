//! The programs on a claimed device. Each device has its own, with its own folder of pins.

use std::net::IpAddr;
use std::path::Path;

use aya::Ebpf;
use aya::maps::{Array, Map, MapData, PerCpuArray};
use aya::programs::TcAttachType::{Egress, Ingress};
use nodeweir_ebpf_common::Grant;
pub use nodeweir_ebpf_common::Traffic;

use super::hook::{AttachPoint, loaded};
use super::{Hook, Logging, words};
use crate::Error;

const SENT: &str = "nodeweir_out";
const RECEIVED: &str = "nodeweir_in";

pub struct Guard(Ebpf);

impl Guard {
    /// With no `addresses` to enforce, the programs only count.
    pub fn load(directory: &Path, mac: [u8; 6], addresses: Option<&[IpAddr]>) -> Result<Self, Error> {
        let object =
            super::load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/guard")), directory, Logging::Off)?;
        Self::grant(directory, mac, addresses).map(|()| Self(object))
    }

    /// Replaces the sources that a loaded guard lets pass.
    pub fn grant(directory: &Path, mac: [u8; 6], addresses: Option<&[IpAddr]>) -> Result<(), Error> {
        let mut grant = Grant { mac, enforced: addresses.is_some().into(), ..Grant::default() };
        for ((&address, ipv4), ipv6) in addresses.unwrap_or_default().iter().zip(&mut grant.ipv4).zip(&mut grant.ipv6) {
            if address.is_ipv4() { *ipv4 = words(address)[0] } else { *ipv6 = words(address) }
        }
        MapData::from_pin(directory.join("grant_v1"))
            .and_then(|map| Array::try_from(Map::Array(map)))
            .and_then(|mut map: Array<_, Grant>| map.set(0, grant, 0))
            .map_err(Error::bpf("write a claim's addresses"))
    }

    /// `link` is in this thread's namespace.
    pub fn attach(&mut self, hook: Hook, link: &str, directory: &Path) -> Result<(), Error> {
        hook.attach(loaded(&mut self.0, SENT)?, link, AttachPoint::First(Egress), &directory.join("egress"))?;
        hook.attach(loaded(&mut self.0, RECEIVED)?, link, AttachPoint::First(Ingress), &directory.join("ingress"))
    }

    pub fn traffic(directory: &Path) -> Option<Traffic> {
        let map = Map::PerCpuArray(MapData::from_pin(directory.join("traffic_v1")).ok()?);
        let cpus = PerCpuArray::<_, Traffic>::try_from(map).ok()?.get(&0, 0).ok()?;
        let sum = |field: fn(&Traffic) -> u64| cpus.iter().map(field).sum();
        Some(Traffic {
            sent_packets: sum(|it| it.sent_packets),
            sent_bytes: sum(|it| it.sent_bytes),
            received_packets: sum(|it| it.received_packets),
            received_bytes: sum(|it| it.received_bytes),
            dropped_packets: sum(|it| it.dropped_packets),
        })
    }
}
