//! Reads a TCP or UDP packet, and rewrites it as a flow says.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use nodeweir_ebpf::forwarding::Frame;
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf::same;
use nodeweir_ebpf_common::fast_path::{Flow, Settings, Tuple};

use crate::ip::{Ip, TCP, UDP};
use crate::tcp::Tcp;

const UDP_HEADER: u32 = 8;
/// Ethernet pads shorter frames to this length.
const SHORTEST_FRAME: u32 = 60;

pub struct Packet {
    pub tuple: Tuple,
    /// Of the IP packet, or of each of its segments if it is offloaded.
    pub size: u32,
    pub hops: u8,
    /// DSCP and ECN.
    pub class: u8,
    pub has_payload: bool,
}

impl Packet {
    /// Reads the IP packet at the offset `network`. `None` for all that the cache leaves to the stack.
    #[inline(always)]
    pub fn read<H: Ip>(frame: Frame, network: usize) -> Option<Self> {
        let transport = network + size_of::<H>();
        pull_headers(frame, transport);
        let ip_header = frame.header::<H>(network)?;
        let ip = ip_header.fields()?;
        let length = ip_header.length(frame, network);
        let expected = network as u32 + length;
        let found = frame.length();
        if found != expected && (found != SHORTEST_FRAME || found < expected) {
            return None;
        }
        let [ports, _] = frame.header::<[u32; 2]>(transport)?;
        let header = match ip.protocol {
            UDP => UDP_HEADER,
            TCP => frame.header::<Tcp>(transport)?.length(),
            _ => return None,
        };
        let headers = size_of::<H>() as u32 + header;
        let size = match frame.segment_payload() {
            0 => length,
            payload => headers + payload,
        };
        let source = ip.source;
        let destination = ip.destination;
        let protocol = ip.protocol.into();
        let tuple = Tuple { source, destination, ports, ether_type: H::ETHER_TYPE, protocol };
        Some(Self { tuple, size, hops: ip.hops, class: ip.class, has_payload: size > headers })
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.tuple.protocol == TCP.into()
    }

    #[inline(always)]
    pub fn dscp(&self) -> u32 {
        (self.class >> 2).into()
    }

    /// Such a flow is never cached, since the DNS program chooses a server for each query.
    #[inline(always)]
    pub fn is_dns(&self) -> bool {
        self.tuple.ports as u16 == 53_u16.to_be() || (self.tuple.ports >> 16) as u16 == 53_u16.to_be()
    }

    #[inline(always)]
    pub fn goes_to_tunnel_port(&self, settings: &Settings) -> bool {
        self.tuple.protocol == UDP.into() && is_to_tunnel_port(self.tuple.ports, settings)
    }

    /// After `None` the packet may be half rewritten.
    #[inline(always)]
    pub fn rewrite<H: Ip>(&self, frame: Frame, flow: &Flow) -> Option<()> {
        let transport = NETWORK_HEADER + size_of::<H>();
        let ports = flow.translated.ports;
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
            frame.context().l4_csum_replace(checksum, 0, flow.address_change.into(), flags).ok()?;
        }
        if ports != self.tuple.ports {
            frame.context().l4_csum_replace(checksum, self.tuple.ports.into(), ports.into(), flags | 4).ok()?;
        }
        if let Some(change) = H::sum_change(flow) {
            frame.add_to_device_checksum(change);
        }
        Some(())
    }
}

/// With the start of TCP's options, if the frame is that long.
#[inline(always)]
fn pull_headers(frame: Frame, transport: usize) {
    frame.make_linear(frame.length().min((transport + size_of::<Tcp>() + size_of::<u32>()) as u32));
}

/// The protocol, and what would be the ports. It costs much less than [`Packet::read`].
#[inline(always)]
pub fn glance<H: Ip>(frame: Frame) -> Option<(u8, u32)> {
    let transport = NETWORK_HEADER + size_of::<H>();
    pull_headers(frame, transport);
    Some((frame.header::<H>(NETWORK_HEADER)?.fields()?.protocol, frame.header(transport)?))
}

#[inline(always)]
pub fn is_to_tunnel_port(ports: u32, settings: &Settings) -> bool {
    u32::from_be(ports) & 0xffff == settings.tunnel_port
}

/// The tuple with which the answers to a packet arrive, given the tuple with which it leaves.
#[inline(always)]
pub fn reversed(tuple: &Tuple) -> Tuple {
    Tuple { source: tuple.destination, destination: tuple.source, ports: tuple.ports.rotate_left(16), ..*tuple }
}

/// `==` would call `memcmp`.
#[inline(always)]
pub fn same_flow(a: &Tuple, b: &Tuple) -> bool {
    same(&a.source, &b.source) && same(&a.destination, &b.destination) && a.ports == b.ports && a.protocol == b.protocol
}
