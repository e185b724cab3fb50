//! The messages of ARP and NDP that ask for an address, or announce it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{ArpEthIpv4Packet, ArpOperation, ArpPacket, EtherType, Icmpv6Type, PacketBuilder};
use nodeweir_model::Mac;
use nodeweir_model::floating::Heard;

use super::frames::{BROADCAST, Frame};

/// The first operation that RFC 5494 sets aside for experiments. Other machines ignore it.
pub const ARP_EVICTION: u16 = 24;
/// The first informational type that RFC 4443 sets aside for experiments. Other machines ignore it.
pub const ICMPV6_EVICTION: u8 = 200;
pub const NEIGHBOUR_SOLICITATION: u8 = 135;
pub(super) const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

const OVERRIDE: u8 = 0x20;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// Asks who has `address`. A proxy ignores the probe if `own` is unspecified.
pub(super) fn probe(mac: Mac, own: IpAddr, address: IpAddr) -> Option<Frame> {
    match (own, address) {
        (IpAddr::V4(own), IpAddr::V4(address)) => Some(arp(BROADCAST, ArpOperation::REQUEST, mac, own, address)),
        (IpAddr::V6(own), IpAddr::V6(address)) => {
            let group = Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | address.to_bits() & 0xff_ffff);
            ndp(NEIGHBOUR_SOLICITATION, mac, own, group, address)
        }
        _ => None,
    }
}

/// Some machines heed only a request, and some only a reply.
pub(super) fn announcements(mac: Mac, own: IpAddr, address: IpAddr) -> Vec<Frame> {
    match (own, address) {
        (_, IpAddr::V4(address)) => {
            [ArpOperation::REQUEST, ArpOperation::REPLY].map(|it| arp(BROADCAST, it, mac, address, address)).into()
        }
        (IpAddr::V6(own), IpAddr::V6(address)) => {
            Vec::from_iter(ndp(NEIGHBOUR_ADVERTISEMENT, mac, own, ALL_NODES, address))
        }
        _ => Vec::new(),
    }
}

/// Its sender is the address itself, which a claimed NIC's guard keeps a pod from forging.
pub(super) fn eviction(mac: Mac, node: Mac, address: IpAddr) -> Option<Frame> {
    match address {
        IpAddr::V4(address) => Some(arp(node, ArpOperation(ARP_EVICTION), mac, address, address)),
        IpAddr::V6(address) => Some(Frame { to: node, ..ndp(ICMPV6_EVICTION, mac, address, ALL_NODES, address)? }),
    }
}

fn arp(to: Mac, operation: ArpOperation, mac: Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Frame {
    let packet = ArpEthIpv4Packet {
        operation,
        sender_mac: mac.0,
        sender_ipv4: sender.octets(),
        // Linux takes a reply for an announcement only if it has the sender's MAC twice.
        target_mac: if operation == ArpOperation::REPLY { mac.0 } else { [0; 6] },
        target_ipv4: target.octets(),
    };
    Frame { to, ether_type: EtherType::ARP, payload: packet.to_bytes().into() }
}

fn ndp(kind: u8, mac: Mac, source: Ipv6Addr, group: Ipv6Addr, target: Ipv6Addr) -> Option<Frame> {
    let (flags, option) =
        if kind == NEIGHBOUR_ADVERTISEMENT { (OVERRIDE, TARGET_MAC_OPTION) } else { (0, SOURCE_MAC_OPTION) };
    let header = Icmpv6Type::Unknown { type_u8: kind, code_u8: 0, bytes5to8: [flags, 0, 0, 0] };
    let mut body = target.octets().to_vec();
    // A sender without an address must not name its MAC.
    if !source.is_unspecified() {
        body.extend([option, 1].iter().chain(&mac.0));
    }
    let mut payload = Vec::new();
    PacketBuilder::ipv6(source.octets(), group.octets(), u8::MAX).icmpv6(header).write(&mut payload, &body).ok()?;
    let [.., a, b, c, d] = group.octets();
    Some(Frame { to: Mac([0x33, 0x33, a, b, c, d]), ether_type: EtherType::IPV6, payload })
}

pub(super) fn read_arp(payload: &[u8]) -> Option<Heard> {
    let packet = ArpPacket::from_slice(payload).ok()?.try_eth_ipv4().ok()?;
    let address = packet.sender_ipv4.into();
    Some(match packet.operation {
        ArpOperation::REQUEST | ArpOperation::REPLY => Heard::Answer { from: Mac(packet.sender_mac), address },
        ArpOperation(ARP_EVICTION) => Heard::Eviction(address),
        _ => Heard::Other,
    })
}

/// `message` begins with the ICMPv6 header.
pub(super) fn read_ndp(message: &[u8]) -> Option<Heard> {
    let (&[kind, ..], body) = message.split_first_chunk::<8>()?;
    let (&target, mut options) = body.split_first_chunk::<16>()?;
    let address = target.into();
    if kind == ICMPV6_EVICTION {
        return Some(Heard::Eviction(address));
    }
    while let (NEIGHBOUR_ADVERTISEMENT, Some(&[option, units @ 1..=u8::MAX, ref mac @ ..])) =
        (kind, options.first_chunk::<8>())
    {
        if option == TARGET_MAC_OPTION {
            return Some(Heard::Answer { from: Mac(*mac), address });
        }
        options = options.get(usize::from(units) * 8..)?;
    }
    Some(Heard::Other)
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::{noise, seeded};

    use super::*;

    const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

    proptest::proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_damaged_announcement_is_read_or_ignored(damage in noise(40), length in 0..40_usize) {
            for address in ["192.0.2.7", "fd00::7"].map(|text| text.parse::<IpAddr>().unwrap()) {
                let payload = announcements(MAC, address, address).remove(0).payload;
                let (read, mut message): (fn(&[u8]) -> _, _) =
                    if address.is_ipv4() { (read_arp, payload) } else { (read_ndp, payload[40..].into()) };
                assert_eq!(read(&message), Some(Heard::Answer { from: MAC, address }));
                message.truncate(length);
                message.extend(&damage);
                assert!(message.len() >= 24 || read(&message).is_none());
                read(&message);
            }
        }
    }
}
