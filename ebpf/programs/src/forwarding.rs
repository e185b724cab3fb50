//! What a program needs to forward a packet itself: headers in place, the packet's metadata, and redirection.

use core::arch::asm;
use core::mem::{MaybeUninit, offset_of};

use aya_ebpf::bindings::{__sk_buff, BPF_CSUM_LEVEL_DEC, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM, bpf_xfrm_state};
use aya_ebpf::helpers::{
    bpf_csum_level, bpf_csum_update, bpf_get_hash_recalc, bpf_get_prandom_u32, bpf_get_smp_processor_id, bpf_jiffies64,
    bpf_redirect, bpf_redirect_peer, bpf_set_hash, bpf_skb_get_xfrm_state, bpf_skb_load_bytes, bpf_skb_store_bytes,
};
use aya_ebpf::programs::TcContext;

use crate::Plain;

/// Higher [tags](Frame::tag) belong to the packets that the fast path has made to arrive on a link.
pub const LAST_TAG: u16 = 0x7fff;

/// The kernel's clock, in ticks. It is much cheaper to read than one in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_jiffies64() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: as above.
    unsafe { bpf_get_prandom_u32() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: as above.
    unsafe { bpf_get_smp_processor_id() }
}

/// The verdict that makes the packet arrive on `link`, behind those that wait in a CPU's backlog.
#[inline(always)]
pub fn arrive_on(link: u32) -> i32 {
    // SAFETY: the helper takes only numbers.
    unsafe { bpf_redirect(link, BPF_F_INGRESS.into()) as i32 }
}

/// The verdict that sends the packet out on `link`.
#[inline(always)]
pub fn send_on(link: u32) -> i32 {
    // SAFETY: the helper takes only numbers.
    unsafe { bpf_redirect(link, 0) as i32 }
}

/// The verdict that makes the packet arrive on the other end of the veth `link`, without passing its queue.
#[inline(always)]
pub fn deliver_behind(link: u32) -> i32 {
    // SAFETY: as above.
    unsafe { bpf_redirect_peer(link, 0) as i32 }
}

/// Some devices report the sum of an arriving frame's bytes, without its link-layer header.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Link,
    Packet,
}

/// A program's context, in a form that fits a register.
#[derive(Clone, Copy)]
pub struct Frame(*mut __sk_buff);

/// The verifier takes only whole fields at a constant offset from the context, and the compiler does not keep to that.
macro_rules! metadata {
    ($($(#[$doc:meta])* $field:ident: $get:ident $(, $set:ident)?;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $get(self) -> u32 {
            let value: u64;
            // SAFETY: the kernel passes a valid context.
            unsafe {
                asm!(
                    "{value} = *(u32 *)({context} + {offset})",
                    value = lateout(reg) value,
                    context = in(reg) self.0,
                    offset = const offset_of!(__sk_buff, $field),
                    options(nostack, pure, readonly),
                );
            }
            value as u32
        }
        $(
            #[inline(always)]
            pub fn $set(self, value: u32) {
                // SAFETY: as for the read.
                unsafe {
                    asm!(
                        "*(u32 *)({context} + {offset}) = {value}",
                        value = in(reg) u64::from(value),
                        context = in(reg) self.0,
                        offset = const offset_of!(__sk_buff, $field),
                        options(nostack),
                    );
                }
            }
        )?
    )*};
}

