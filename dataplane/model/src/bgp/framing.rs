//! The header that every message has, and the parts of one with a type and a length.

use super::notification::Notification;
use crate::Family;

const MARKER: [u8; 16] = [0xff; 16];
pub const HEADER: usize = 19;
pub const LONGEST: usize = 4096;
pub const UNICAST: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Open = 1,
    Update = 2,
    Notification = 3,
    Keepalive = 4,
    RouteRefresh = 5,
}

pub struct Message<'a> {
    pub kind: Kind,
    pub body: &'a [u8],
}

/// The address family identifier.
pub fn afi(family: Family) -> [u8; 2] {
    match family {
        Family::V4 => [0, 1],
        Family::V6 => [0, 2],
    }
}

pub fn family_of(identifier: [u8; 2]) -> Option<Family> {
    Family::ALL.into_iter().find(|&family| afi(family) == identifier)
}

pub fn write(kind: Kind, body: &[u8], out: &mut Vec<u8>) {
    out.extend(MARKER);
    out.extend(((HEADER + body.len()) as u16).to_be_bytes());
    out.push(kind as u8);
    out.extend(body);
}

/// Takes a message off the front of `stream`, or nothing if that has only a part of one.
pub fn read<'a>(stream: &mut &'a [u8]) -> Result<Option<Message<'a>>, Notification> {
    let Some(&[ref marker @ .., high, low, kind]) = stream.first_chunk::<HEADER>() else { return Ok(None) };
    if *marker != MARKER {
        return Err(Notification::NOT_SYNCHRONIZED);
    }
    let (kind, lengths) = match kind {
        1 => (Kind::Open, 29..=LONGEST),
        2 => (Kind::Update, 23..=LONGEST),
        3 => (Kind::Notification, 21..=LONGEST),
        4 => (Kind::Keepalive, HEADER..=HEADER),
        5 => (Kind::RouteRefresh, 23..=LONGEST),
        _ => return Err(Notification::BAD_TYPE.with(&[kind])),
    };
    let length = u16::from_be_bytes([high, low]).into();
    if !lengths.contains(&length) {
        return Err(Notification::BAD_LENGTH.with(&[high, low]));
    }
    Ok(stream.split_off(..length).map(|message| Message { kind, body: &message[HEADER..] }))
}
