use std::net::{IpAddr, SocketAddr};

use nodeweir_model::{Family, Frontend, Protocol};

/// A key or a datum as the kernel's registers hold it: each part padded to four bytes.
#[derive(Clone, Copy, Debug)]
#[repr(C)] // The bytes come first, and so are aligned for any integer.
pub struct Value {
    bytes: [u8; Self::CAPACITY],
    length: usize,
}

impl Value {
    /// `NFT_DATA_VALUE_MAXLEN`.
    pub const CAPACITY: usize = 64;
    pub const EMPTY: Self = Self { bytes: [0; Self::CAPACITY], length: 0 };

    pub fn of(bytes: &[u8]) -> Self {
        Self::EMPTY.and(bytes)
    }

    fn and(mut self, part: &[u8]) -> Self {
        let start = self.length.next_multiple_of(4);
        self.length = start + part.len();
        self.bytes[start..self.length].copy_from_slice(part);
        self
    }

    pub fn ip(self, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => self.and(&ip.octets()),
            IpAddr::V6(ip) => self.and(&ip.octets()),
        }
    }

    pub fn number(self, number: u32) -> Self {
        self.and(&number.to_ne_bytes())
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.and(&[protocol.number()]).and(&[])
    }

    pub fn port(self, port: u16) -> Self {
        self.and(&port.to_be_bytes()).and(&[])
    }

    /// The next big-endian number of this length, unless this is the largest.
    pub(super) fn successor(mut self) -> Option<Self> {
        let carried_to = self.as_bytes().iter().rposition(|&byte| byte != u8::MAX)?;
        self.bytes[carried_to] += 1;
        self.bytes[carried_to + 1..].fill(0);
        Some(self)
    }

    /// The start of all [`CAPACITY`](Self::CAPACITY) bytes.
    pub fn as_ptr(&self) -> *const u8 {
        self.bytes.as_ptr()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl From<IpAddr> for Value {
    fn from(ip: IpAddr) -> Self {
        Self::EMPTY.ip(ip)
    }
}

/// A port on its own, which has no padding.
impl From<u16> for Value {
    fn from(port: u16) -> Self {
        Self::of(&port.to_be_bytes())
    }
}

impl From<SocketAddr> for Value {
    fn from(endpoint: SocketAddr) -> Self {
        Self::from(endpoint.ip()).port(endpoint.port())
    }
}

impl From<Frontend> for Value {
    fn from(frontend: Frontend) -> Self {
        frontend.ip().map_or(Self::EMPTY, Self::from).protocol(frontend.protocol()).port(frontend.port())
    }
}

pub fn address(key: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(key).map(IpAddr::from).or(<[u8; 16]>::try_from(key).map(IpAddr::from)).ok()
}

/// The inverse of `Value::from`.
pub fn frontend(family: Family, key: &[u8]) -> Option<Frontend> {
    let (address, &[protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    let protocol = Protocol::from_number(protocol)?;
    let port = u16::from_be_bytes([high, low]);
    Some(self::address(address).map_or(Frontend::NodePort { family, protocol, port }, |ip| Frontend::Address {
        ip,
        protocol,
        port,
    }))
}

/// The inverse of `Value::from`.
pub fn endpoint(data: &[u8]) -> Option<SocketAddr> {
    let (ip, &[high, low, _, _]) = data.split_last_chunk()?;
    Some(SocketAddr::new(address(ip)?, u16::from_be_bytes([high, low])))
}
