//! Puts the plugin and its configuration where the runtime looks.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use ipnet::IpNet;
use nodeweir_cni::NAME;
use serde::Deserialize;
use serde_json::json;
use tracing::info;

use crate::options::Folders;

/// Runtimes use the first file in name order, and this name sorts before kindnet's and flannel's `10-` files.
pub const CONFLIST: &str = "05-nodeweir.conflist";

#[derive(Deserialize)]
pub struct Installed {
    pub ranges: Vec<IpNet>,
    pub mtu: u32,
}

/// What the configuration on the node says now.
pub fn installed(cni_conf_dir: &Path) -> Option<Installed> {
    #[derive(Deserialize)]
    struct List {
        plugins: Vec<Installed>,
    }
    serde_json::from_slice::<List>(&fs::read(cni_conf_dir.join(CONFLIST)).ok()?).ok()?.plugins.pop()
}

pub struct Installer {
    folders: Folders,
    network_policy: bool,
    /// Until this run has copied the plugin, the binary on the node may be of another version.
    has_copied_plugin: bool,
}

impl Installer {
    pub fn new(folders: Folders, network_policy: bool) -> Self {
        Self { folders, network_policy, has_copied_plugin: false }
    }

    /// Copies the plugin from beside the agent, and then writes the configuration that names it.
    pub fn install(&mut self, ranges: &[IpNet], mtu: u32) -> Result<()> {
        if !self.has_copied_plugin || !self.folders.cni_bin_dir.join(NAME).exists() {
            let source = std::env::current_exe()?.with_file_name(NAME);
            let content = fs::File::open(&source)
                .with_context(|| format!("cannot read the plugin, which belongs at {}", source.display()))?;
            replace(&self.folders.cni_bin_dir, NAME, 0o755, content)?;
            self.has_copied_plugin = true;
        }
        let list = json!({
            // A runtime that understands `cniVersions` uses the highest version in that list instead.
            "cniVersion": "1.0.0",
            "cniVersions": ["1.0.0", "1.1.0"],
            "name": "nodeweir",
            "plugins": [{
                "type": NAME,
                "ranges": ranges,
                "mtu": mtu,
                "networkPolicy": self.network_policy,
                "stateDir": std::path::absolute(&self.folders.state_dir)?.to_string_lossy(),
                "capabilities": { "portMappings": true, "bandwidth": true },
            }],
        });
        let (directory, text) = (&self.folders.cni_conf_dir, format!("{list:#}\n"));
        if fs::read(directory.join(CONFLIST)).ok().as_deref() != Some(text.as_bytes()) {
            replace(directory, CONFLIST, 0o644, text.as_bytes())?;
            info!(?ranges, mtu, "configured the pod network");
        }
        Ok(())
    }
}

/// A reader sees the old file or the new one, never a part.
fn replace(directory: &Path, name: &str, mode: u32, mut content: impl Read) -> Result<()> {
    let path = directory.join(name);
    let mut write = || {
        fs::create_dir_all(directory)?;
        let mut file = tempfile::Builder::new().prefix(".nodeweir-").tempfile_in(directory)?;
        io::copy(&mut content, file.as_file_mut())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        // Closed first, since a program that is open for writing cannot be run.
        file.into_temp_path().persist(&path).map_err(io::Error::from)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
