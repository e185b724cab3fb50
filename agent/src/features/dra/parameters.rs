//! The opaque parameters of classes and claims. A claim's are a tenant's input.

use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_cni::Pool;
use nodeweir_link::Mac;
use nodeweir_model::Family;
use serde::{Deserialize, Serialize};

const MAX_ADDRESSES: usize = 16;
const MAX_ROUTES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The whole NIC moves into the pod.
    #[default]
    Move,
    Macvlan,
    Ipvlan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RouteEntry {
    #[serde(deserialize_with = "parsed")]
    pub destination: IpNet,
    #[serde(default, deserialize_with = "parsed_if_given")]
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Interface {
    pub name: Option<String>,
    pub mtu: Option<u32>,
    #[serde(deserialize_with = "parsed_if_given")]
    pub hardware_addr: Option<Mac>,
    #[serde(deserialize_with = "each_parsed")]
    pub addresses: Vec<IpNet>,
}

/// What a class lets its claims set. If it has `limits`, a claim may set only the interface name and what they allow.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Limits {
    #[serde(deserialize_with = "each_parsed")]
    addresses: Vec<IpNet>,
    hardware_addr: bool,
    max_mtu: u32,
    routes: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Parameters {
    /// Accepted because Kubernetes suggests `apiVersion` and `kind` in opaque parameters.
    api_version: Option<String>,
    kind: Option<String>,
    pub interface: Interface,
    pub routes: Vec<RouteEntry>,
    pub mode: Option<Mode>,
    pub ranges: Vec<Pool>,
    pub guard: Option<bool>,
    limits: Option<Limits>,
}

macro_rules! require {
    ($condition:expr, $($problem:tt)+) => {
        if !$condition {
            return Err(format!($($problem)+));
        }
    };
}

impl Parameters {
    /// Later entries replace what earlier ones set, and a claim's come after its class's.
    pub fn merge<'a>(
        of_class: impl Iterator<Item = &'a serde_json::Value>,
        of_claim: impl Iterator<Item = &'a serde_json::Value>,
    ) -> Result<Self, String> {
        let parse = |value| serde_path_to_error::deserialize::<_, Self>(value).map_err(|error| error.to_string());
        let mut merged = Self::default();
        for value in of_class {
            merged = parse(value).map_err(|problem| format!("the DeviceClass's parameters: {problem}"))?.over(merged);
        }
        for value in of_claim {
            let asked = parse(value).and_then(|asked| merged.permits(&asked).map(|()| asked));
            merged = asked.map_err(|problem| format!("the claim's parameters: {problem}"))?.over(merged);
        }
        merged.validate().map(|()| merged)
    }

    fn over(self, older: Self) -> Self {
        fn either<T>(new: Vec<T>, old: Vec<T>) -> Vec<T> {
            if new.is_empty() { old } else { new }
        }
        let (new, old) = (self.interface, older.interface);
        Self {
            interface: Interface {
                name: new.name.or(old.name),
                mtu: new.mtu.or(old.mtu),
                hardware_addr: new.hardware_addr.or(old.hardware_addr),
                addresses: either(new.addresses, old.addresses),
            },
            routes: either(self.routes, older.routes),
            mode: self.mode.or(older.mode),
            ranges: either(self.ranges, older.ranges),
            guard: self.guard.or(older.guard),
            limits: self.limits.or(older.limits),
            ..self
        }
    }

    fn permits(&self, asked: &Self) -> Result<(), String> {
        let reserved = [
            ("mode", asked.mode.is_some()),
            ("ranges", !asked.ranges.is_empty()),
            ("guard", asked.guard.is_some()),
            ("limits", asked.limits.is_some()),
        ];
        for (field, given) in reserved {
            require!(!given, "{field}: only a DeviceClass may set it");
        }
        let Interface { mtu, hardware_addr, addresses, .. } = &asked.interface;
        for address in addresses {
            let leased = self.ranges.iter().any(|pool| pool.range().contains(&address.addr()));
            require!(!leased, "interface.addresses: {address} is in a range that the class leases from");
        }
        let Some(limits) = &self.limits else { return Ok(()) };
        for address in addresses {
            let allowed = limits.addresses.iter().any(|range| range.contains(&address.addr()));
            require!(allowed, "interface.addresses: {address} is outside the class's limits.addresses");
        }
        if let Some(mtu) = mtu {
            require!(*mtu <= limits.max_mtu, "interface.mtu: {mtu} is above the class's limits.maxMtu");
        }
        if let Some(mac) = hardware_addr {
            require!(limits.hardware_addr, "interface.hardwareAddr: {mac} is not allowed by the class's limits");
        }
        if let Some(route) = asked.routes.first() {
            require!(limits.routes, "routes: {} is not allowed by the class's limits", route.destination);
        }
        Ok(())
    }

    fn validate(&self) -> Result<(), String> {
        let Interface { name, mtu, hardware_addr, addresses } = &self.interface;
        if let Some(name) = name {
            let plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            require!(plain && name.len() < 16, "interface.name: {name:?} is not 1 to 15 letters, digits, - _ or .");
            require!(
                !["lo", "eth0", "all", "default"].contains(&&**name),
                "interface.name: {name:?} is taken in every pod"
            );
        }
        if let Some(mac @ Mac([first, ..])) = *hardware_addr {
            require!(first & 1 == 0 && mac != Mac::default(), "interface.hardwareAddr: {mac} is not a unicast address");
            require!(
                self.mode != Some(Mode::Ipvlan),
                "interface.hardwareAddr: {mac}: an ipvlan child has its parent's"
            );
        }
        let nets: Vec<_> = addresses.iter().copied().chain(self.ranges.iter().map(|pool| pool.range())).collect();
        require!(nets.len() <= MAX_ADDRESSES, "interface.addresses: {} are more than {MAX_ADDRESSES}", nets.len());
        for (at, address) in addresses.iter().enumerate() {
            require!(
                is_usable(address.addr()),
                "interface.addresses: {address} is not an address that a link can have"
            );
            require!(
                addresses[..at].iter().all(|it| it.addr() != address.addr()),
                "interface.addresses: {address} is given twice"
            );
        }
        if let Some(mtu) = mtu {
            let least = if Family::V6.ranges(&nets).is_empty() { Family::V4 } else { Family::V6 }.least_mtu();
            require!((least..=65535).contains(mtu), "interface.mtu: {mtu} is not between {least} and 65535");
        }
        require!(self.routes.len() <= MAX_ROUTES, "routes: {} are more than {MAX_ROUTES}", self.routes.len());
        for RouteEntry { destination, gateway } in &self.routes {
            let Some(gateway) = gateway else { continue };
            let fits = Family::of(destination.addr()).has(*gateway) && is_usable(*gateway);
            require!(
                fits && addresses.iter().all(|own| own.addr() != *gateway),
                "routes: {gateway} cannot be the gateway to {destination}"
            );
        }
        Ok(())
    }
}

