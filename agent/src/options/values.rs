//! Values as Kubernetes' programs write them, in flags and in files alike.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use nodeweir_model::services::Name;
use serde::{Deserialize, Serialize};

/// Kubernetes reads `010.0.0.1` as decimal, and `::ffff:10.0.0.1` as IPv4.
pub fn parse_ip(text: &str) -> Result<IpAddr, String> {
    let padded = || {
        let octet = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
        let octets: Vec<u8> = text.trim().split('.').map(octet).collect::<Option<_>>()?;
        Some(Ipv4Addr::from(<[u8; 4]>::try_from(octets).ok()?).into())
    };
    text.trim()
        .parse()
        .ok()
        .or_else(padded)
        .map(|ip: IpAddr| ip.to_canonical())
        .ok_or_else(|| format!("{text:?} is not an IP address"))
}

pub fn parse_range(text: &str) -> Result<IpNet, String> {
    let range = || {
        let (ip, prefix) = text.trim().split_once('/')?;
        IpNet::new(parse_ip(ip).ok()?, prefix.parse().ok()?).ok()
    };
    range().map(|range| range.trunc()).ok_or_else(|| format!("{text:?} is not a range such as 10.0.0.0/16"))
}

pub fn parse_name(text: &str) -> Result<Name, String> {
    let plain = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    let parts = text.split_once('/').filter(|(namespace, name)| plain(namespace) && plain(name));
    parts.map(|(namespace, name)| Name::new(namespace, name)).ok_or_else(|| format!("{text:?} is not NAMESPACE/NAME"))
}

/// Makes serde use a type's `FromStr` and `Display`.
macro_rules! textual {
    ($name:ty) => {
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(text: D) -> Result<Self, D::Error> {
                String::deserialize(text)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }
    };
}
pub(super) use textual;

/// Ranges with commas between them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(pub Vec<IpNet>);
textual!(Ranges);

impl FromStr for Ranges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(',').filter(|part| !part.trim().is_empty()).map(parse_range).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(IpNet::to_string).collect::<Vec<_>>().join(","))
    }
}

/// A duration as Go writes it, such as `1h30m0s`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span(pub Duration);
textual!(Span);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Unlike Go, the library lets a last number go without its unit.
        let has_unit = text == "0" || text.ends_with(char::is_alphabetic);
        let parsed = text.parse::<kube::core::Duration>().ok().filter(|it| has_unit && !it.is_negative());
        // The bound keeps deadlines that are computed from it from overflowing.
        let usable = parsed.map(Duration::from).filter(|it| it.as_secs() <= i32::MAX as u64);
        usable.map(Self).ok_or_else(|| format!("{text:?} is not a duration such as 30s or 1h30m"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}s", self.0.as_secs_f64())
    }
}

/// `address:port`, where either may be left to its default. Empty is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindAddress {
    Off,
    At { ip: Option<IpAddr>, port: Option<u16> },
}
textual!(BindAddress);

impl BindAddress {
    /// Applies one of the deprecated port flags. Port zero turns the listener off.
    pub fn with_port(address: Option<Self>, port: Option<u16>) -> Option<Self> {
        match (address, port) {
            (_, None) | (Some(Self::Off | Self::At { port: Some(_), .. }), Some(1..)) => address,
            (_, Some(0)) => Some(Self::Off),
            (Some(Self::At { ip, .. }), port) => Some(Self::At { ip, port }),
            (None, port) => Some(Self::At { ip: None, port }),
        }
    }
}

impl FromStr for BindAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let at = |ip, port| Self::At { ip: Some(ip), port };
        let everywhere = text
            .strip_prefix(':')
            .and_then(|port| port.parse().ok())
            .map(|port| at(Ipv4Addr::UNSPECIFIED.into(), Some(port)));
        let whole = text.parse().ok().map(|address: SocketAddr| at(address.ip(), Some(address.port())));
        let found =
            whole.or(everywhere).or(text.parse().ok().map(|ip| at(ip, None))).or(text.is_empty().then_some(Self::Off));
        found.ok_or_else(|| format!("{text:?} is not an address such as 127.0.0.1:10249"))
    }
}

impl fmt::Display for BindAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::At { ip: Some(ip), port: Some(port) } => SocketAddr::new(ip, port).fmt(f),
            Self::At { ip: Some(ip), port: None } => ip.fmt(f),
            Self::At { ip: None, port: Some(port) } => write!(f, ":{port}"),
            Self::At { ip: None, port: None } | Self::Off => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// As Go reads a boolean flag.
pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err(format!("{text:?} is not true or false")),
    }
}

/// A flag that stands alone or takes `=true` or `=false`.
pub trait Switch {
    fn switch(self, default: bool) -> Self;
}

impl Switch for clap::Arg {
    fn switch(self, default: bool) -> Self {
        let flag =
            self.action(clap::ArgAction::Set).required(false).num_args(0..=1).require_equals(true).value_name("BOOL");
        flag.value_parser(parse_switch).default_missing_value("true").default_value(if default {
            "true"
        } else {
            "false"
        })
    }
}
