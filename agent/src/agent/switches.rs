//! Removes the rules of the features that have been turned off since the last run.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use nodeweir_kernel::Nftables;
use tracing::{debug, info, warn};

use crate::declaration::{Cleanup, Feature};
use crate::options::Flags;

/// Returns the locked markers of the features that are on. Keep them for as long as the agent runs.
pub fn apply(features: &[Box<dyn Feature>], flags: &Flags, nftables: &Nftables) -> Vec<File> {
    let mut markers = Vec::new();
    for feature in features {
        let (name, state_dir) = (feature.declaration().name, &flags.folders.state_dir);
        let Some(marker) = feature.declaration().marker(state_dir) else { continue };
        if feature.is_on(flags) {
            // This fails under kube-proxy's manifests, which give the agent no state directory.
            markers.extend(
                mark(state_dir, &marker)
                    .inspect_err(|error| debug!(feature = name, %error, "cannot note that it is on")),
            );
        } else if let Err(error) = switch_off(&**feature, &marker, flags, nftables) {
            warn!(feature = name, "{error:#}; the feature is off, so remove its rules with `nodeweir cleanup`");
        }
    }
    markers
}

fn mark(state_dir: &Path, marker: &Path) -> io::Result<File> {
    nodeweir_cni::create_private_dir(state_dir)?;
    let marker = File::create(marker)?;
    marker.lock_shared().map(|()| marker)
}

fn switch_off(feature: &dyn Feature, marker: &Path, flags: &Flags, nftables: &Nftables) -> Result<()> {
    // Without a marker there is nothing to remove. A locked marker means that another agent runs the feature now.
    if !File::open(marker).is_ok_and(|marker| marker.try_lock().is_ok()) {
        return Ok(());
    }
    let mut cleanup = Cleanup::new(flags, nftables, false);
    feature.clean_up(&mut cleanup);
    feature.declaration().remove_from_kernel(&mut cleanup);
    ensure!(cleanup.report.failed.is_empty(), cleanup.report.failed.join("; "));
    info!(feature = feature.declaration().name, "removed the rules of a feature that is now off");
    Ok(fs::remove_file(marker)?)
}
