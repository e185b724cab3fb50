//! A plugin for the end of another network's list, which only waits for the pod's claimed NICs.

use std::io::Read;

use serde::Deserialize;
use serde_json::Value;

use crate::error::Error;
use crate::nics;
use crate::protocol::{Command, Config, Environment, Version, json_line};

/// Under this file name, our program is this plugin.
pub const NAME: &str = "nodeweir-nics";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Chained {
    prev_result: Option<Value>,
}

/// As [`run`](super::run).
pub fn run(variable: impl Fn(&str) -> Option<String>, input: impl Read) -> Result<String, String> {
    super::serve(&Environment(&variable), input, execute)
}

fn execute(environment: &Environment, command: Command, input: &[u8], version: Version) -> Result<String, Error> {
    match command {
        Command::Add => {
            let Chained { prev_result } =
                serde_json::from_slice(input).map_err(|error| Error::Decode(error.to_string()))?;
            let earlier =
                prev_result.ok_or_else(|| Error::Config(format!("{NAME} must come after the network's own plugin")))?;
            nics::wait_for(environment, &Config::basic(input)?.state_dir)?;
            Ok(json_line(&earlier))
        }
        Command::Version => Ok(super::supported(version)),
        Command::Check | Command::Del | Command::Gc | Command::Status => Ok(String::new()),
    }
}
