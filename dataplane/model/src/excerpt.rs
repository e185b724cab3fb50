//! Keeps users' text from flooding a log.

/// In bytes, of each end.
const KEPT: usize = 200;

/// The text, or its two ends if it is long. A message has its subject at the start, and its cause at the end.
pub fn excerpt(text: &str) -> String {
    if text.len() <= 3 * KEPT {
        return text.into();
    }
    let start = &text[..text.floor_char_boundary(KEPT)];
    let end = &text[text.ceil_char_boundary(text.len() - KEPT)..];
    format!("{start}[{} more bytes]{end}", text.len() - start.len() - end.len())
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::arbitrary::seeded(200))]

    #[test]
    fn an_excerpt_is_short_and_keeps_both_ends(middle in ".{0,1000}") {
        let short = excerpt(&format!("subject {middle} cause"));
        proptest::prop_assert!(short.len() <= 3 * KEPT && short.starts_with("subject") && short.ends_with("cause"));
    }
}
