//! The node's private key, in a file that only root can read.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nodeweir_model::pod_network::wireguard::PrivateKey;
use tracing::{info, warn};

use crate::runtime::files::{self, Existing};

const NAME: &str = "wireguard.key";

pub fn path(state_dir: &Path) -> PathBuf {
    state_dir.join(NAME)
}

/// Makes a new key if the file is missing or damaged. Nothing is lost by that, since the peers follow.
pub fn load(state_dir: &Path) -> Result<PrivateKey> {
    let path = path(state_dir);
    match std::fs::read(&path).map(|bytes| PrivateKey::from_base64(&String::from_utf8_lossy(&bytes))) {
        Ok(Some(key)) => return Ok(key),
        Ok(None) => warn!(path = %path.display(), "the file holds no WireGuard key"),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
    let key = PrivateKey::new(rand::random());
    nodeweir_cni::create_private_dir(state_dir).with_context(|| format!("cannot make {}", state_dir.display()))?;
    files::write(state_dir, NAME, 0o600, (key.expose_base64() + "\n").as_bytes(), Existing::Replace)?;
    info!("made a new WireGuard key");
    Ok(key)
}

pub fn discard(state_dir: &Path) -> Result<()> {
    match std::fs::remove_file(path(state_dir)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", path(state_dir).display())),
    }
}

#[test]
fn a_key_is_private_and_lasts_until_its_file_is_lost_or_damaged() {
    use std::os::unix::fs::PermissionsExt;
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("state");
    let first = load(&folder).unwrap();
    assert_eq!(path(&folder).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(load(&folder).unwrap() == first);
    discard(&folder).unwrap();
    let second = load(&folder).unwrap();
    std::fs::write(path(&folder), b"\xff").unwrap();
    let third = load(&folder).unwrap();
    assert!(first != second && second != third && load(&folder).unwrap() == third);
}
