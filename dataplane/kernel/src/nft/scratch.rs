//! Rules that use one lookup's result in the next.
//!
//! The kernel could pass it in a register, but `nft list ruleset` aborts at such a rule, for everyone on the node. So
//! the number passes through the packet's priority, which unlike the marks means nothing to any other program's rules.

use nftnl::nftnl_sys::*;

use super::encode::{number, text};
use super::rule::{REGISTER, held};
use super::set::length;
use super::{Field, Rule, Set, Value};

/// From `nf_tables.h`.
const DELETE: u32 = 2;

impl Rule {
    pub fn has_scratch(self) -> Self {
        self.load(&[Field::Scratch]).differs_from(Value::EMPTY.number(0))
    }

    /// Keeps the present number as [`Field::Held`], for the rest of this rule.
    pub fn hold(self, place: u8) -> Self {
        self.meta(libc::NFT_META_PRIORITY, held(place))
    }

    pub fn scratch(self, number: Field) -> Self {
        self.load(&[number]).store_scratch(REGISTER)
    }

    pub fn clear_scratch(self) -> Self {
        self.constant(held(0), &[0; 4]).store_scratch(held(0))
    }

    /// Matches if the map has the key.
    pub fn scratch_from(self, map: &Set, key: &[Field]) -> Self {
        self.fetch(map, key).store_scratch(REGISTER)
    }

    /// Matches if the map has the key. `nft` does not print this, but before Linux 6.5 a map has no plain match.
    pub fn found_in(self, map: &Set, key: &[Field]) -> Self {
        self.fetch(map, key)
    }

    /// Each packet gets the next number below `count`.
    pub fn scratch_turn(self, count: u32) -> Self {
        self.generate(libc::NFT_NG_INCREMENTAL, 0, count, REGISTER).store_scratch(REGISTER)
    }

    pub fn scratch_hash(self, of: &[Field], seed: u32, count: u32) -> Self {
        let attributes = [
            number(NFTNL_EXPR_HASH_SREG, REGISTER),
            number(NFTNL_EXPR_HASH_DREG, REGISTER),
            number(NFTNL_EXPR_HASH_LEN, length(of, self.family)),
            number(NFTNL_EXPR_HASH_MODULUS, count),
            number(NFTNL_EXPR_HASH_SEED, seed),
        ];
        self.load(of).push("hash", attributes).store_scratch(REGISTER)
    }

    /// Follows the verdict for the number that `numbers` has for the packet. The packet keeps its priority.
    pub fn follow_through(self, numbers: &Set, verdicts: &Set) -> Self {
        let borrowed = self.fetch(numbers, numbers.key).hold(0).store_scratch(REGISTER).load(&[Field::Scratch]);
        borrowed.store_scratch(held(0)).follow_by(verdicts, &[])
    }

    /// Like [`translate_by`](Self::translate_by), and leaves no number behind in the packet's priority.
    pub fn translate_by_scratch(self, endpoints: &Set, key: &[Field]) -> Self {
        self.fetch(endpoints, key).clear_scratch().translate_to_fetched()
    }

    /// Deletes the key from a dynamic map of numbers.
    pub fn forget(self, map: &Set, key: &[Field]) -> Self {
        let attributes = [
            number(NFTNL_EXPR_DYNSET_SREG_KEY, REGISTER),
            // The kernel asks for data, and ignores it.
            number(NFTNL_EXPR_DYNSET_SREG_DATA, REGISTER + length(key, self.family).div_ceil(4)),
            number(NFTNL_EXPR_DYNSET_OP, DELETE),
            text(NFTNL_EXPR_DYNSET_SET_NAME, map.name),
        ];
        self.load(&[key, &[Field::Scratch]].concat()).push("dynset", attributes)
    }

    fn store_scratch(self, register: u32) -> Self {
        let key = number(NFTNL_EXPR_META_KEY, libc::NFT_META_PRIORITY as u32);
        self.push("meta", [key, number(NFTNL_EXPR_META_SREG, register)])
    }
}
