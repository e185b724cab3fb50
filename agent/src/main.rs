mod agent;
mod cli;
mod commands;
mod controller;
mod declaration;
mod features;
mod flows;
mod options;
mod runtime;
mod sources;

use std::process::ExitCode;

use cli::Command;
use features::Features;
use nix::sys::signal::{SigSet, Signal};

fn main() -> ExitCode {
    let outcome = match cli::parse(std::env::args_os()) {
        Command::Agent { features, flags } => return agent::main(*flags, features.0),
        Command::Controller(arguments) => return controller::main(arguments),
        Command::Status(arguments) => commands::status::run(arguments),
        Command::Explain(arguments) => commands::explain::run(arguments),
        Command::Flows(arguments) => commands::flows::run(arguments),
        Command::Version(output) => commands::version::run(output),
        Command::Completion { shell } => cli::completion(shell).and_then(|it| commands::client::print(&it)).map(drop),
        Command::Doctor { features, arguments } => commands::doctor::run(*arguments, features.0),
        Command::Cleanup(arguments) => commands::cleanup::run(arguments, &Features::with_default_flags().0),
        Command::FindApiServer(arguments) => commands::find_api_server::run(&arguments),
        Command::AwaitAddresses { addresses } => commands::await_addresses::run(&addresses),
        Command::Pause => {
            let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
            signals.thread_block().and_then(|()| signals.wait()).map(drop).map_err(Into::into)
        }
    };
    outcome.inspect_err(|error| eprintln!("nodeweir: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
