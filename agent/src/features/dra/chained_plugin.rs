//! The plugin that an administrator can add to another CNI's list, so that its sandboxes wait for their NICs.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nodeweir_cni::{NAME, chained};

use crate::options::Folders;
use crate::runtime::files::{self, Existing};

pub fn install(folders: &Folders) -> Result<()> {
    let source = std::env::current_exe()?.with_file_name(NAME);
    let program = fs::File::open(&source)
        .with_context(|| format!("cannot read the plugin, which belongs at {}", source.display()))?;
    files::write(&folders.cni_bin_dir, chained::NAME, 0o755, program, Existing::Replace)
}

/// A list of plugins that names it.
pub fn listed_in(folders: &Folders) -> Option<PathBuf> {
    let files = fs::read_dir(&folders.cni_conf_dir).into_iter().flatten().flatten().map(|file| file.path());
    files
        .filter(|path| path.extension().is_some_and(|it| it == "conflist"))
        .find(|path| fs::read_to_string(path).is_ok_and(|text| text.contains(&format!("\"{}\"", chained::NAME))))
}
