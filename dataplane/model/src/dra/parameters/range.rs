//! The addresses that a class leases to its claims.

use std::iter::successors;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::text;
use crate::Pool;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Range {
    pub cidr: IpNet,
    pool: Pool,
    start: IpAddr,
    end: IpAddr,
    /// In order.
    exclude: Vec<IpNet>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a range such as 10.1.0.0/24, or {cidr, start, end, exclude}")]
struct Fields {
    cidr: Pool,
    #[serde(default, deserialize_with = "text::parsed_if_given")]
    start: Option<IpAddr>,
    #[serde(default, deserialize_with = "text::parsed_if_given")]
    end: Option<IpAddr>,
    #[serde(default, deserialize_with = "text::ranges")]
    exclude: Vec<IpNet>,
}

impl TryFrom<Value> for Range {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let Fields { cidr: pool, start, end, exclude } = match value {
            Value::String(cidr) => Fields { cidr: cidr.try_into()?, start: None, end: None, exclude: Vec::new() },
            fields => serde_path_to_error::deserialize(fields).map_err(|error| error.to_string())?,
        };
        let cidr = pool.range();
        let (first, last) = pool.pod_addresses().into_inner();
        let start = start.unwrap_or(first);
        let end = end.unwrap_or(last);
        for (field, ip) in [("start", start), ("end", end)] {
            require!((pool.gateway()..=last).contains(&ip), "{field}: {ip} is not a host address of {cidr}");
        }
        require!(start <= end, "start: {start} comes after the end, {end}");
        for excluded in &exclude {
            require!(cidr.contains(excluded), "exclude: {excluded} is not in {cidr}");
        }
        Ok(Self { cidr, pool, start, end, exclude: IpNet::aggregate(&exclude) })
    }
}

impl Range {
    pub fn leases(&self, ip: IpAddr) -> bool {
        (self.start..=self.end).contains(&ip) && !self.excludes(ip)
    }

    /// Whether the address is known to be no pod's: it is excluded, the gateway's, or the subnet's own.
    pub fn reserves(&self, ip: IpAddr) -> bool {
        self.excludes(ip) || !self.pool.pod_addresses().contains(&ip)
    }

    fn excludes(&self, ip: IpAddr) -> bool {
        self.exclude.iter().any(|range| range.contains(&ip))
    }

    /// Yields every address once, starting after `cursor` and wrapping around.
    pub fn candidates(&self, cursor: Option<IpAddr>) -> impl Iterator<Item = IpAddr> {
        let cursor = cursor.filter(|&ip| self.leases(ip)).unwrap_or(self.end);
        let from = |first: Option<IpAddr>| {
            successors(first.and_then(|ip| self.first_from(ip)), |&ip| self.first_from(next(ip)?))
        };
        from(next(cursor)).chain(from(Some(self.start)).take_while(move |&ip| ip <= cursor))
    }

    /// Jumps over what is excluded, since in IPv6 that can be too much to walk through.
    fn first_from(&self, ip: IpAddr) -> Option<IpAddr> {
        let mut first = ip;
        for range in &self.exclude {
            if range.contains(&first) {
                first = next(range.broadcast())?;
            }
        }
        (first <= self.end).then_some(first)
    }
}

fn next(ip: IpAddr) -> Option<IpAddr> {
    Some(match ip {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits().checked_add(1)?).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits().checked_add(1)?).into(),
    })
}