impl Frame {
    #[inline(always)]
    pub fn of(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    #[inline(always)]
    pub fn context(self) -> TcContext {
        TcContext::new(self.0)
    }

    metadata! {
        len: length;
        ifindex: link;
        ingress_ifindex: arrival_link;
        pkt_type: packet_type;
        vlan_present: vlan_tags;
        vlan_tci: vlan_control;
        /// The payload of each segment, or zero unless the packet is offloaded and will be cut later.
        gso_size: segment_payload;
        mark: mark, set_mark;
        priority: priority, set_priority;
        queue_mapping: queue, set_queue;
        /// Sixteen bits that stay with the packet, and that netfilter neither sees nor changes.
        tc_index: tag, set_tag;
    }

    /// A socket of this node has made the packet.
    #[inline(always)]
    pub fn has_socket(self) -> bool {
        let socket: u64;
        // SAFETY: the kernel passes a valid context.
        unsafe {
            asm!(
                "{socket} = *(u64 *)({context} + {offset})",
                socket = lateout(reg) socket,
                context = in(reg) self.0,
                offset = const offset_of!(__sk_buff, __bindgen_anon_2),
                options(nostack, pure, readonly),
            );
        }
        socket != 0
    }

    /// A hash of the flow that the packet first belonged to. NAT does not change it.
    #[inline(always)]
    pub fn hash(self) -> u32 {
        // SAFETY: the kernel passes a valid context.
        unsafe { bpf_get_hash_recalc(self.0) }
    }

    #[inline(always)]
    pub fn set_hash(self, hash: u32) {
        // SAFETY: as above.
        unsafe { bpf_set_hash(self.0, hash) };
    }

    /// Makes a copy of the packet arrive on `link`, as [`arrive_on`] does. `None` if the copy is lost.
    #[inline(always)]
    pub fn copy_to(self, link: u32) -> Option<()> {
        self.context().clone_redirect(link, BPF_F_INGRESS.into()).ok()
    }

    /// IPsec has decrypted the packet on this node.
    #[inline(always)]
    pub fn was_encrypted(self) -> bool {
        let mut state = MaybeUninit::<bpf_xfrm_state>::uninit();
        let size = size_of::<bpf_xfrm_state>() as u32;
        // SAFETY: the helper only writes, and `size` bytes at most.
        unsafe { bpf_skb_get_xfrm_state(self.0, 0, state.as_mut_ptr(), size, 0) == 0 }
    }

    /// Some devices leave even the headers outside the linear data, where only helpers reach them.
    #[inline(always)]
    pub fn make_linear(self, bytes: u32) {
        if self.context().data() + bytes as usize > self.context().data_end() && bytes <= self.length() {
            let _ = self.context().pull_data(bytes);
        }
    }

    #[inline(always)]
    pub fn header<T: Plain>(self, offset: usize) -> Option<T> {
        // SAFETY: the bytes are within the packet, and any bytes are a `T`.
        self.place(offset).map(|header| unsafe { *header })
    }

    #[inline(always)]
    pub fn edit<T: Plain>(self, offset: usize, change: impl FnOnce(&mut T)) -> Option<()> {
        // SAFETY: as above, and the program holds no other reference into the packet.
        self.place(offset).map(|header| change(unsafe { &mut *header }))
    }

    /// Unlike a read by value, this takes no room on the stack. The length of `place` must be a constant.
    #[inline(always)]
    pub fn read_into(self, offset: usize, place: &mut [u8]) -> Option<()> {
        // SAFETY: the helper writes no more than the length of `place`.
        let status =
            unsafe { bpf_skb_load_bytes(self.0.cast(), offset as u32, place.as_mut_ptr().cast(), place.len() as u32) };
        (status == 0).then_some(())
    }

    /// Unlike [`edit`](Self::edit), this reaches all bytes. The length of `values` must be a constant.
    #[inline(always)]
    pub fn write<T: Plain>(self, offset: usize, values: &[T], part: Part) -> Option<()> {
        let flags = if part == Part::Packet { BPF_F_RECOMPUTE_CSUM.into() } else { 0 };
        let size = size_of_val(values) as u32;
        // SAFETY: the helper reads no more than the size of `values`.
        let status = unsafe { bpf_skb_store_bytes(self.0, offset as u32, values.as_ptr().cast(), size, flags) };
        (status == 0).then_some(())
    }

    /// The pointer is used as if aligned, or the compiler would move single bytes. x86-64 and arm64 allow that.
    #[inline(always)]
    fn place<T>(self, offset: usize) -> Option<*mut T> {
        let start = self.context().data() + offset;
        (start + size_of::<T>() <= self.context().data_end()).then_some(start as *mut T)
    }

    /// Call after removing a tunnel's headers. A device that has checked only their checksum has then checked none.
    #[inline(always)]
    pub fn forget_outer_checksum(self) {
        // SAFETY: the kernel passes a valid context.
        unsafe { bpf_csum_level(self.0, BPF_CSUM_LEVEL_DEC.into()) };
    }

    /// Keeps right the sum of the whole packet that some devices report.
    #[inline(always)]
    pub fn add_to_device_checksum(self, change: u32) {
        // SAFETY: the kernel passes a valid context.
        unsafe { bpf_csum_update(self.0, change) };
    }
}
