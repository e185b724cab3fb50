//! A legacy iptables table is refused, or its entries cover it and hold their verdicts.
#![no_main]

#[expect(dead_code, reason = "writing is not fuzzed")]
#[path = "../../dataplane/kernel/src/xtables/layout.rs"]
mod layout;

use nodeweir_model::Family;

libfuzzer_sys::fuzz_target!(|input: ([u32; 13], &[u8])| {
    let (info, table) = input;
    for entries in Family::ALL.into_iter().filter_map(|family| layout::parse(family, &info, table)) {
        assert!(entries.iter().all(|entry| entry.verdict.is_none_or(|(at, _)| at + 4 <= entry.bytes.len())));
        assert!(entries.iter().flat_map(|entry| &entry.bytes).eq(table));
    }
});
