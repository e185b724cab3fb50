use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use nodeweir_cni::{chained, loopback};

fn main() -> ExitCode {
    let program = std::env::args_os().next().unwrap_or_default();
    let variable = |name: &str| std::env::var(name).ok();
    let input = io::stdin().lock();
    let outcome = match Path::new(&program).file_name().and_then(|name| name.to_str()) {
        Some(loopback::NAME) => loopback::run(variable, input),
        Some(chained::NAME) => chained::run(variable, input),
        _ => nodeweir_cni::run(variable, input),
    };
    let (output, code) = match outcome {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(output) => (output, ExitCode::FAILURE),
    };
    io::stdout().write_all(output.as_bytes()).map_or(ExitCode::FAILURE, |()| code)
}
