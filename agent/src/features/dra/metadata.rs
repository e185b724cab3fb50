//! The files from which a container reads its devices' attributes and addresses, in Kubernetes' format.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nodeweir_model::dra::{Attachment, ClaimState, DRIVER, Prepared};
use serde_json::{Value, json};

use super::api::{attributes, network_data};

/// A reader takes the first that it knows, and that of Kubernetes 1.36 knows only the last.
const VERSIONS: [&str; 2] = ["metadata.resource.k8s.io/v1beta1", "metadata.resource.k8s.io/v1alpha1"];

pub fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("metadata")
}

pub fn path_on_node(state_dir: &Path, claim: &Prepared, request: &str) -> PathBuf {
    folder(state_dir).join(format!("{}_{request}.json", claim.uid))
}

pub fn path_in_container(claim: &Prepared, request: &str) -> String {
    let place = match &claim.name_in_pod {
        Some(name) => format!("resourceclaimtemplates/{name}"),
        None => format!("resourceclaims/{}", claim.name),
    };
    format!("/var/run/kubernetes.io/dra-device-attributes/{place}/{request}/{DRIVER}-metadata.json")
}

/// Writes the files that `claims` need, and removes the others. `pool` is the Node's name.
pub fn update<'a>(state_dir: &Path, pool: &str, claims: impl Iterator<Item = &'a Prepared>) -> Result<()> {
    let mut wanted = BTreeSet::new();
    for claim in claims.filter(|claim| claim.state != ClaimState::Leasing) {
        for (request, attachments) in claim.by_request() {
            let path = path_on_node(state_dir, claim, request);
            let written = write(&path, document(claim, &attachments, pool));
            written.with_context(|| format!("cannot write {}", path.display()))?;
            wanted.insert(path);
        }
    }
    let present = fs::read_dir(folder(state_dir)).into_iter().flatten().flatten().map(|entry| entry.path());
    for path in present.filter(|path| !wanted.contains(path)) {
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

/// Without its version and its generation. The `attachments` are those of one request.
fn document(claim: &Prepared, attachments: &[&Attachment], pool: &str) -> Value {
    let device = |it: &&Attachment| {
        json!({
            "driver": DRIVER, "pool": pool, "name": it.device.name,
            "attributes": attributes(&it.device), "networkData": network_data(it),
        })
    };
    let name = attachments.first().map(|it| &it.request);
    let mut document = json!({
        "kind": "DeviceMetadata",
        "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
        "requests": [{"name": name, "devices": Vec::from_iter(attachments.iter().map(device))}],
    });
    if let Some(name) = &claim.name_in_pod {
        document["podClaimName"] = name.as_str().into();
    }
    document
}

fn write(path: &Path, mut document: Value) -> Result<()> {
    let old_text = fs::read_to_string(path).unwrap_or_default();
    let old = serde_json::Deserializer::from_str(&old_text).into_iter::<Value>().next().and_then(Result::ok);
    let generation = old.as_ref().and_then(|old| old["metadata"]["generation"].as_u64()).unwrap_or(0);
    document["apiVersion"] = VERSIONS[0].into();
    document["metadata"]["generation"] = generation.into();
    if old.as_ref() == Some(&document) {
        return Ok(());
    }
    document["metadata"]["generation"] = (generation + 1).into();
    let mut text = String::new();
    for version in VERSIONS {
        document["apiVersion"] = version.into();
        text += &format!("{document:#}\n");
    }
    // Containers have this very file mounted, so it is written in place, and never cut short under a reader.
    text += &" ".repeat(old_text.len().saturating_sub(text.len()));
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    Ok(file.write_all(text.as_bytes())?)
}
