//! What ends a rule, or an element of a verdict map.

use super::encode::{Attribute, number, text};

#[derive(Clone, Debug)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

impl Verdict {
    pub(super) fn attributes(&self, code: u32, chain: u32) -> Vec<Attribute> {
        let with_code = |verdict: i32| number(code, verdict as u32);
        match self {
            Self::Accept => vec![with_code(libc::NF_ACCEPT)],
            Self::Drop => vec![with_code(libc::NF_DROP)],
            Self::Return => vec![with_code(libc::NFT_RETURN)],
            Self::Jump(name) => vec![with_code(libc::NFT_JUMP), text(chain, name)],
            Self::Goto(name) => vec![with_code(libc::NFT_GOTO), text(chain, name)],
        }
    }
}
