use std::fmt;

use sha2::{Digest as _, Sha256};

/// A content hash, used as a name without user-supplied text. It is too long for a tenant to forge a collision.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest([u8; 12]);

impl Digest {
    /// Hashes the `Debug` text. So renaming a struct, a field or a variant of `content` renames nftables objects.
    pub fn of(content: &impl fmt::Debug) -> Self {
        let hash = Sha256::digest(format!("{content:?}"));
        Self(std::array::from_fn(|at| hash[at]))
    }

    /// A part of the hash, for where a collision does little harm.
    pub fn short(self) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|at| self.0[at]))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
