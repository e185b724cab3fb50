//! Values as Kubernetes' programs write them, in flags and in files alike.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use nodeweir_model::services::Name;
use serde::{Deserialize, Serialize};

use super::addresses::parse_range;

pub fn parse_name(text: &str) -> Result<Name, String> {
    let is_plain = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    match text.split_once('/') {
        Some((namespace, name)) if is_plain(namespace) && is_plain(name) => Ok(Name::new(namespace, name)),
        _ => Err(format!("{text:?} is not NAMESPACE/NAME")),
    }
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
        // The bound keeps deadlines that are computed from it from overflowing.
        let longest = i32::MAX as u64;
        match text.parse::<kube::core::Duration>() {
            Ok(parsed) if has_unit && !parsed.is_negative() && Duration::from(parsed).as_secs() <= longest => {
                Ok(Self(parsed.into()))
            }
            _ => Err(format!("{text:?} is not a duration such as 30s or 1h30m")),
        }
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
    /// Fills in what is left to the default. Returns `None` if the listener is off.
    pub fn resolve(address: Option<Self>, default: SocketAddr) -> Option<SocketAddr> {
        match address {
            None => Some(default),
            Some(Self::Off) => None,
            Some(Self::At { ip, port }) => {
                Some(SocketAddr::new(ip.unwrap_or(default.ip()), port.unwrap_or(default.port())))
            }
        }
    }

    /// Applies one of kube-proxy's deprecated port flags. Port zero turns the listener off.
    pub fn with_port(address: Option<Self>, port: Option<u16>) -> Option<Self> {
        let Some(port) = port else { return address };
        if port == 0 {
            return Some(Self::Off);
        }
        match address {
            None => Some(Self::At { ip: None, port: Some(port) }),
            Some(Self::At { ip, port: None }) => Some(Self::At { ip, port: Some(port) }),
            Some(Self::Off | Self::At { port: Some(_), .. }) => address,
        }
    }
}

impl FromStr for BindAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            Ok(Self::Off)
        } else if let Ok(address) = text.parse::<SocketAddr>() {
            Ok(Self::At { ip: Some(address.ip()), port: Some(address.port()) })
        } else if let Some(Ok(port)) = text.strip_prefix(':').map(str::parse) {
            Ok(Self::At { ip: Some(Ipv4Addr::UNSPECIFIED.into()), port: Some(port) })
        } else if let Ok(ip) = text.parse() {
            Ok(Self::At { ip: Some(ip), port: None })
        } else {
            Err(format!("{text:?} is not an address such as 127.0.0.1:10249"))
        }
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
        let default = if default { "true" } else { "false" };
        self.action(clap::ArgAction::Set)
            .required(false)
            .num_args(0..=1)
            .require_equals(true)
            .value_name("BOOL")
            .value_parser(parse_switch)
            .default_missing_value("true")
            .default_value(default)
    }
}
