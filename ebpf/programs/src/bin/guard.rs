//! Counts a claimed device's traffic, and drops the frames that it sends from a source which its claim was not granted,
//! or by which it would act as its neighbours' DHCP server or router.
#![no_std]
#![no_main]

use core::mem::offset_of;

use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::{Array, PerCpuArray};
use aya_ebpf::programs::TcContext;
use network_types::arp::ArpHdr;
use network_types::eth::EtherType;
use network_types::ip::IpProto;
use nodeweir_ebpf::extensions::find_transport;
use nodeweir_ebpf::forwarding::Frame;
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
const UDP: u8 = IpProto::Udp as u8;
const ROUTER_ADVERTISEMENT: u8 = 134;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;
/// The first byte of a server's message to a relay, which passes it on to the client.
const BOOT_REPLY: u8 = 2;
const RELAY_REPLY: u8 = 13;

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
                IPV4 => own_ipv4(offset::IPV4_SOURCE)? && !configures_ipv4(packet)?,
                ARP => own_mac(ARP_SENDER_MAC)? && own_ipv4(ARP_SENDER_ADDRESS)?,
                IPV6 => is_granted_ipv6(packet, grant)? && !configures_ipv6(packet)?,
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

/// Whether the packet is a DHCP server's.
#[inline(always)]
fn configures_ipv4(packet: &TcContext) -> Option<bool> {
    let [version_and_length, _, _, _, _, _, high, low, _, protocol] =
        packet.read::<[u8; 10]>(offset::NETWORK_HEADER)?;
    let is_later_fragment = high & 0x1f != 0 || low != 0;
    if protocol != UDP || is_later_fragment {
        return Some(false);
    }
    let udp = offset::NETWORK_HEADER + 4 * usize::from(version_and_length & 0xf);
    is_dhcp_answer(packet, udp, 68, (67, BOOT_REPLY))
}

/// Whether the packet is a DHCPv6 server's, or a router's advertisement or redirect.
#[inline(always)]
fn configures_ipv6(packet: &TcContext) -> Option<bool> {
    match find_transport(Frame::of(packet), packet.read(offset::IPV6_NEXT_HEADER)?)? {
        (ICMPV6, header) => Some(matches!(packet.read(header)?, ROUTER_ADVERTISEMENT | REDIRECT)),
        (UDP, header) => is_dhcp_answer(packet, header, 546, (547, RELAY_REPLY)),
        _ => Some(false),
    }
}

/// Clients take an answer from any port, so only the destination counts.
#[inline(always)]
fn is_dhcp_answer(packet: &TcContext, udp: usize, client_port: u16, (relay_port, reply): (u16, u8)) -> Option<bool> {
    let port = u16::from_be(packet.read(udp + 2)?);
    // An offloaded packet has several datagrams, of which we see the first.
    let is_several = || Frame::of(packet).segment_payload() != 0;
    Some(port == client_port || port == relay_port && (is_several() || packet.read::<u8>(udp + 8)? == reply))
}
