//! The configuration on standard input.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;

use nodeweir_link::Limit;
use nodeweir_model::{Family, Frontend, Protocol};
use serde::Deserialize;

use super::CniResult;
use crate::attachment::Attachment;
use crate::error::Error;
use crate::{DEFAULT_STATE_DIR, Pool};

const MAX_INPUT: u64 = 4 << 20;

pub fn read_input(input: impl Read) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    input.take(MAX_INPUT + 1).read_to_end(&mut bytes).map_err(Error::Input)?;
    if bytes.len() as u64 > MAX_INPUT {
        return Err(Error::Decode("it is larger than 4 MiB".into()));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

/// The keys that every command needs. DEL reads no others, so a pod whose ADD was refused can still be removed.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config<T = Details> {
    #[serde(default)]
    pub name: String,
    #[serde(default = "default_state_dir")]
    pub state_dir: PathBuf,
    #[serde(skip)]
    pub details: T,
}

fn default_state_dir() -> PathBuf {
    DEFAULT_STATE_DIR.into()
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Details {
    pub ranges: Vec<Pool>,
    pub mtu: Option<u32>,
    /// No pod starts before the agent has written the rules that keep it from forging its source.
    pub source_check: bool,
    /// No pod starts before the agent has written its policies.
    pub network_policy: bool,
    /// No pod starts before the agent has written the routes that keep its packets from leaving in the clear.
    pub encryption: bool,
    runtime_config: Option<RuntimeConfig>,
    pub prev_result: Option<CniResult>,
    #[serde(rename = "cni.dev/valid-attachments")]
    pub valid_attachments: Option<Vec<Attachment>>,
    /// Another name for the same list, which some runtimes send.
    #[serde(rename = "cni.dev/attachments")]
    pub attachments: Option<Vec<Attachment>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RuntimeConfig {
    port_mappings: Option<Vec<PortMapping>>,
    bandwidth: Option<Bandwidth>,
}

// containerd capitalises the keys of `PortMapping` and `Bandwidth`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PortMapping {
    #[serde(alias = "HostPort")]
    host_port: u16,
    #[serde(alias = "ContainerPort")]
    container_port: NonZeroU16,
    #[serde(alias = "Protocol", default)]
    protocol: String,
    #[serde(rename = "hostIP", alias = "HostIP", default)]
    host_ip: String,
}

/// In bits.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Bandwidth {
    #[serde(alias = "IngressRate")]
    ingress_rate: u64,
    #[serde(alias = "IngressBurst")]
    ingress_burst: u64,
    #[serde(alias = "EgressRate")]
    egress_rate: u64,
    #[serde(alias = "EgressBurst")]
    egress_burst: u64,
}

fn parse<T: serde::de::DeserializeOwned>(input: &[u8]) -> Result<T, Error> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(input))
        .map_err(|error| Error::Config(error.to_string()))
}

impl Config<()> {
    pub fn basic(input: &[u8]) -> Result<Self, Error> {
        let config: Self = parse(input)?;
        if config.state_dir.is_relative() {
            return Err(Error::Config(format!("stateDir: {:?} is not an absolute path", config.state_dir)));
        }
        Ok(config)
    }
}

impl Config {
    pub fn full(input: &[u8]) -> Result<Self, Error> {
        let Config { name, state_dir, .. } = Config::basic(input)?;
        let details = parse::<Details>(input)?;
        let count = |family: Family| details.ranges.iter().filter(|pool| family.has(pool.gateway())).count();
        if details.ranges.is_empty() || Family::ALL.into_iter().any(|family| count(family) > 1) {
            return Err(Error::Config("ranges: give one range, or one of each family".into()));
        }
        let least = if count(Family::V6) > 0 { Family::V6 } else { Family::V4 }.least_mtu();
        if let Some(mtu) = details.mtu.filter(|mtu| !(least..=65535).contains(mtu)) {
            return Err(Error::Config(format!("mtu: {mtu} is not between {least} and 65535")));
        }
        Ok(Self { name, state_dir, details })
    }

