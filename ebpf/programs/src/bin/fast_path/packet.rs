//! Reads a TCP or UDP packet, and rewrites it as a flow says.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use network_types::ip::IpProto;
use nodeweir_ebpf::Plain;
use nodeweir_ebpf::forwarding::Frame;
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf_common::fast_path::{Flow, Settings, Tuple};

use crate::ip::Ip;

const TCP: u8 = IpProto::Tcp as u8;
const UDP: u8 = IpProto::Udp as u8;
const UDP_HEADER: u32 = 8;
const FIN_SYN_RST_ACK: u8 = 0x17;
const ACK: u8 = 0x10;
/// Ethernet pads shorter frames to this length.
const SHORTEST_FRAME: u32 = 60;

#[derive(Clone, Copy)]
#[repr(C)]
struct Tcp {
    _ports_and_numbers: [u32; 3],
    words: u8,
    flags: u8,
    window: u16,
    _checksum_and_urgent: u32,
}

impl Plain for Tcp {}

pub struct Packet {
    pub tuple: Tuple,
    pub hops: u8,
    /// DSCP and ECN.
    pub class: u8,
    /// Of the IP packet, or of each of its segments if it is offloaded.
    pub size: u32,
    /// It opens, closes or stalls a TCP connection. Conntrack must see it, and the packets that follow it.
    pub changes_state: bool,
}

impl Packet {
    /// `None` for all that the cache leaves to the stack, whatever its flow.
    #[inline(always)]
    pub fn read<H: Ip>(frame: Frame, settings: &Settings) -> Option<Self> {
        let transport = NETWORK_HEADER + size_of::<H>();
        frame.make_linear((transport + size_of::<Tcp>()) as u32);
        let ip = frame.header::<H>(NETWORK_HEADER)?.fields()?;
        let (expected, found) = (NETWORK_HEADER as u32 + ip.length, frame.length());
        if found != expected && (found != SHORTEST_FRAME || found < expected) {
            return None;
        }
        let [ports, _] = frame.header::<[u32; 2]>(transport)?;
        // On a little-endian machine, which both of ours are.
        let (source_port, port) = (ports & 0xffff, ports >> 16);
        // The DNS program chooses a server for each query.
        const DNS: u32 = 53_u16.to_be() as u32;
        if source_port == DNS || port == DNS {
            return None;
        }
        let (header, changes_state) = match ip.protocol {
            UDP if port != settings.tunnel_port => (UDP_HEADER, false),
            TCP => {
                let tcp: Tcp = frame.header(transport)?;
                // After a zero window, conntrack keeps the connection for minutes instead of hours.
                (4 * u32::from(tcp.words >> 4), tcp.flags & FIN_SYN_RST_ACK != ACK || tcp.window == 0)
            }
            _ => return None,
        };
        let size = match frame.segment_payload() {
            0 => ip.length,
            payload => size_of::<H>() as u32 + header + payload,
        };
        let (source, destination, protocol) = (ip.source, ip.destination, ip.protocol.into());
        let tuple = Tuple { source, destination, ports, ether_type: H::ETHER_TYPE, protocol };
        Some(Self { tuple, hops: ip.hops, class: ip.class, size, changes_state })
    }

    #[inline(always)]
    pub fn dscp(&self) -> u16 {
        (self.class >> 2).into()
    }

    /// The tuple with which answers to this packet arrive.
    #[inline(always)]
    pub fn reply(&self) -> Tuple {
        let Tuple { source, destination, ports, .. } = self.tuple;
        Tuple { source: destination, destination: source, ports: ports.rotate_left(16), ..self.tuple }
    }

    /// After `None` the packet may be half rewritten.
    #[inline(always)]
    pub fn rewrite<H: Ip>(&self, frame: Frame, flow: &Flow) -> Option<()> {
        let (transport, ports) = (NETWORK_HEADER + size_of::<H>(), flow.translated.ports);
        frame.edit(0, |macs| *macs = flow.macs)?;
        frame.edit(NETWORK_HEADER, |ip: &mut H| ip.forward(flow))?;
        frame.edit(transport, |old| *old = ports)?;
        frame.set_priority(flow.priority);

        // Only the kernel knows whether the checksum is complete, or left for a device to finish.
        let (checksum, flags) = match self.tuple.protocol as u8 {
            TCP => (transport + 16, 0),
            _ => (transport + 6, u64::from(BPF_F_MARK_MANGLED_0)),
        };
        if flow.address_change != 0 {
            let flags = flags | u64::from(BPF_F_PSEUDO_HDR);
            frame.0.l4_csum_replace(checksum, 0, flow.address_change.into(), flags).ok()?;
        }
        if ports != self.tuple.ports {
            frame.0.l4_csum_replace(checksum, self.tuple.ports.into(), ports.into(), flags | 4).ok()?;
        }
        if let Some(change) = H::sum_change(flow) {
            frame.add_to_device_checksum(change);
        }
        Some(())
    }
}
