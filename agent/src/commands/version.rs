//! `nodeweir version`.

use anyhow::Result;
use serde::Serialize;

use super::client::Output;

#[derive(Serialize)]
struct Version {
    version: &'static str,
    architecture: &'static str,
}

pub fn run(output: Output) -> Result<()> {
    let version = Version { version: env!("CARGO_PKG_VERSION"), architecture: std::env::consts::ARCH };
    output.print(&version, |it| format!("nodeweir {}\n", it.version))
}