    /// Each frontend with its port in the pod, for the families that the pod has.
    pub fn host_ports(&self) -> Result<Vec<(Frontend, u16)>, Error> {
        let Some(RuntimeConfig { port_mappings: Some(mappings), .. }) = &self.details.runtime_config else {
            return Ok(Vec::new());
        };
        let mut ports = Vec::new();
        for mapping in mappings.iter().filter(|mapping| mapping.host_port != 0) {
            let port = mapping.host_port;
            let invalid = |key, value: &str| {
                Error::Config(format!("runtimeConfig.portMappings: port {port} has {key} {value:?}"))
            };
            let protocol = match &*mapping.protocol {
                "" => Protocol::Tcp,
                name => name.parse().map_err(|_| invalid("unknown protocol", name))?,
            };
            let host_ip: Option<IpAddr> = match &*mapping.host_ip {
                "" => None,
                text => Some(text.parse().map_err(|_| invalid("invalid hostIP", text))?),
            };
            for family in self.details.ranges.iter().map(|pool| Family::of(pool.gateway())) {
                let at = SocketAddr::new(host_ip.unwrap_or(family.unspecified()), port);
                if family.has(at.ip()) {
                    ports.push((Frontend::bound_to(at, protocol), mapping.container_port.get()));
                }
            }
        }
        Ok(ports)
    }

    pub fn limits(&self) -> Limits {
        let asked = self.details.runtime_config.as_ref().and_then(|runtime| runtime.bandwidth).unwrap_or_default();
        Limits {
            ingress: limit_from_bits(asked.ingress_rate, asked.ingress_burst),
            egress: limit_from_bits(asked.egress_rate, asked.egress_burst),
        }
    }
}

/// The limits on what the pod receives and on what it sends.
#[derive(Clone, Copy)]
pub struct Limits {
    pub ingress: Option<Limit>,
    pub egress: Option<Limit>,
}

fn limit_from_bits(rate: u64, burst: u64) -> Option<Limit> {
    if rate == 0 {
        return None;
    }
    // When a pod sets no burst, runtimes send the largest integer, which we treat as unset.
    let has_burst = (1..i32::MAX as u64).contains(&burst);
    Some(Limit { bytes_per_second: rate.div_ceil(8), burst: has_burst.then_some(burst / 8) })
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::seeded;
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &str = r#"{"ranges":["10.244.1.0/24","fd00::/64"],"mtu":1450,"stateDir":"/s","prevResult":{"ips":[{"address":"1.2.3.4/8"}]},
        "runtimeConfig":{"bandwidth":{"EgressRate":18446744073709551615,"EgressBurst":7},
        "portMappings":[{"HostPort":65535,"ContainerPort":1,"Protocol":"udp","HostIP":"::1"}]}}"#;

    proptest! {
        #![proptest_config(seeded(3000))]

        #[test]
        fn damaged_input_is_refused_or_is_usable(edits in prop::collection::vec((0..SAMPLE.len(), "[0-9a-f:./\"{}\\[\\],-]{0,2}"), 0..3)) {
            let mut input = SAMPLE.to_owned();
            for (at, text) in edits {
                let at = at.min(input.len() - 1);
                input.replace_range(at..=at, &text);
            }
            match Config::full(input.as_bytes()).and_then(|config| Ok((config.host_ports()?, config))) {
                Err(error) => prop_assert_eq!(error.code(), 7),
                Ok((ports, config)) => {
                    prop_assert!(config.details.ranges.iter().all(|pool| pool.candidates(None, &[]).next().is_some()));
                    prop_assert!(ports.iter().all(|(frontend, port)| frontend.port() > 0 && *port > 0));
                    let Limits { ingress, egress } = config.limits();
                    prop_assert!([ingress, egress].iter().flatten().all(|limit| limit.bytes_per_second > 0));
                }
            }
        }
    }
}
