//! One call of the plugin.

mod add;
mod addresses;
pub mod chained;
mod check;
pub mod loopback;
mod remove;

use std::io::Read;

use nodeweir_link::Netlink;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::failed_adds;
use crate::protocol::{Command, Config, Environment, Failure, Version, json_line, read_input};
use crate::store::Store;

#[derive(Deserialize)]
struct Versioned {
    #[serde(rename = "cniVersion", default)]
    version: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Supported {
    cni_version: &'static str,
    supported_versions: [&'static str; Version::ALL.len()],
}

/// Returns what to print, as `Err` if the plugin must exit with a failure.
pub fn run(variable: impl Fn(&str) -> Option<String>, input: impl Read) -> Result<String, String> {
    serve(&Environment(&variable), input, execute)
}

/// Returns what to print for a command, given the configuration and the version that it asks for.
type Plugin = fn(&Environment, Command, &[u8], Version) -> Result<String, Error>;

fn serve(environment: &Environment, input: impl Read, plugin: Plugin) -> Result<String, String> {
    let mut version = Version::V1_1_0;
    let outcome = match negotiate(environment, input, &mut version) {
        Ok((command, input)) => plugin(environment, command, &input, version),
        Err(error) => Err(error),
    };
    outcome.map_err(|error| {
        json_line(&Failure { cni_version: version.name(), code: error.code(), msg: error.to_string() })
    })
}

/// Reads the command and its input. Sets `version` as soon as it is known, since an error is reported in it too.
fn negotiate(environment: &Environment, input: impl Read, version: &mut Version) -> Result<(Command, Vec<u8>), Error> {
    let command = environment.command()?;
    let input = read_input(input)?;
    let asked = serde_json::from_slice::<Versioned>(&input).map_err(|error| Error::Decode(error.to_string()));
    match asked.and_then(|asked| Version::parse(&asked.version)) {
        Ok(asked) => *version = asked,
        Err(_) if command == Command::Version => {}
        Err(error) => return Err(error),
    }
    if *version < command.since() {
        return Err(Error::Version(format!("this command needs cniVersion {} or later", command.since().name())));
    }
    Ok((command, input))
}

fn execute(environment: &Environment, command: Command, input: &[u8], version: Version) -> Result<String, Error> {
    match command {
        Command::Add => {
            let result = Config::full(input).and_then(|config| add::add(environment, config));
            if result.is_err()
                && let Ok(config) = Config::basic(input)
            {
                failed_adds::note(&config.state_dir);
            }
            return Ok(json_line(&result?.in_version(version)));
        }
        Command::Version => return Ok(supported(version)),
        Command::Del => remove::del(environment, &Config::basic(input)?)?,
        Command::Check => check::check(environment, &Config::full(input)?)?,
        Command::Gc => remove::gc(&Config::full(input)?)?,
        Command::Status => status(&Config::full(input)?).map_err(|error| Error::Unavailable(error.into()))?,
    }
    Ok(String::new())
}

fn supported(version: Version) -> String {
    json_line(&Supported { cni_version: version.name(), supported_versions: Version::ALL.map(Version::name) })
}

/// A full range does not fail STATUS, because a failure makes the node NotReady.
fn status(config: &Config) -> Result<(), Error> {
    let mut store = Store::open(&config.state_dir, &mut Netlink::open()?)?;
    // Any query shows that the database can be read.
    store.host_ports()?;
    Ok(())
}
