//! Messages and attributes as bytes, which are read in place.
//!
//! The fuzz target includes this file, so it imports nothing from its crate.

use std::io;

use netlink_packet_core::{NetlinkBuffer, NetlinkDeserializable, NetlinkMessage, NetlinkPayload, NlaBuffer};

const HEADER: usize = 16;
/// Netfilter and generic netlink each have a header of this size before the attributes.
const FAMILY_HEADER: usize = 4;

pub fn request(kind: u16, family_header: [u8; FAMILY_HEADER], flags: i32, attributes: &[u8]) -> Vec<u8> {
    bare_request(kind, flags, &[&family_header, attributes].concat())
}

/// For a family that has no header of its own.
pub fn bare_request(kind: u16, flags: i32, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [&[0; HEADER], payload].concat();
    let length = bytes.len() as u32;
    let mut header = NetlinkBuffer::new(&mut bytes);
    header.set_length(length);
    header.set_message_type(kind);
    header.set_flags((libc::NLM_F_REQUEST | flags) as u16);
    bytes
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[u8]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, attributes)
}

pub fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    pub sequence: u32,
    flags: u16,
    /// With the header.
    bytes: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn all(mut datagram: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let buffer = NetlinkBuffer::new_checked(datagram).ok()?;
            let bytes = &datagram[..buffer.length() as usize];
            datagram = datagram.get(bytes.len().next_multiple_of(4)..).unwrap_or_default();
            Some(Self { kind: buffer.message_type(), sequence: buffer.sequence_number(), flags: buffer.flags(), bytes })
        })
    }

    pub fn payload(self) -> &'a [u8] {
        &self.bytes[HEADER..]
    }

    /// `None` for what the parser does not understand, so that one exotic link does not hide the others.
    pub fn decode<M: NetlinkDeserializable>(self) -> Option<M> {
        match NetlinkMessage::deserialize(self.bytes).ok()?.payload {
            NetlinkPayload::InnerMessage(message) => Some(message),
            _ => None,
        }
    }

    /// A concurrent change has interrupted the dump that this is part of.
    pub fn is_interrupted(self) -> bool {
        i32::from(self.flags) & libc::NLM_F_DUMP_INTR != 0
    }

    /// The outcome, if this message ends an answer.
    pub fn outcome(self) -> Option<io::Result<()>> {
        let code = self.payload().first_chunk().map_or(0, |&code| i32::from_ne_bytes(code));
        let outcome = || if code < 0 { Err(io::Error::from_raw_os_error(code.saturating_neg())) } else { Ok(()) };
        matches!(self.kind.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE).then(outcome)
    }

    pub fn attributes(self) -> Attributes<'a> {
        Attributes(self.payload().get(FAMILY_HEADER..).unwrap_or_default())
    }
}

/// A run of attributes, or the value of one.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn all(self) -> impl Iterator<Item = (u16, Self)> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let buffer = NlaBuffer::new_checked(rest).ok()?;
            let value = &rest[4..buffer.length().into()];
            rest = rest.get(usize::from(buffer.length()).next_multiple_of(4)..).unwrap_or_default();
            Some((buffer.kind(), Self(value)))
        })
    }

    pub fn get(self, kind: u16) -> Option<Self> {
        self.all().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.0.try_into().ok()
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.get(kind)?.0).ok()?.to_str().ok()
    }
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::{noise, seeded};
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// The bytes that are values and not headers, to any depth.
    fn leaves(attributes: Attributes) -> usize {
        attributes
            .all()
            .map(|(kind, value)| {
                leaves(value).max(value.0.len()).max(attributes.text(kind).map_or(0, str::len).min(value.0.len()))
            })
            .sum()
    }

    #[test]
    fn the_lowest_error_code_is_still_an_error() {
        let bytes = request(libc::NLMSG_ERROR as u16, i32::MIN.to_ne_bytes(), 0, &[]);
        let message = Message::all(&bytes).next().unwrap();
        assert!(message.outcome().unwrap().is_err());
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn noise_is_read_within_its_bounds(datagram in noise(200)) {
            let read = Message::all(&datagram).filter(|it| it.outcome().is_none()).map(|it| leaves(it.attributes())).sum::<usize>();
            prop_assert!(read.max(leaves(Attributes(&datagram))) <= datagram.len());
        }

        #[test]
        fn attributes_come_back_as_they_were_written(written in vec((0..0x3fff_u16, noise(9)), 0..6)) {
            let bytes: Vec<_> = written.iter().flat_map(|(kind, value)| nested(*kind, value)).collect();
            let request = request(1, [2, 0, 0, 0], 0, &bytes);
            let read = Message::all(&request).flat_map(|it| it.attributes().all()).map(|(kind, value)| (kind, value.0.to_vec()));
            prop_assert_eq!(read.collect::<Vec<_>>(), written);
        }
    }
}
