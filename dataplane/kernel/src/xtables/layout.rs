//! A table is one run of entries, laid out as in `ip_tables.h` on a 64-bit machine. A user's chain starts
//! with an `ERROR` entry that holds its name, and a jump is the offset of the entry after that.

use nodeweir_model::Family;

pub const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
pub const NAME: usize = 32;
/// `struct ipt_getinfo` after the name: a mask of hooks, their starts, their policies, and the table's two sizes.
pub const HOOKS: usize = 0;
pub const STARTS: usize = 1;
pub const POLICIES: usize = 6;
pub const SIZE: usize = 12;
const DROP: i32 = -1;

pub struct Entry {
    pub offset: u32,
    pub bytes: Vec<u8>,
    pub chain: String,
    /// Where a standard target has its verdict, and what that is: an offset, unless it is negative.
    pub verdict: Option<(usize, i32)>,
    pub refuses_all: bool,
}

pub fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub fn parse(family: Family, info: &[u32; 13], table: &[u8]) -> Option<Vec<Entry>> {
    let offsets_at = if family == Family::V4 { 88 } else { 140 };
    let text = |bytes: &[u8]| Some(std::ffi::CStr::from_bytes_until_nul(bytes).ok()?.to_string_lossy().into_owned());
    let (mut entries, mut offset, mut chain) = (Vec::new(), 0, String::new());
    while offset < table.len() {
        let [target, length] =
            [0, 2].map(|at| bytes_at(table, offset + offsets_at + at).map(u16::from_ne_bytes).map(usize::from));
        let (target, bytes) = (target?, table.get(offset..offset + length?)?);
        let (kind, data) = (text(bytes.get(target + 2..)?)?, target + NAME);
        if let Some(hook) = (0..5).find(|hook| info[HOOKS] >> hook & 1 == 1 && info[STARTS + hook] as usize == offset) {
            chain = BUILT_IN[hook].into();
        } else if kind == "ERROR" {
            chain = text(bytes.get(data..)?)?;
        }
        let verdict = if kind.is_empty() { Some((data, i32::from_ne_bytes(bytes_at(bytes, data)?))) } else { None };
        // With no match, the target comes right after the header, whose first part holds the addresses and links.
        let unconditional = target < offsets_at + NAME && bytes.iter().take(offsets_at - 4).all(|&byte| byte == 0);
        let refuses_all = unconditional && (kind == "REJECT" || verdict.is_some_and(|it| it.1 == DROP));
        entries.push(Entry { refuses_all, offset: offset as u32, bytes: bytes.into(), chain: chain.clone(), verdict });
        offset += bytes.len();
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::{noise, seeded};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn entries_cover_the_table_or_are_refused(table in noise(400)) {
            if let Some(entries) = parse(Family::V4, &[0; 13], &table) {
                prop_assert_eq!(entries.into_iter().flat_map(|entry| entry.bytes).collect::<Vec<_>>(), table);
            }
        }
    }
}
