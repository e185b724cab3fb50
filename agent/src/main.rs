mod agent;
mod api;
mod cli;
mod commands;
mod control;
mod dns;
mod dra;
mod features;
mod flows;
mod host;
mod net;
mod observe;
mod options;
mod pod_network;
mod policy;
mod presence;
mod seats;
mod services;
mod switches;
mod worker;

use std::process::ExitCode;

use cli::Command;
use nix::sys::signal::{SigSet, Signal};

fn main() -> ExitCode {
    let outcome = match cli::parse(std::env::args_os()) {
        Command::Agent(flags) => return agent::main(*flags),
        Command::Status(arguments) => commands::status::run(arguments),
        Command::Explain(arguments) => commands::explain::run(arguments),
        Command::Doctor(arguments) => commands::doctor::run(*arguments),
        Command::Cleanup(arguments) => commands::cleanup::run(&arguments),
        Command::Pause => {
            let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
            signals.thread_block().and_then(|()| signals.wait()).map(drop).map_err(Into::into)
        }
    };
    outcome.inspect_err(|error| eprintln!("nodeweir: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
