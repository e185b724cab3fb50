//! Counts a claimed device's traffic, and drops frames that it sends from a source which its claim was not granted.
#![no_std]
#![no_main]

use core::mem::offset_of;

use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::{Array, PerCpuArray};
use aya_ebpf::programs::TcContext;
use network_types::arp::ArpHdr;
use network_types::eth::EtherType;
use network_types::ip::IpProto;
use nodeweir_ebpf::{DROP, Edit, IPV4, IPV6, NEXT, Packet, offset, same};
use nodeweir_ebpf_common::{ELECTION_ETHER_TYPE, Grant, Traffic, Words};

nodeweir_ebpf::program!();

#[map(name = "grant_v1")]
static GRANT: Array<Grant> = Array::pinned(1, 0);
#[map(name = "traffic_v1")]
static TRAFFIC: PerCpuArray<Traffic> = PerCpuArray::pinned(1, 0);

const ARP: u16 = EtherType::Arp as u16;
const ARP_SENDER_MAC: usize = offset::NETWORK_HEADER + offset_of!(ArpHdr, sha);
const ARP_SENDER_ADDRESS: usize = offset::NETWORK_HEADER + offset_of!(ArpHdr, spa);
const VLANS: [u16; 2] = [EtherType::Ieee8021q as u16, EtherType::Ieee8021ad as u16];
const ELECTION: u16 = ELECTION_ETHER_TYPE.to_be();
const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
const ICMPV6: u8 = IpProto::Ipv6Icmp as u8;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

#[classifier]
pub fn nodeweir_in(packet: TcContext) -> i32 {
    TRAFFIC.edit(&0, |traffic| {
        traffic.received_packets += 1;
        traffic.received_bytes += u64::from(packet.len());
    });
    NEXT
}

#[classifier]
pub fn nodeweir_out(packet: TcContext) -> i32 {
    let passes = GRANT.get(0).is_some_and(|grant| grant.enforced == 0 || is_granted(&packet, grant) == Some(true));
    TRAFFIC.edit(&0, |traffic| {
        traffic.sent_packets += u64::from(passes);
        traffic.sent_bytes += if passes { packet.len().into() } else { 0 };
        traffic.dropped_packets += u64::from(!passes);
    });
    if passes { NEXT } else { DROP }
}

#[inline(always)]
#[expect(clippy::manual_contains, reason = "`contains` has too many paths for the verifier")]
fn is_granted(packet: &TcContext, grant: &Grant) -> Option<bool> {
    let own_mac =
        |offset| packet.read::<[u8; 6]>(offset).map(|mac| (0..6).fold(0, |x, i| x | mac[i] ^ grant.mac[i]) == 0);
    let own_ipv4 =
        |offset| packet.read(offset).map(|address: u32| address == 0 || grant.ipv4.iter().any(|&it| it == address));
    // Read the EtherType from the frame, since a raw socket can put any value in the packet's metadata.
    Some(
        own_mac(offset::SOURCE_MAC)?
            && match packet.read(offset::ETHER_TYPE)? {
                IPV4 => own_ipv4(offset::IPV4_SOURCE)?,
                ARP => own_mac(ARP_SENDER_MAC)? && own_ipv4(ARP_SENDER_ADDRESS)?,
                IPV6 => is_granted_ipv6(packet, grant)?,
                // A pod could take part in the nodes' elections, and so silence their floating addresses.
                ELECTION => false,
                // Drop VLAN frames, since the tag would hide the source address from us.
                other => other != VLANS[0] && other != VLANS[1],
            },
    )
}

#[inline(always)]
fn is_granted_ipv6(packet: &TcContext, grant: &Grant) -> Option<bool> {
    let own = |address: &Words| same(address, &[0; 4]) || grant.ipv6.iter().any(|it| same(it, address));
    let on_link = |address: &Words| u32::from_be(address[0]) >> 22 == 0xfe80 >> 6;
    let source: Words = packet.read(offset::IPV6_SOURCE)?;
    let payload = offset::IPV6_PAYLOAD;
    // A link-local source is for neighbour discovery and multicast reports alone.
    Some(match packet.read(offset::IPV6_NEXT_HEADER)? {
        ICMPV6 => match packet.read(payload)? {
            NEIGHBOUR_ADVERTISEMENT => {
                let target = packet.read(payload + 8)?;
                (on_link(&source) || own(&source)) && (on_link(&target) || own(&target))
            }
            133 | 135 => on_link(&source) || own(&source),
            _ => own(&source),
        },
        HOP_BY_HOP if on_link(&source) => {
            matches!(packet.read::<[u8; 9]>(payload)?, [ICMPV6, 0, _, _, _, _, _, _, 131 | 132 | 143])
        }
        _ => own(&source),
    })
}
