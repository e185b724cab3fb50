//! The addresses of one range, and the order in which they are handed out.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::Deserialize;

/// A range's first address is unused, its second is the gateway, and IPv4's last is unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Pool(IpNet);

impl TryFrom<String> for Pool {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::try_from(
            text.trim().parse::<IpNet>().map_err(|_| format!("{text:?} is not a range such as 10.244.1.0/24"))?,
        )
    }
}

impl TryFrom<IpNet> for Pool {
    type Error = String;

    fn try_from(range: IpNet) -> Result<Self, String> {
        let first = range.network();
        if range.prefix_len() + 2 > range.max_prefix_len() {
            Err(format!("range {range} is too small for a gateway and a pod"))
        } else if first.is_unspecified() || first.is_loopback() || first.is_multicast() {
            Err(format!("range {range} does not hold addresses that a pod can have"))
        } else {
            Ok(Self(range.trunc()))
        }
    }
}

impl Pool {
    pub fn range(self) -> IpNet {
        self.0
    }

    pub fn gateway(self) -> IpAddr {
        self.address(bits(self.0.network()) + 1)
    }

    pub fn pod_addresses(self) -> RangeInclusive<IpAddr> {
        let last = bits(self.0.broadcast()) - u128::from(self.0.addr().is_ipv4());
        self.address(bits(self.gateway()) + 1)..=self.address(last)
    }

    fn address(self, bits: u128) -> IpAddr {
        match self.0 {
            IpNet::V4(_) => Ipv4Addr::from_bits(bits as u32).into(),
            IpNet::V6(_) => Ipv6Addr::from_bits(bits).into(),
        }
    }
}

fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}
