//! Loads the eBPF program, and passes on what it logs.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nodeweir_kernel::bpf::{self, DnsProgram, Logging, ProgramLog};
use tracing::Level;

use crate::runtime::Runtime;

pub type Program = Arc<Mutex<DnsProgram>>;

pub fn load(bpf_dir: &Path, runtime: &Runtime) -> Result<Program> {
    bpf::prepare(bpf_dir)?;
    let logging = if tracing::enabled!(Level::DEBUG) { Logging::On } else { Logging::Off };
    let (program, log) = DnsProgram::load(bpf_dir, logging)?;
    if let Some(log) = log {
        runtime.scope.thread("dns-log", || relay(log))?;
    }
    Ok(Arc::new(Mutex::new(program)))
}

fn relay(mut log: ProgramLog) {
    while matches!(
        poll(&mut [PollFd::new(log.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE),
        Ok(_) | Err(Errno::EINTR)
    ) {
        log.flush();
    }
}
