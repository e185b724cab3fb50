use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use nodeweir_cni::loopback;

fn main() -> ExitCode {
    let is_loopback = std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(loopback::NAME));
    let (variable, input) = (|name: &str| std::env::var(name).ok(), io::stdin().lock());
    let outcome = if is_loopback { loopback::run(variable, input) } else { nodeweir_cni::run(variable, input) };
    let (output, code) = match outcome {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(output) => (output, ExitCode::FAILURE),
    };
    io::stdout().write_all(output.as_bytes()).map_or(ExitCode::FAILURE, |()| code)
}
