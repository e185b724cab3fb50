//! The vocabulary that every feature shares.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::{Index, IndexMut};

use ipnet::IpNet;

pub const IPV6_LINK_LOCAL: IpNet = IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    pub fn has(self, ip: IpAddr) -> bool {
        Self::of(ip) == self
    }

    /// The members of `ranges` that belong to this family.
    pub fn ranges(self, ranges: &[IpNet]) -> Vec<IpNet> {
        ranges.iter().filter(|range| self.has(range.addr())).copied().collect()
    }

    /// The address as a number within its family.
    pub fn number_of(ip: IpAddr) -> u128 {
        match ip {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        }
    }

    /// The inverse of [`number_of`](Self::number_of).
    pub fn address(self, number: u128) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::from_bits(number as u32).into(),
            Self::V6 => Ipv6Addr::from_bits(number).into(),
        }
    }

    pub fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    pub fn localhost(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::LOCALHOST.into(),
            Self::V6 => Ipv6Addr::LOCALHOST.into(),
        }
    }

    pub fn loopback_range(self) -> IpNet {
        let prefix = match self {
            Self::V4 => 8,
            Self::V6 => 128,
        };
        IpNet::new_assert(self.localhost(), prefix).trunc()
    }

    /// The least MTU of a link that carries this family.
    pub const fn least_mtu(self) -> u32 {
        match self {
            Self::V4 => 68,
            Self::V6 => 1280,
        }
    }

    /// The range that holds every address.
    pub fn everything(self) -> IpNet {
        IpNet::new_assert(self.unspecified(), 0)
    }

    /// Spelled as Kubernetes does.
    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerFamily<T>([T; 2]);

impl<T> PerFamily<T> {
    pub fn from_fn(value: impl FnMut(Family) -> T) -> Self {
        Self(Family::ALL.map(value))
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<Family> for PerFamily<T> {
    type Output = T;

    fn index(&self, family: Family) -> &T {
        &self.0[family as usize]
    }
}

impl<T> IndexMut<Family> for PerFamily<T> {
    fn index_mut(&mut self, family: Family) -> &mut T {
        &mut self.0[family as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn number(self) -> u8 {
        self as u8
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.number() == number)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

impl std::str::FromStr for Protocol {
    type Err = String;

    /// Kubernetes writes names in upper case and CNI in lower case.
    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("protocol {name:?} is not TCP, UDP or SCTP"))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A destination that clients use and the node translates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Frontend {
    Address {
        ip: IpAddr,
        protocol: Protocol,
        port: u16,
    },
    /// A port on the node's own addresses.
    NodePort {
        family: Family,
        protocol: Protocol,
        port: u16,
    },
}

impl Frontend {
    /// As with a socket, the unspecified address stands for all the node's addresses.
    pub fn bound_to(address: SocketAddr, protocol: Protocol) -> Self {
        let frontend = Self::Address { ip: address.ip(), protocol, port: address.port() };
        if address.ip().is_unspecified() { frontend.on_node() } else { frontend }
    }

    /// The inverse of [`bound_to`](Self::bound_to).
    pub fn socket_address(self) -> SocketAddr {
        SocketAddr::new(self.ip().unwrap_or(self.family().unspecified()), self.port())
    }

    pub fn family(self) -> Family {
        match self {
            Self::Address { ip, .. } => Family::of(ip),
            Self::NodePort { family, .. } => family,
        }
    }

    pub fn protocol(self) -> Protocol {
        match self {
            Self::Address { protocol, .. } | Self::NodePort { protocol, .. } => protocol,
        }
    }

    pub fn port(self) -> u16 {
        match self {
            Self::Address { port, .. } | Self::NodePort { port, .. } => port,
        }
    }

    pub fn ip(self) -> Option<IpAddr> {
        match self {
            Self::Address { ip, .. } => Some(ip),
            Self::NodePort { .. } => None,
        }
    }

    /// The same protocol and port on another address.
    pub fn at(self, ip: IpAddr) -> Self {
        Self::Address { ip, protocol: self.protocol(), port: self.port() }
    }

    /// The same protocol and port on the node's own addresses.
    pub fn on_node(self) -> Self {
        Self::NodePort { family: self.family(), protocol: self.protocol(), port: self.port() }
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Address { ip, protocol, port } => write!(f, "{}/{protocol}", SocketAddr::new(ip, port)),
            Self::NodePort { family, protocol, port } => write!(f, "{family} node port {port}/{protocol}"),
        }
    }
}
