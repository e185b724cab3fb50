//! The files that keep a pod from starting without its NICs, even while no agent runs.
//!
//! Our CNI plugins read a marker, and hold back the whole sandbox. Under other plugins the runtime holds back the
//! containers that list the claim: it cannot resolve their CDI device until we write its spec.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nodeweir_cni::nics;
use nodeweir_model::dra::{Attachment, ClaimState, DRIVER, Prepared};
use nodeweir_model::nic::DeviceFile;
use serde_json::{Value, json};

use super::metadata;
use crate::options::Folders;
use crate::runtime::files::{self, Existing};

const SPEC_PREFIX: &str = "nodeweir-claim-";

/// The CDI device that exists only while the claim is attached.
pub fn cdi_device(claim_uid: &str) -> String {
    format!("{DRIVER}/attached={claim_uid}")
}

/// The CDI device that brings one request's metadata and RDMA files.
pub fn request_device(claim_uid: &str, request: &str) -> String {
    format!("{}_{request}", cdi_device(claim_uid))
}

pub struct Gates {
    state_dir: PathBuf,
    node_name: String,
    markers: PathBuf,
    cdi_dir: Option<PathBuf>,
    written: BTreeMap<PathBuf, String>,
}

impl Gates {
    pub fn open(folders: &Folders, node_name: &str) -> Self {
        let markers = nics::markers(&folders.state_dir);
        let cdi_dir = folders.cdi_dir.clone();
        let mut paths = files_in(&markers);
        if let Some(folder) = &cdi_dir {
            paths.extend(files_in(folder).into_iter().filter(|path| is_our_spec(path)));
        }
        let mut written = BTreeMap::new();
        for path in paths {
            let text = fs::read_to_string(&path).unwrap_or_default();
            written.insert(path, text);
        }
        Self { state_dir: folders.state_dir.clone(), node_name: node_name.into(), markers, cdi_dir, written }
    }

    pub fn uses_cdi(&self) -> bool {
        self.cdi_dir.is_some()
    }

    /// Writes the files that `claims` need, and removes the others.
    pub fn update<'a>(&mut self, claims: impl Iterator<Item = &'a Prepared>) -> Result<()> {
        let claims: Vec<&Prepared> = claims.filter(|claim| !claim.attachments.is_empty()).collect();
        // First, since the specs mount these files.
        metadata::update(&self.state_dir, &self.node_name, claims.iter().copied())?;
        let wanted = self.wanted(claims.into_iter());
        let stale: Vec<_> = self.written.keys().filter(|path| !wanted.contains_key(*path)).cloned().collect();
        for path in stale {
            if path.exists() {
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
            self.written.remove(&path);
        }
        for (path, text) in wanted {
            if self.written.get(&path) == Some(&text) && path.exists() {
                continue;
            }
            if let Some(folder) = path.parent()
                && let Some(name) = path.file_name()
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
            // A pod's marker names a sandbox only once all of the pod's claims are attached to it.
            let sandbox = if let ClaimState::Attached { sandbox } = &claim.state { sandbox.as_str() } else { "" };
            let marker = wanted.entry(self.markers.join(nics::marker_name(&claim.pod_uid))).or_insert(sandbox.into());
            if marker != sandbox {
                marker.clear();
            }
            for uid in &claim.waiting_pods {
                wanted.insert(self.markers.join(nics::marker_name(uid)), String::new());
            }
            if let Some(folder) = &self.cdi_dir
                && let Some(network) = &claim.network
                && claim.state.is_attached()
            {
                wanted.insert(
                    folder.join(format!("{SPEC_PREFIX}{}.json", claim.uid)),
                    spec(claim, network, &self.state_dir),
                );
            }
        }
        wanted
    }
}

/// Empty if the folder cannot be read.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    entries.flatten().map(|entry| entry.path()).collect()
}

fn is_our_spec(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(SPEC_PREFIX) || name.starts_with(files::UNFINISHED_PREFIX)
}

/// The device mounts the sandbox's namespace. That file goes with the sandbox, so a spec that has outlived it lets no
/// container start in the next one.
fn spec(claim: &Prepared, network: &Path, state_dir: &Path) -> String {
    let source = network.to_string_lossy();
    let target = format!("/dev/nodeweir/{}", claim.uid);
    let edits = json!({"mounts": [{"hostPath": source, "containerPath": target, "type": "bind", "options": ["bind"]}]});
    let mut devices = vec![json!({"name": claim.uid, "containerEdits": edits})];
    for (request, attachments) in claim.by_request() {
        let source = metadata::path_on_node(state_dir, claim, request);
        let mount = json!({
            "hostPath": source.to_string_lossy(), "containerPath": metadata::path_in_container(claim, request),
            "type": "bind", "options": ["ro", "bind"],
        });
        let edits = json!({"mounts": [mount], "deviceNodes": rdma_files(&attachments)});
        devices.push(json!({"name": format!("{}_{request}", claim.uid), "containerEdits": edits}));
    }
    json!({"cdiVersion": "0.5.0", "kind": format!("{DRIVER}/attached"), "devices": devices}).to_string()
}

/// The runtime makes each file, and lets the container's cgroup use it.
fn rdma_files(attachments: &[&Attachment]) -> Vec<Value> {
    let node = |DeviceFile { path, major, minor }: &DeviceFile| json!({"path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666, "permissions": "rw"});
    attachments.iter().flat_map(|attachment| &attachment.rdma).flat_map(|grant| &grant.files).map(node).collect()
}
