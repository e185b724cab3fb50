//! What the programs share, and all their `unsafe`.
#![no_std]
#![allow(unsafe_code)]
#![feature(asm_experimental_arch)]

pub mod backstop;
pub mod extensions;
pub mod forwarding;

use aya_ebpf::bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, bpf_sock, bpf_sock_tuple};
use aya_ebpf::helpers::{bpf_sk_lookup_udp, bpf_sk_release, bpf_skc_lookup_tcp};
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray};
use aya_ebpf::programs::TcContext;
use network_types::eth::EtherType;
use network_types::ip::Ipv4Hdr;
use network_types::tcp::TcpHdr;
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::fast_path::connection::CatchUpRequest;

/// Under tcx and clsact alike, this passes the packet on to the next program.
pub const NEXT: i32 = -1;
pub const DROP: i32 = 2;

/// Offsets in an Ethernet frame.
pub mod offset {
    use core::mem::offset_of;

    use network_types::eth::EthHdr;
    use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

    pub const SOURCE_MAC: usize = offset_of!(EthHdr, src_addr);
    pub const ETHER_TYPE: usize = offset_of!(EthHdr, ether_type);
    pub const NETWORK_HEADER: usize = EthHdr::LEN;

    pub const IPV4_PROTOCOL: usize = NETWORK_HEADER + offset_of!(Ipv4Hdr, proto);
    pub const IPV4_CHECKSUM: usize = NETWORK_HEADER + offset_of!(Ipv4Hdr, check);
    pub const IPV4_SOURCE: usize = NETWORK_HEADER + offset_of!(Ipv4Hdr, src_addr);
    pub const IPV4_DESTINATION: usize = NETWORK_HEADER + offset_of!(Ipv4Hdr, dst_addr);

    pub const IPV6_NEXT_HEADER: usize = NETWORK_HEADER + offset_of!(Ipv6Hdr, next_hdr);
    pub const IPV6_SOURCE: usize = NETWORK_HEADER + offset_of!(Ipv6Hdr, src_addr);
    pub const IPV6_DESTINATION: usize = NETWORK_HEADER + offset_of!(Ipv6Hdr, dst_addr);
    pub const IPV6_PAYLOAD: usize = NETWORK_HEADER + Ipv6Hdr::LEN;
}

/// In network order, as [`Packet::ether_type`] is.
pub const IPV4: u16 = EtherType::Ipv4 as u16;
pub const IPV6: u16 = EtherType::Ipv6 as u16;

/// The kernel lets only programs with a GPL-compatible licence call some helpers.
#[macro_export]
macro_rules! program {
    () => {
        #[allow(unsafe_code)]
        #[unsafe(link_section = "license")]
        #[unsafe(no_mangle)]
        static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

        #[panic_handler]
        fn panic(_: &core::panic::PanicInfo) -> ! {
            // The verifier refuses a program that could get here.
            loop {}
        }
    };
}

/// Types for which any bytes are a value: integers, and arrays and headers made of them.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for Ipv4Hdr {}
impl Plain for TcpHdr {}
impl Plain for CatchUpRequest {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

pub trait Packet {
    fn read<T: Plain>(&self, offset: usize) -> Option<T>;
    /// Like `read`, but needs no helper call if the bytes are in the packet's linear data. `OFFSET` must be small.
    fn read_header<T: Plain, const OFFSET: usize>(&self) -> Option<T>;
    fn ether_type(&self) -> u16;
    fn add_mark(&self, bits: u32);
}

impl Packet for TcContext {
    #[inline(always)]
    fn read<T: Plain>(&self, offset: usize) -> Option<T> {
        self.load(offset).ok()
    }

    #[inline(always)]
    fn read_header<T: Plain, const OFFSET: usize>(&self) -> Option<T> {
        let start = self.data() + OFFSET;
        if start + size_of::<T>() > self.data_end() {
            return self.read(OFFSET);
        }
        // SAFETY: the bytes are within the packet, and any bytes are a `T`.
        Some(unsafe { (start as *const T).read_unaligned() })
    }

    #[inline(always)]
    fn ether_type(&self) -> u16 {
        // SAFETY: the kernel passes a valid context.
        unsafe { (*self.skb.skb).protocol as u16 }
    }

