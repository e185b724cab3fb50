//! VXLAN's headers. `O` is the outer IP header, and `I` the inner one.

use nodeweir_ebpf::Plain;
use nodeweir_ebpf::forwarding::Frame;
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf_common::fast_path::Settings;

use crate::ip::{Ip, Ipv4};
use crate::packet::Packet;

/// What lies between the outer and the inner IP header, but for the inner EtherType.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TunnelHeaders {
    pub ports: u32,
    pub length: u16,
    pub checksum: u16,
    pub vxlan: [u32; 2],
    pub macs: [u16; 6],
}

impl Plain for TunnelHeaders {}

pub const fn tunnel_headers<O>() -> usize {
    NETWORK_HEADER + size_of::<O>()
}

pub const fn inner_ether_type<O>() -> usize {
    tunnel_headers::<O>() + size_of::<TunnelHeaders>()
}

pub const fn inner_network<O>() -> usize {
    inner_ether_type::<O>() + size_of::<u16>()
}

pub const fn overhead<O>() -> usize {
    inner_network::<O>() - NETWORK_HEADER
}

#[inline(always)]
pub fn carries_ipv4<O>(frame: Frame) -> Option<bool> {
    frame.make_linear(inner_network::<O>() as u32);
    Some(frame.header::<u16>(inner_ether_type::<O>())? == Ipv4::ETHER_TYPE)
}

/// Whether the datagram is one of our own tunnel. `packet` was read at [`inner_network`].
#[inline(always)]
pub fn is_ours<O: Ip, I: Ip>(frame: Frame, packet: &Packet, settings: &Settings) -> bool {
    let Some(TunnelHeaders { length, vxlan, .. }) = frame.header(tunnel_headers::<O>()) else { return false };
    vxlan[0] == settings.vxlan_header[0]
        && vxlan[1] == settings.vxlan_header[1]
        && u32::from(u16::from_be(length)) + tunnel_headers::<O>() as u32 == frame.length()
        && frame.header::<u16>(inner_ether_type::<O>()) == Some(I::ETHER_TYPE)
        && !packet.goes_to_tunnel_port(settings)
}

/// UDP may lack one. The inner checksum is what the outer one is derived from, and what makes checking that needless.
#[inline(always)]
pub fn has_checksum<I>(frame: Frame, packet: &Packet, network: usize) -> bool {
    packet.is_tcp() || frame.header::<u16>(network + size_of::<I>() + 6).is_some_and(|it| it != 0)
}
