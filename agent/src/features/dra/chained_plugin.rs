//! The plugin that an administrator can add to another CNI's list, so that its sandboxes wait for their NICs.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use nodeweir_cni::chained;

use crate::options::Folders;
use crate::runtime::files::{self, Existing};

pub fn install(folders: &Folders) -> Result<()> {
    files::copy_plugin(&folders.cni_bin_dir, chained::NAME, Existing::Replace)
}

/// The path of a CNI configuration whose list of plugins names ours.
pub fn listed_in(folders: &Folders) -> Option<PathBuf> {
    let files = fs::read_dir(&folders.cni_conf_dir).ok()?.flatten().map(|file| file.path());
    files
        .filter(|path| path.extension().is_some_and(|it| it == "conflist"))
        .find(|path| fs::read_to_string(path).is_ok_and(|text| text.contains(&format!("\"{}\"", chained::NAME))))
}