    #[inline(always)]
    fn add_mark(&self, bits: u32) {
        // SAFETY: as above.
        unsafe { (*self.skb.skb).mark |= bits }
    }
}

/// A map whose values a program changes in place. Unless the map is per CPU, another CPU may do so at the same time.
pub trait Edit<K, V: 'static> {
    fn find(&self, key: &K) -> Option<*mut V>;

    #[inline(always)]
    fn value(&self, key: &K) -> Option<&'static mut V> {
        // SAFETY: the kernel keeps the value's memory for as long as the program runs, and any bytes are a value.
        self.find(key).map(|value| unsafe { &mut *value })
    }

    #[inline(always)]
    fn edit(&self, key: &K, change: impl FnOnce(&mut V)) {
        if let Some(value) = self.value(key) {
            change(value);
        }
    }
}

impl<V: 'static> Edit<u32, V> for Array<V> {
    #[inline(always)]
    fn find(&self, index: &u32) -> Option<*mut V> {
        self.get_ptr_mut(*index)
    }
}

impl<V: 'static> Edit<u32, V> for PerCpuArray<V> {
    #[inline(always)]
    fn find(&self, index: &u32) -> Option<*mut V> {
        self.get_ptr_mut(*index)
    }
}

impl<K, V: 'static> Edit<K, V> for HashMap<K, V> {
    #[inline(always)]
    fn find(&self, key: &K) -> Option<*mut V> {
        self.get_ptr_mut(key)
    }
}

impl<K, V: 'static> Edit<K, V> for LruHashMap<K, V> {
    #[inline(always)]
    fn find(&self, key: &K) -> Option<*mut V> {
        self.get_ptr_mut(key)
    }
}

/// `==` on arrays would call `memcmp`.
#[inline(always)]
pub fn same(a: &Words, b: &Words) -> bool {
    (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
}

/// In network order.
pub struct Tuple {
    pub ipv6: bool,
    pub source: Words,
    pub destination: Words,
    pub ports: u32,
}

/// A socket that is bound to the tuple's destination, and not to the wildcard address.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Socket {
    None,
    Listening,
    Other,
}

// The verifier refuses code that both kinds of lookup reach, so each has a function of its own.
#[inline(never)]
pub fn udp_socket(packet: &TcContext, tuple: &Tuple) -> Socket {
    // SAFETY: `find` passes a tuple of `size` bytes.
    find(tuple, |key, size| unsafe {
        bpf_sk_lookup_udp(packet.skb.skb.cast(), key, size, BPF_F_CURRENT_NETNS as u64, 0)
    })
}

#[inline(never)]
pub fn tcp_socket(packet: &TcContext, tuple: &Tuple) -> Socket {
    // SAFETY: as above.
    find(tuple, |key, size| unsafe {
        bpf_skc_lookup_tcp(packet.skb.skb.cast(), key, size, BPF_F_CURRENT_NETNS as u64, 0)
    })
}

#[inline(always)]
fn find(tuple: &Tuple, lookup: impl FnOnce(*mut bpf_sock_tuple, u32) -> *mut bpf_sock) -> Socket {
    let Tuple { ipv6, source: s, destination: d, ports } = *tuple;
    let (mut key, size) = match ipv6 {
        true => ([s[0], s[1], s[2], s[3], d[0], d[1], d[2], d[3], ports], 36),
        false => ([s[0], d[0], ports, 0, 0, 0, 0, 0, 0], 12),
    };
    let socket = lookup(key.as_mut_ptr().cast(), size);
    if socket.is_null() {
        return Socket::None;
    }
    // SAFETY: the lookup returned a socket, which is ours until its release. The reads are volatile,
    // since the verifier takes only whole fields at constant offsets.
    let (ipv4_address, ipv6_address, state) = unsafe {
        let word = |index: usize| (&raw const (*socket).src_ip6[index]).read_volatile();
        let fields = (
            (&raw const (*socket).src_ip4).read_volatile(),
            [word(0), word(1), word(2), word(3)],
            (&raw const (*socket).state).read_volatile(),
        );
        bpf_sk_release(socket.cast());
        fields
    };
    match if ipv6 { same(&ipv6_address, &d) } else { ipv4_address == d[0] } {
        false => Socket::None,
        true if state == BPF_TCP_LISTEN => Socket::Listening,
        true => Socket::Other,
    }
}
