//! The message by which either end gives a session up. A router then drops that session's routes at once.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    /// With the subcode.
    code: [u8; 2],
    data: Vec<u8>,
}

impl Notification {
    pub const NOT_SYNCHRONIZED: Self = Self::of(1, 1);
    pub const BAD_LENGTH: Self = Self::of(1, 2);
    pub const BAD_TYPE: Self = Self::of(1, 3);
    pub const MALFORMED_OPEN: Self = Self::of(2, 0);
    pub const UNSUPPORTED_VERSION: Self = Self::of(2, 1);
    pub const BAD_PEER_AS: Self = Self::of(2, 2);
    pub const BAD_IDENTIFIER: Self = Self::of(2, 3);
    pub const UNSUPPORTED_PARAMETER: Self = Self::of(2, 4);
    pub const UNACCEPTABLE_HOLD_TIME: Self = Self::of(2, 6);
    pub const HOLD_TIMER_EXPIRED: Self = Self::of(4, 0);
    pub const UNEXPECTED_MESSAGE: Self = Self::of(5, 0);
    pub const TOO_MANY_PREFIXES: Self = Self::of(6, 1);
    pub const SHUTDOWN: Self = Self::of(6, 2);
    pub const DECONFIGURED: Self = Self::of(6, 3);
    /// RFC 9384.
    pub const BFD_DOWN: Self = Self::of(6, 10);

    const fn of(code: u8, subcode: u8) -> Self {
        Self { code: [code, subcode], data: Vec::new() }
    }

    pub(super) fn with(self, data: &[u8]) -> Self {
        Self { data: data.to_vec(), ..self }
    }

    /// Whether the two have one code and subcode.
    pub fn is(&self, other: &Self) -> bool {
        self.code == other.code
    }

    pub(super) fn read(body: &[u8]) -> Self {
        Self { code: body.first_chunk().copied().unwrap_or_default(), data: Vec::new() }
    }

    pub(super) fn body(&self) -> Vec<u8> {
        [&self.code[..], &self.data].concat()
    }
}

impl fmt::Display for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.code {
            [1, _] => "a malformed message header",
            [2, 1] => "an unsupported version",
            [2, 2] => "a wrong AS number",
            [2, 3] => "a bad BGP identifier",
            [2, 6] => "an unacceptable hold time",
            [2, 7] => "a missing capability",
            [2, _] => "an unacceptable OPEN",
            [3, _] => "an unacceptable UPDATE",
            [4, _] => "silence for the whole hold time",
            [5, _] => "an unexpected message",
            [6, 1] => "too many prefixes",
            [6, 2] => "a shutdown",
            [6, 3] => "the neighbour's removal",
            [6, 4] => "an operator's reset",
            [6, 5] => "a rejected connection",
            [6, 6] => "a change of configuration",
            [6, 7] => "a second connection",
            [6, 10] => "BFD's loss of contact",
            _ => "another cause",
        };
        write!(f, "{meaning} (NOTIFICATION {}/{})", self.code[0], self.code[1])
    }
}
