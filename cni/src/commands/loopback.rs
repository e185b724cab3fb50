//! The `loopback` plugin, which containerd 1.7 calls for every pod, whatever its network.

use std::io::Read;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Error;
use crate::protocol::{
    CniResult, Command, ContainerNetwork, Environment, Failure, Interface, Ip, Version, json_line, read_input,
};

/// Under this file name, our program is this plugin.
pub const NAME: &str = "loopback";
/// The agent knows our copy by these bytes, so they must be the same in every version.
pub const SIGNATURE: &str = "nodeweir-cni, serving as the CNI loopback plugin";

const LINK: &str = "lo";
/// The Docker shims ask for these, whose results have another form.
const EARLY_VERSIONS: [&str; 2] = ["0.1.0", "0.2.0"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    #[serde(default)]
    cni_version: String,
    prev_result: Option<Value>,
}

/// As [`run`](super::run).
pub fn run(variable: impl Fn(&str) -> Option<String>, input: impl Read) -> Result<String, String> {
    dispatch(&Environment(&variable), input).map_err(|error| {
        // `black_box` keeps the signature in one piece in the binary, where the agent searches for it.
        let msg = format!("{}: {error}", std::hint::black_box(SIGNATURE));
        json_line(&Failure { cni_version: Version::V1_1_0.name(), code: error.code(), msg })
    })
}

fn dispatch(environment: &Environment, input: impl Read) -> Result<String, Error> {
    let command = environment.command()?;
    let input = read_input(input)?;
    let config = || serde_json::from_slice(&input).map_err(|error| Error::Decode(error.to_string()));
    match command {
        Command::Add => add(environment, config()?),
        Command::Check => check(environment),
        Command::Version => {
            let all = [&EARLY_VERSIONS[..], &Version::ALL.map(Version::name)].concat();
            Ok(json_line(&json!({"cniVersion": Version::V1_1_0.name(), "supportedVersions": all})))
        }
        // The link ends with its namespace, so there is nothing to remove.
        Command::Del | Command::Gc | Command::Status => Ok(String::new()),
    }
}

fn check(environment: &Environment) -> Result<String, Error> {
    let link = environment.container_network()?.netlink.existing_link(LINK)?;
    if link.up { Ok(String::new()) } else { Err(Error::Mismatch(format!("{LINK} is down"))) }
}

fn add(environment: &Environment, Config { cni_version, prev_result }: Config) -> Result<String, Error> {
    let version = if EARLY_VERSIONS.contains(&&*cni_version) { None } else { Some(Version::parse(&cni_version)?) };
    let ContainerNetwork { path: sandbox, netlink: mut pod, .. } = environment.container_network()?;
    pod.set_up(LINK)?;
    let link = pod.existing_link(LINK)?;
    let addresses: Vec<IpNet> = pod.addresses()?.iter().filter(|it| it.link == link.index).map(|it| it.net).collect();
    Ok(match (prev_result, version) {
        (Some(earlier), _) => json_line(&earlier),
        (None, Some(version)) => {
            let mut result = CniResult::default();
            let mac = Some(link.mac.to_string());
            result.interfaces.push(Interface { name: link.name, mac, sandbox: Some(sandbox), ..Interface::default() });
            let ip = |address| Ip { version: None, address, gateway: None, interface: Some(0) };
            result.ips.extend(addresses.into_iter().map(ip));
            json_line(&result.in_version(version))
        }
        (None, None) => {
            let mut result = json!({"cniVersion": cni_version});
            for address in addresses {
                result[if address.addr().is_ipv4() { "ip4" } else { "ip6" }] = json!({"ip": address});
            }
            json_line(&result)
        }
    })
}
