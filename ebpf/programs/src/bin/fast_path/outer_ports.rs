//! Chooses a datagram's ports as the kernel's `udp_flow_src_port` does, so that a flow keeps its way through the network.
//!
//! Only newer kernels ever choose the highest local port. The datagrams of the tunnel's device show which this one is.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use nodeweir_ebpf::Edit;
use nodeweir_ebpf_common::fast_path::Settings;

/// One of [`rule`].
#[map(name = "peer_port_rule")]
static RULE: Array<u32> = Array::with_max_entries(1, 0);

/// Zero means that no datagram has told them apart yet.
mod rule {
    pub const WITHOUT_HIGHEST: u32 = 1;
    pub const WITH_HIGHEST: u32 = 2;
}

/// `None` if only the device knows.
#[inline(always)]
pub fn choose(hash: u32, settings: &Settings) -> Option<u32> {
    let [without_highest, with_highest] = by_both_rules(hash, settings);
    match *RULE.get(0)? {
        rule::WITHOUT_HIGHEST => Some(without_highest),
        rule::WITH_HIGHEST => Some(with_highest),
        _ => (without_highest == with_highest).then_some(with_highest),
    }
}

/// The device has given these `ports` to a packet with this `hash`. Says whether we can do the same.
#[inline(always)]
pub fn learn(hash: u32, ports: u32, settings: &Settings) -> bool {
    let [without_highest, with_highest] = by_both_rules(hash, settings);
    match (ports == without_highest, ports == with_highest) {
        (true, false) => RULE.edit(&0, |it| *it = rule::WITHOUT_HIGHEST),
        (false, true) => RULE.edit(&0, |it| *it = rule::WITH_HIGHEST),
        (true, true) => {}
        (false, false) => return false,
    }
    true
}

#[inline(always)]
fn by_both_rules(hash: u32, settings: &Settings) -> [u32; 2] {
    let [lowest, highest] = settings.local_ports;
    let among = |count: u32| {
        let offset = (u64::from(hash ^ (hash << 16)) * u64::from(count)) >> 32;
        ((lowest + offset as u32) << 16 | settings.tunnel_port).to_be()
    };
    [among(highest - lowest), among(highest - lowest + 1)]
}
