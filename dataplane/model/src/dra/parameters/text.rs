//! The parameters that users write as text. Unlike the types' own errors, these show the value.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// One of a device's own settings, such as `ipv4.arp_ignore`. No other file can be named.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct Sysctl(String);

impl TryFrom<String> for Sysctl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let setting = text.strip_prefix("ipv4.").or(text.strip_prefix("ipv6.")).unwrap_or_default();
        let is_plain = !setting.is_empty() && setting.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        require!(is_plain, "{text:?} is not a setting of the device itself, such as ipv4.arp_ignore");
        Ok(Self(text))
    }
}

impl Sysctl {
    pub fn path(&self, link: &str) -> String {
        format!("net/{}", self.0.replace('.', &format!("/conf/{link}/")))
    }
}

impl Display for Sysctl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn parse<T: FromStr<Err: Display>, E: Error>(text: &str) -> Result<T, E> {
    text.trim().parse().map_err(|error| E::custom(format_args!("{text:?}: {error}")))
}

/// An address stands for the range of itself.
fn range<E: Error>(text: &str) -> Result<IpNet, E> {
    if text.contains('/') {
        parse(text).map(|range: IpNet| range.trunc())
    } else {
        parse::<IpAddr, E>(text).map(Into::into)
    }
}

fn given<'de, D: Deserializer<'de>>(text: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(text)?.filter(|text| !text.is_empty()))
}

pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(text: D) -> Result<T, D::Error> {
    parse(&String::deserialize(text)?)
}

pub fn parsed_if_given<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(text: D) -> Result<Option<T>, D::Error> {
    given(text)?.as_deref().map(parse).transpose()
}

pub fn range_if_given<'de, D: Deserializer<'de>>(text: D) -> Result<Option<IpNet>, D::Error> {
    given(text)?.as_deref().map(range).transpose()
}

pub fn ranges<'de, D: Deserializer<'de>>(texts: D) -> Result<Vec<IpNet>, D::Error> {
    Option::<Vec<String>>::deserialize(texts)?.iter().flatten().map(|text| range(text)).collect()
}

pub fn addresses<'de, D: Deserializer<'de>>(texts: D) -> Result<Vec<IpNet>, D::Error> {
    let with_prefix = |text: &String| {
        if text.contains('/') {
            parse(text)
        } else {
            Err(Error::custom(format_args!("{text:?} lacks a prefix length, such as /24")))
        }
    };
    Option::<Vec<String>>::deserialize(texts)?.iter().flatten().map(with_prefix).collect()
}

/// YAML makes a number of a value without quotes.
pub fn sysctls<'de, D: Deserializer<'de>>(map: D) -> Result<BTreeMap<Sysctl, i64>, D::Error> {
    let entry = |(name, value): (Sysctl, Value)| {
        let number = value.as_i64().or_else(|| value.as_str()?.trim().parse().ok());
        let number = number.ok_or_else(|| Error::custom(format_args!("{name}: {value} is not a whole number")))?;
        Ok((name, number))
    };
    Option::<BTreeMap<_, _>>::deserialize(map)?.into_iter().flatten().map(entry).collect()
}
