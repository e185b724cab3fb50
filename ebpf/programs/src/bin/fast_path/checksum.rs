//! The ones' complement arithmetic of Internet checksums, which works in either byte order.

use nodeweir_ebpf_common::fast_path::Tuple;

#[inline(always)]
pub fn add(a: u32, b: u32) -> u32 {
    narrow(u64::from(a) + u64::from(b))
}

/// A header's checksum field, after its other fields have changed by `change`.
#[inline(always)]
pub fn updated(field: u16, change: u32) -> u16 {
    let sum = add(u32::from(!field), change);
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}

#[inline(always)]
pub fn address_change(old: &Tuple, new: &Tuple) -> u32 {
    let change = |index: usize| {
        let words = [!old.source[index], !old.destination[index], new.source[index], new.destination[index]];
        u64::from(words[0]) + u64::from(words[1]) + u64::from(words[2]) + u64::from(words[3])
    };
    // Both zeros mean no change, and callers test for the plain one.
    match narrow(change(0) + change(1) + change(2) + change(3)) {
        u32::MAX => 0,
        change => change,
    }
}

#[inline(always)]
fn narrow(sum: u64) -> u32 {
    let sum = (sum & 0xffff_ffff) + (sum >> 32);
    (sum + (sum >> 32)) as u32
}
