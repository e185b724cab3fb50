//! Addresses and ranges as Kubernetes reads them.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

/// Kubernetes reads `010.0.0.1` as decimal, and `::ffff:10.0.0.1` as IPv4.
pub fn parse_ip(text: &str) -> Result<IpAddr, String> {
    if let Ok(ip) = text.trim().parse::<IpAddr>() {
        return Ok(ip.to_canonical());
    }
    match parse_with_leading_zeros(text.trim()) {
        Some(ip) => Ok(ip.into()),
        None => Err(format!("{text:?} is not an IP address")),
    }
}

fn parse_with_leading_zeros(text: &str) -> Option<Ipv4Addr> {
    // Rust's parser of numbers would accept a sign.
    if text.contains('+') {
        return None;
    }
    let octets: Vec<u8> = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let octets: [u8; 4] = octets.try_into().ok()?;
    Some(octets.into())
}

pub fn parse_range(text: &str) -> Result<IpNet, String> {
    let range = || {
        let (ip, prefix) = text.trim().split_once('/')?;
        IpNet::new(parse_ip(ip).ok()?, prefix.parse().ok()?).ok()
    };
    match range() {
        Some(range) => Ok(range.trunc()),
        None => Err(format!("{text:?} is not a range such as 10.0.0.0/16")),
    }
}
