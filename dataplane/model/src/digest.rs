use std::fmt;

use sha2::{Digest as _, Sha256};

/// A name that follows from content, and has no user's text in it. It is too long for a tenant to match another's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest([u8; 12]);

impl Digest {
    pub fn of(content: &impl fmt::Debug) -> Self {
        let hash = Sha256::digest(format!("{content:?}"));
        Self(std::array::from_fn(|at| hash[at]))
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
