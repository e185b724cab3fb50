//! The nodeweir CNI plugin, and what the agent shares with it.

pub mod agent;
mod attachment;
mod commands;
mod error;
pub mod failed_adds;
pub mod nics;
pub mod protocol;
pub mod store;
mod wiring;

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

pub use attachment::aliased_addresses;
pub use commands::{chained, loopback, run};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
pub use nodeweir_model::Pool;
pub use wiring::unplug_all;

pub const NAME: &str = "nodeweir-cni";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/nodeweir";
/// The agent keeps this file in the state directory while the cluster has an EgressAddress.
pub const EGRESS_FILE: &str = "egress-v1.json";

/// Creates a folder that only its owner may enter, unless it exists.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn is_read_only(path: &Path) -> bool {
    access(path, AccessFlags::W_OK) == Err(Errno::EROFS)
}
