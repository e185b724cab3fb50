//! Puts the plugin and its configuration where the runtime looks.

use std::fs;
use std::path::Path;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_cni::{NAME, loopback};
use nodeweir_model::pod_network::Encryption;
use serde::Deserialize;
use serde_json::json;
use tracing::info;

use crate::options::Folders;
use crate::runtime::files::{Existing, copy_plugin, write};
use crate::sources::facts::PodIsolation;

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
    encryption: Encryption,
    isolation: Option<PodIsolation>,
    /// Until this run has copied the plugin, the binary on the node may be of another version.
    has_copied_plugin: bool,
}

impl Installer {
    pub fn new(folders: Folders, encryption: Encryption, isolation: Option<PodIsolation>) -> Self {
        Self { folders, encryption, isolation, has_copied_plugin: false }
    }

    /// Copies the plugin from beside the agent, and then writes the configuration that names it.
    pub fn install(&mut self, ranges: &[IpNet], mtu: u32) -> Result<()> {
        self.copy_plugin()?;
        let mut list = json!({
            // A runtime that understands `cniVersions` uses the highest version in that list instead.
            "cniVersion": "1.0.0",
            "cniVersions": ["1.0.0", "1.1.0"],
            "name": "nodeweir",
            "plugins": [{
                "type": NAME,
                "ranges": ranges,
                "mtu": mtu,
                "sourceCheck": true,
                "networkPolicy": self.isolation.is_some(),
                "stateDir": std::path::absolute(&self.folders.state_dir)?.to_string_lossy(),
                "capabilities": { "portMappings": true, "bandwidth": true },
            }],
        });
        if self.encryption != Encryption::None {
            list["plugins"][0]["encryption"] = true.into();
        }
        let directory = &self.folders.cni_conf_dir;
        let text = format!("{list:#}\n");
        if fs::read(directory.join(CONFLIST)).ok().as_deref() != Some(text.as_bytes()) {
            write(directory, CONFLIST, 0o644, text.as_bytes(), Existing::Replace)?;
            info!(?ranges, mtu, "configured the pod network");
        }
        Ok(())
    }

    fn copy_plugin(&mut self) -> Result<()> {
        let directory = &self.folders.cni_bin_dir;
        let copy = |name, existing| copy_plugin(directory, name, existing);
        if !self.has_copied_plugin || !directory.join(NAME).exists() {
            copy(NAME, Existing::Replace)?;
        }
        // A copy and not a link, so that it still works after a cleanup.
        if directory.join(loopback::NAME).symlink_metadata().is_err() {
            copy(loopback::NAME, Existing::Keep)?;
        } else if !self.has_copied_plugin && is_our_loopback(&directory.join(loopback::NAME)) {
            copy(loopback::NAME, Existing::Replace)?;
        }
        self.has_copied_plugin = true;
        Ok(())
    }
}

/// The content tells, since another program may have replaced our copy at any time.
pub fn is_our_loopback(path: &Path) -> bool {
    let signature = loopback::SIGNATURE.as_bytes();
    path.symlink_metadata().is_ok_and(|it| it.is_file())
        && fs::read(path).is_ok_and(|program| program.windows(signature.len()).any(|it| it == signature))
}
