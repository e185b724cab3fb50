use std::io::{self, Write};
use std::process::ExitCode;

fn main() -> ExitCode {
    let (output, code) = match nodeweir_cni::run(|name| std::env::var(name).ok(), io::stdin().lock()) {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(output) => (output, ExitCode::FAILURE),
    };
    io::stdout().write_all(output.as_bytes()).map_or(ExitCode::FAILURE, |()| code)
}
