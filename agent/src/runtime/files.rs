//! Writes the files that other programs read, or that must survive a crash.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// A crash in the middle of a write leaves a file with such a name.
pub const UNFINISHED_PREFIX: &str = ".nodeweir-";

/// What becomes of a file that is already there.
#[derive(Clone, Copy)]
pub enum Existing {
    Replace,
    Keep,
}

/// A reader sees the old file or the new one, never a part.
pub fn write(directory: &Path, name: &str, mode: u32, mut content: impl Read, existing: Existing) -> Result<()> {
    let path = directory.join(name);
    let mut write = || {
        fs::create_dir_all(directory)?;
        let mut file = tempfile::Builder::new().prefix(UNFINISHED_PREFIX).tempfile_in(directory)?;
        io::copy(&mut content, file.as_file_mut())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        // Closed first, since a program that is open for writing cannot be run.
        let file = file.into_temp_path();
        match existing {
            Existing::Replace => file.persist(&path).map_err(io::Error::from),
            Existing::Keep => match file.persist_noclobber(&path) {
                Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
                _ => Ok(()),
            },
        }
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Copies the CNI plugin from beside the agent. Its `name` decides which plugin it is.
pub fn copy_plugin(directory: &Path, name: &str, existing: Existing) -> Result<()> {
    let source = std::env::current_exe()?.with_file_name(nodeweir_cni::NAME);
    let content = fs::File::open(&source)
        .with_context(|| format!("cannot read the plugin, which belongs at {}", source.display()))?;
    write(directory, name, 0o755, content, existing)
}
