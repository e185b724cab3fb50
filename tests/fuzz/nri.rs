//! The frames in a stream do not depend on where it is cut, and survive being written again.
#![no_main]

#[expect(dead_code, reason = "the constants are for the session")]
#[path = "../../agent/src/features/dra/nri/frames.rs"]
mod frames;

use frames::{Decoder, Frame};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&cut, stream)) = bytes.split_first() else { return };
    let mut decoder = Decoder::default();
    let in_parts: Result<Vec<_>, _> = stream.chunks(usize::from(cut) + 1).map(|part| decoder.push(part)).collect();
    let whole = Decoder::default().push(stream).ok();
    assert_eq!(whole, in_parts.ok().map(|parts| parts.concat()));

    let frames = whole.unwrap_or_default();
    let written: Vec<_> = frames.iter().flat_map(Frame::encode).collect();
    assert_eq!(Decoder::default().push(&written).unwrap(), frames);
});
