//! What a program needs to forward a packet itself: headers in place, the packet's metadata, and redirection.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::{__sk_buff, bpf_xfrm_state};
use aya_ebpf::helpers::{
    bpf_csum_update, bpf_get_hash_recalc, bpf_get_prandom_u32, bpf_jiffies64, bpf_redirect, bpf_redirect_peer,
    bpf_skb_get_xfrm_state,
};
use aya_ebpf::programs::TcContext;

use crate::Plain;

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

/// A program's context, in a form that fits a register.
#[derive(Clone, Copy)]
pub struct Frame(*mut __sk_buff);

macro_rules! metadata {
    ($($(#[$doc:meta])* $field:ident: $get:ident $(, $set:ident)?;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $get(self) -> u32 {
            // SAFETY: the kernel passes a valid context. The verifier takes only whole fields, hence volatile.
            unsafe { (&raw const (*self.0).$field).read_volatile() }
        }
        $(
            #[inline(always)]
            pub fn $set(self, value: u32) {
                // SAFETY: as for the read.
                unsafe { (&raw mut (*self.0).$field).write_volatile(value) }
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
        /// The payload of each segment, or zero unless the packet is offloaded and will be cut later.
        gso_size: segment_payload;
        mark: mark, set_mark;
        priority: priority, set_priority;
        /// Sixteen bits that stay with the packet, and that netfilter neither sees nor changes.
        tc_index: tag, set_tag;
    }

    /// A hash of the flow that the packet first belonged to. NAT does not change it.
    #[inline(always)]
    pub fn hash(self) -> u32 {
        // SAFETY: the kernel passes a valid context.
        unsafe { bpf_get_hash_recalc(self.0) }
    }

    /// IPsec has decrypted the packet on this node.
    #[inline(always)]
    pub fn was_encrypted(self) -> bool {
        let (mut state, size) = (MaybeUninit::<bpf_xfrm_state>::uninit(), size_of::<bpf_xfrm_state>() as u32);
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

    /// The pointer is used as if aligned, or the compiler would move single bytes. x86-64 and arm64 allow that.
    #[inline(always)]
    fn place<T>(self, offset: usize) -> Option<*mut T> {
        let start = self.context().data() + offset;
        (start + size_of::<T>() <= self.context().data_end()).then_some(start as *mut T)
    }

    /// Keeps right the sum of the whole packet that some devices report.
    #[inline(always)]
    pub fn add_to_device_checksum(self, change: u32) {
        // SAFETY: the kernel passes a valid context.
        unsafe { bpf_csum_update(self.0, change) };
    }
}