fn is_usable(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_loopback() && !ip.is_multicast() && ip != IpAddr::from([255; 4])
}

/// Unlike the types' own errors, this one shows the value.
fn parse<T: std::str::FromStr<Err: std::fmt::Display>, E: serde::de::Error>(text: &str) -> Result<T, E> {
    text.trim().parse().map_err(|error| E::custom(format_args!("{text:?}: {error}")))
}

fn parsed<'de, D: serde::Deserializer<'de>, T: std::str::FromStr<Err: std::fmt::Display>>(
    text: D,
) -> Result<T, D::Error> {
    parse(&String::deserialize(text)?)
}

fn parsed_if_given<'de, D: serde::Deserializer<'de>, T: std::str::FromStr<Err: std::fmt::Display>>(
    text: D,
) -> Result<Option<T>, D::Error> {
    Option::<String>::deserialize(text)?.filter(|text| !text.is_empty()).map(|text| parse(&text)).transpose()
}

fn each_parsed<'de, D: serde::Deserializer<'de>>(texts: D) -> Result<Vec<IpNet>, D::Error> {
    let with_prefix = |text: &String| {
        if text.contains('/') {
            parse(text)
        } else {
            Err(serde::de::Error::custom(format_args!("{text:?} lacks a prefix length, such as /24")))
        }
    };
    Option::<Vec<String>>::deserialize(texts)?.iter().flatten().map(with_prefix).collect()
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::seeded;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn merge(class: &Value, claim: &Value) -> Result<Parameters, String> {
        Parameters::merge([class].into_iter(), [claim].into_iter())
    }

    #[test]
    fn a_claim_refines_its_class() {
        let class = json!({"mode": "macvlan", "interface": {"name": "data", "mtu": 1400}});
        let merged = merge(&class, &json!({"interface": {"name": "own", "addresses": ["10.0.0.2/24"]}})).unwrap();
        let Interface { name, mtu, addresses, .. } = merged.interface;
        assert_eq!(
            (merged.mode, name.as_deref(), mtu, addresses.len()),
            (Some(Mode::Macvlan), Some("own"), Some(1400), 1)
        );
    }

    #[test]
    fn a_bad_parameter_is_named_with_its_value() {
        let (open, limited) = (json!({"ranges": ["10.9.0.0/24"]}), json!({"limits": {"maxMtu": 1500}}));
        let interface = |fields| json!({"interface": fields});
        for (class, claim, field, value) in [
            (&open, interface(json!({"name": "../x"})), "interface.name", "../x"),
            (&open, interface(json!({"name": "eth0"})), "interface.name", "eth0"),
            (&open, interface(json!({"mtu": "big"})), "interface.mtu", "big"),
            (&open, interface(json!({"mtu": 1000, "addresses": ["fd00::2/64"]})), "interface.mtu", "1000"),
            (&open, interface(json!({"hardwareAddr": "01:00:5e:00:00:01"})), "interface.hardwareAddr", "01:00:5e"),
            (&open, interface(json!({"hardwareAddr": "02:00"})), "interface.hardwareAddr", "02:00"),
            (&open, interface(json!({"addresses": ["10.0.0.2"]})), "interface.addresses", "10.0.0.2"),
            (&open, interface(json!({"addresses": ["10.0.0.300/24"]})), "interface.addresses", "10.0.0.300"),
            (&open, interface(json!({"addresses": ["10.9.0.7/24"]})), "interface.addresses", "leases from"),
            (&open, interface(json!({"adresses": []})), "interface", "adresses"),
            (&open, json!({"routes": [{"destination": "::/0", "gateway": "10.0.0.1"}]}), "routes", "10.0.0.1"),
            (&open, json!({"guard": false}), "guard", "only a DeviceClass"),
            (&limited, interface(json!({"mtu": 9000})), "interface.mtu", "9000"),
            (&limited, interface(json!({"hardwareAddr": "02:00:00:00:00:01"})), "interface.hardwareAddr", "02:00"),
            (&limited, json!({"routes": [{"destination": "0.0.0.0/0"}]}), "routes", "0.0.0.0/0"),
            (&json!({"mode": "bridge"}), json!({}), "DeviceClass's parameters: mode", "bridge"),
        ] {
            let problem = merge(class, &claim).unwrap_err();
            assert!(problem.contains(field) && problem.contains(value), "{problem}");
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_claim_gets_only_addresses_within_the_limits(hosts in prop::collection::btree_set(1..255_u8, 1..4)) {
            let addresses: Vec<_> = hosts.iter().map(|host| format!("10.0.0.{host}/24")).collect();
            let outcome = merge(&json!({"limits": {"addresses": ["10.0.0.64/26"]}}), &json!({"interface": {"addresses": addresses}}));
            prop_assert_eq!(outcome.is_ok(), hosts.iter().all(|host| (64..128).contains(host)));
        }
    }
}
