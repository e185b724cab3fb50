//! The ones' complement arithmetic of Internet checksums, which works in either byte order.

use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::fast_path::Tuple;

#[derive(Clone, Copy)]
pub struct Sum(u64);

impl Sum {
    pub const ZERO: Self = Self(0);

    #[inline(always)]
    pub fn plus(self, word: impl Into<u32>) -> Self {
        Self(self.0 + u64::from(word.into()))
    }

    #[inline(always)]
    pub fn minus(self, word: impl Into<u32>) -> Self {
        self.plus(!word.into())
    }

    #[inline(always)]
    pub fn plus_address(self, [a, b, c, d]: Words) -> Self {
        self.plus(a).plus(b).plus(c).plus(d)
    }

    #[inline(always)]
    pub fn word(self) -> u32 {
        let sum = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        (sum + (sum >> 32)) as u32
    }

    /// The checksum field of bytes with this sum.
    #[inline(always)]
    pub fn field(self) -> u16 {
        let sum = (self.word() & 0xffff) + (self.word() >> 16);
        !((sum + (sum >> 16)) as u16)
    }
}

/// Zero if nothing changes.
#[inline(always)]
pub fn address_change(old: &Tuple, new: &Tuple) -> u32 {
    let sum = |tuple: &Tuple| Sum::ZERO.plus_address(tuple.source).plus_address(tuple.destination).word();
    // All ones is the other way to write zero.
    match Sum::ZERO.plus(sum(new)).minus(sum(old)).word() {
        u32::MAX => 0,
        change => change,
    }
}
