//! The files that keep a pod from starting without its NICs, even while no agent runs.
//!
//! Our CNI plugins read a marker, and hold back the whole sandbox. Under other plugins the runtime holds back the
//! containers that list the claim: it cannot resolve their CDI device until we write its spec.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nodeweir_cni::nics;
use nodeweir_model::dra::{DRIVER, Prepared};
use serde_json::json;

use crate::options::Folders;
use crate::runtime::files::{self, Existing};

const SPEC_PREFIX: &str = "nodeweir-claim-";

/// The CDI device that exists only while the claim is attached.
pub fn cdi_device(claim_uid: &str) -> String {
    format!("{DRIVER}/attached={claim_uid}")
}

pub struct Gates {
    markers: PathBuf,
    cdi_dir: Option<PathBuf>,
    written: BTreeMap<PathBuf, String>,
}

impl Gates {
    pub fn open(folders: &Folders) -> Self {
        let markers = nics::markers(&folders.state_dir);
        let cdi_dir = folders.cdi_dir.clone();
        let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let is_ours = |name: &str| name.starts_with(SPEC_PREFIX) || name.starts_with(files::UNFINISHED_PREFIX);
        let specs = cdi_dir.iter().flat_map(|it| list(it));
        let specs = specs.filter(|file| is_ours(&file.file_name().to_string_lossy()));
        let written =
            list(&markers).chain(specs).map(|it| (it.path(), fs::read_to_string(it.path()).unwrap_or_default()));
        Self { written: written.collect(), markers, cdi_dir }
    }

    /// Makes the files say what `claims` do.
    pub fn follow<'a>(&mut self, claims: impl Iterator<Item = &'a Prepared>) -> Result<()> {
        let wanted = self.wanted(claims.filter(|claim| !claim.attachments.is_empty()));
        for path in Vec::from_iter(self.written.keys().filter(|path| !wanted.contains_key(*path)).cloned()) {
            if path.exists() {
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
            self.written.remove(&path);
        }
        for (path, text) in wanted {
            if let Some((folder, name)) = path.parent().zip(path.file_name())
                && (self.written.get(&path) != Some(&text) || !path.exists())
            {
                files::write(folder, &name.to_string_lossy(), 0o644, text.as_bytes(), Existing::Replace)?;
                self.written.insert(path, text);
            }
        }
        Ok(())
    }

    fn wanted<'a>(&self, claims: impl Iterator<Item = &'a Prepared>) -> BTreeMap<PathBuf, String> {
        let mut wanted = BTreeMap::<_, String>::new();
        for claim in claims {
            let sandbox = claim.state.sandbox().filter(|_| claim.state.is_attached()).unwrap_or_default();
            let marker = wanted.entry(self.markers.join(nics::marker_name(&claim.pod_uid))).or_insert(sandbox.into());
            if marker != sandbox {
                marker.clear();
            }
            wanted.extend(
                claim.waiting_pods.iter().map(|uid| (self.markers.join(nics::marker_name(uid)), String::new())),
            );
            if let Some((folder, network)) = self.cdi_dir.as_ref().zip(claim.network.as_ref())
                && claim.state.is_attached()
            {
                wanted.insert(folder.join(format!("{SPEC_PREFIX}{}.json", claim.uid)), spec(&claim.uid, network));
            }
        }
        wanted
    }
}

/// The device mounts the sandbox's namespace. That file goes with the sandbox, so a spec that has outlived it lets no
/// container start in the next one.
fn spec(claim_uid: &str, network: &Path) -> String {
    let source = network.to_string_lossy();
    let target = format!("/dev/nodeweir/{claim_uid}");
    let edits = json!({"mounts": [{"hostPath": source, "containerPath": target, "type": "bind", "options": ["bind"]}]});
    let device = json!({"name": claim_uid, "containerEdits": edits});
    json!({"cdiVersion": "0.5.0", "kind": format!("{DRIVER}/attached"), "devices": [device]}).to_string()
}
