//! ttrpc framing inside NRI's multiplexer. Each of the two connections is a byte stream that may be split anywhere.

use std::io;

/// The runtime calls us on this connection.
pub const PLUGIN: u32 = 1;
/// We call the runtime on this connection.
pub const RUNTIME: u32 = 2;
pub const REQUEST: u8 = 1;
pub const RESPONSE: u8 = 2;
const MAX_BODY: usize = 4 << 20;
const OUTER_HEADER: usize = 8;
const INNER_HEADER: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub connection: u32,
    pub stream: u32,
    pub kind: u8,
    pub body: Vec<u8>,
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let length = self.body.len() as u32;
        let headers =
            [self.connection, length + INNER_HEADER as u32, length, self.stream].map(u32::to_be_bytes).concat();
        [&headers[..], &[self.kind, 0], &self.body].concat()
    }
}

#[derive(Default)]
pub struct Decoder {
    socket: Vec<u8>,
    connections: [Vec<u8>; 2],
}

impl Decoder {
    /// The frames that `bytes` complete.
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<Vec<Frame>> {
        self.socket.extend(bytes);
        let mut frames = Vec::new();
        while let Some(part) = take(&mut self.socket, OUTER_HEADER, 4)? {
            let connection = word(&part, 0);
            let Some(buffer) = self.connections.get_mut((connection as usize).wrapping_sub(1)) else { continue };
            buffer.extend(&part[OUTER_HEADER..]);
            while let Some(message) = take(buffer, INNER_HEADER, 0)? {
                frames.push(Frame {
                    connection,
                    stream: word(&message, 4),
                    kind: message[8],
                    body: message[INNER_HEADER..].into(),
                });
            }
        }
        Ok(frames)
    }
}

/// Takes a header and its body from `buffer`, once both have arrived.
fn take(buffer: &mut Vec<u8>, header: usize, length_at: usize) -> io::Result<Option<Vec<u8>>> {
    if buffer.len() < header {
        return Ok(None);
    }
    let length = word(buffer, length_at) as usize;
    if length > MAX_BODY + INNER_HEADER {
        return Err(io::Error::other(format!("a frame of {length} bytes is larger than 4 MiB")));
    }
    Ok((buffer.len() >= header + length).then(|| buffer.drain(..header + length).collect()))
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::{noise, seeded};
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn frames_survive_any_cuts(bodies in vec(vec(any::<u8>(), 0..40), 1..5), inner in 1..30_usize, outer in 1..30_usize) {
            let frames: Vec<_> = (0..).zip(bodies).map(|(stream, body)| Frame { connection: PLUGIN, stream, kind: REQUEST, body }).collect();
            let stream: Vec<_> = frames.iter().flat_map(|frame| frame.encode().split_off(OUTER_HEADER)).collect();
            let wrap = |part: &[u8]| [&[PLUGIN, part.len() as u32].map(u32::to_be_bytes).concat(), part].concat();
            let socket: Vec<_> = stream.chunks(inner).flat_map(wrap).collect();
            let mut decoder = Decoder::default();
            prop_assert_eq!(socket.chunks(outer).flat_map(|part| decoder.push(part).unwrap()).collect::<Vec<_>>(), frames);
        }

        #[test]
        fn noise_yields_no_more_than_it_brings(noise in noise(200)) {
            let frames = Decoder::default().push(&noise).unwrap_or_default();
            prop_assert!(frames.iter().map(|frame| frame.body.len() + INNER_HEADER).sum::<usize>() <= noise.len());
        }
    }

    #[test]
    fn a_huge_frame_is_refused_at_its_header() {
        assert!(Decoder::default().push(&[0, 0, 0, 1, 0xff, 0, 0, 0]).is_err());
    }
}
