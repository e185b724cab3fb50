//! eBPF programs. Pins or filters hold them and their maps, so they go on working without the agent.

mod backstop;
mod dns;
mod fast_path;
mod guard;
mod hook;
mod maps;

use std::fs;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use aya::{Ebpf, EbpfLoader};
pub use backstop::{Backstop, BackstopProgram, Need, Passage, PolicyNeeds, SourceMaps, SourceRanges};
pub use dns::{DnsProgram, ProgramLog};
pub use fast_path::{
    Admission, CachedFlow, Candidates, Counts, Delivery, FlowCache, Hooks, Lifetimes, MAX_FLOWS, Pause, Programs,
    Segmentation, Tunnels,
};
pub use guard::{Guard, Traffic};
pub use hook::Hook;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use nodeweir_ebpf_common::Words;

use crate::Error;

/// The mount source by which we tell our own bpffs from the node's.
const MOUNT_SOURCE: &str = "nodeweir";

/// Prepares `directory` for pins, and mounts a bpffs there unless it is already inside one.
pub fn prepare(directory: &Path) -> Result<(), Error> {
    let prepare = || -> io::Result<()> {
        fs::create_dir_all(directory)?;
        if statfs(directory)?.filesystem_type() != BPF_FS_MAGIC {
            mount(Some(MOUNT_SOURCE), directory, Some("bpf"), MsFlags::empty(), Some("mode=700"))?;
        }
        Ok(())
    };
    prepare().map_err(|cause| Error::Bpffs { directory: directory.into(), cause })
}

pub fn is_supported() -> Result<bool, Error> {
    aya::sys::is_program_supported(aya::programs::ProgramType::SchedClassifier)
        .map_err(Error::bpf("load an eBPF program"))
}

/// Undoes [`prepare`]. A bpffs that is not ours stays.
pub fn unmount(directory: &Path) -> Result<(), Error> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    if mounts.lines().any(|line| line.starts_with(&format!("{MOUNT_SOURCE} {} ", directory.display()))) {
        umount2(directory, MntFlags::MNT_DETACH).map_err(Error::bpf(format!("unmount {}", directory.display())))?;
    }
    Ok(())
}

/// Says whether there were any pins.
pub fn unpin(directory: &Path) -> Result<bool, Error> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true).map_err(Error::bpf(format!("remove pins under {}", directory.display()))),
    }
}

/// Whether a program writes its debug messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logging {
    On,
    Off,
}

/// Maps that are already pinned in `directory` are used again, with their content.
fn load(object: &[u8], directory: &Path, logging: Logging) -> Result<Ebpf, Error> {
    fs::create_dir_all(directory).map_err(Error::bpf(format!("create {}", directory.display())))?;
    // At level zero the verifier removes the logging code.
    let level = if logging == Logging::On { u8::MAX } else { 0 };
    let mut loader = EbpfLoader::new();
    loader.btf(None).default_map_pin_directory(directory).override_global(aya_log::LEVEL, &level, false);
    loader.load(object).map_err(Error::bpf("load the eBPF maps"))
}

fn take_map<T: TryFrom<aya::maps::Map, Error = aya::maps::MapError>>(
    object: &mut Ebpf,
    name: &str,
) -> Result<T, Error> {
    let map = object.take_map(name).ok_or_else(|| aya::maps::MapError::InvalidName { name: name.into() });
    map.and_then(T::try_from).map_err(Error::bpf(format!("open eBPF map {name}")))
}

fn words(ip: IpAddr) -> Words {
    match ip {
        IpAddr::V4(ip) => [ip.to_bits().to_be(), 0, 0, 0],
        IpAddr::V6(ip) => [96, 64, 32, 0].map(|shift| ((ip.to_bits() >> shift) as u32).to_be()),
    }
}
