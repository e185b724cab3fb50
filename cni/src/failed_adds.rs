//! Counts the ADDs that fail, in a file that grows by one byte for each. So they count while the agent is down too.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("failed-adds")
}

pub fn count(state_dir: &Path) -> u64 {
    path(state_dir).metadata().map_or(0, |file| file.len())
}

/// The ADD's own error is the one to report, so this has none.
pub(crate) fn note(state_dir: &Path) {
    let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path(state_dir));
    let _ = file.and_then(|mut file| file.write_all(b"."));
}
