//! The settings of a session. The agent stores these.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub router: Router,
    pub port: u16,
    /// `None` leaves the choice to the kernel.
    pub source: Option<IpAddr>,
    pub own_asn: u32,
    pub router_asn: u32,
    pub hold_seconds: u16,
    pub is_multihop: bool,
    pub uses_bfd: bool,
    pub password: Option<Password>,
}

impl Peer {
    pub fn is_internal(&self) -> bool {
        self.own_asn == self.router_asn
    }

    /// The TTL of the session's packets.
    pub fn hop_limit(&self) -> u8 {
        if self.is_internal() || self.is_multihop { u8::MAX } else { 1 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Router {
    Address(IpAddr),
    /// The one that advertises itself on the link with this name.
    Interface(String),
}

impl fmt::Display for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Interface(name) => write!(f, "{}", name.escape_debug()),
        }
    }
}

/// The key of TCP's MD5 signatures (RFC 2385).
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct Password(Vec<u8>);

impl Password {
    /// The kernel takes no more.
    const LONGEST: usize = 80;

    /// An editor or `echo` leaves a line's end in a Secret, and no router's password can have one.
    pub fn new(bytes: &[u8]) -> Result<Self, String> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let length = bytes.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1);
        match length {
            1..=Self::LONGEST => Ok(Self(bytes[..length].to_vec())),
            _ => Err(format!("a password must have 1 to {} bytes", Self::LONGEST)),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password")
    }
}

#[test]
fn a_password_is_the_same_however_its_file_was_saved() {
    for saved in ["a b ", "a b \n", "a b \r\n", "\u{feff}a b \r\n"] {
        assert_eq!(Password::new(saved.as_bytes()).unwrap().as_bytes(), b"a b ");
    }
    assert!(Password::new(b"\n").is_err() && Password::new(&[b'x'; 81]).is_err());
}
