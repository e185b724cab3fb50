//! Removes the rules of the features that have been turned off since the last run.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use nodeweir_kernel::Nftables;
use tracing::{debug, info, warn};

use crate::declaration::{Cleanup, Declaration, Feature, Occasion};
use crate::options::Flags;
use crate::runtime::presence;

/// Returns the locked markers of the features that are on. Keep them for as long as the agent runs.
pub fn apply(features: &[Box<dyn Feature>], flags: &Flags, nftables: &Nftables) -> Vec<File> {
    let mut markers = Vec::new();
    for feature in features {
        let name = feature.declaration().name;
        let state_dir = &flags.folders.state_dir;
        let Some(marker) = feature.declaration().marker(state_dir) else { continue };
        if feature.is_on(flags) {
            // This fails under kube-proxy's manifests, which give the agent no state directory.
            match mark(state_dir, &marker) {
                Ok(locked) => markers.push(locked),
                Err(error) => debug!(feature = name, %error, "cannot note that it is on"),
            }
        } else if let Err(error) = switch_off(&**feature, &marker, flags, nftables) {
            warn!(feature = name, "{error:#}; the feature is off, so remove its rules with `nodeweir cleanup`");
        }
    }
    markers
}

fn mark(state_dir: &Path, marker: &Path) -> io::Result<File> {
    nodeweir_cni::create_private_dir(state_dir)?;
    let marker = File::create(marker)?;
    // Whoever can open it can lock it, and the kubelet makes the folder readable for all. So never wait for the lock.
    marker.set_permissions(Permissions::from_mode(0o600))?;
    marker.try_lock_shared()?;
    Ok(marker)
}

fn switch_off(feature: &dyn Feature, marker: &Path, flags: &Flags, nftables: &Nftables) -> Result<()> {
    let is_ours_to_remove = match File::open(marker) {
        // A locked marker means that another agent runs the feature now.
        Ok(marker) => marker.try_lock().is_ok(),
        Err(_) => has_orphaned_pins(&feature.declaration(), flags, nftables)?,
    };
    if !is_ours_to_remove || presence::runs(feature.declaration().name) {
        return Ok(());
    }
    let mut cleanup = Cleanup::new(flags, nftables, Occasion::FeatureOff);
    feature.clean_up(&mut cleanup);
    feature.declaration().remove_from_kernel(&mut cleanup);
    ensure!(cleanup.report.failed.is_empty(), cleanup.report.failed.join("; "));
    if marker.exists() {
        fs::remove_file(marker)?;
    }
    info!(feature = feature.declaration().name, "removed the rules of a feature that is now off");
    Ok(())
}

/// An agent that could not see `--bpf-dir` has removed the feature's tables and its marker, but not its programs.
fn has_orphaned_pins(feature: &Declaration, flags: &Flags, nftables: &Nftables) -> Result<bool> {
    if !feature.pins.is_some_and(|pins| flags.folders.bpf_dir.join(pins).exists()) {
        return Ok(false);
    }
    for table in feature.tables {
        if nftables.has_table(table.name)? {
            return Ok(false);
        }
    }
    Ok(true)
}
