//! Finds the namespace and the devices of an attached claim.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nodeweir_kernel::policy::NicTables;
use nodeweir_link::{Link, Namespace};
use nodeweir_model::dra::{Attachment, Prepared};

use super::device;
use super::entered_namespace::EnteredNamespace;

/// The path of our mount that keeps the pod's namespace alive. A veth or a VLAN would be destroyed with it.
pub fn namespace_mount(state_dir: &Path, claim: &Prepared) -> PathBuf {
    state_dir.join("netns").join(&claim.uid)
}

/// After a reboot the mount point exists, but holds no namespace.
pub fn enter(state_dir: &Path, claim: &Prepared) -> Option<EnteredNamespace> {
    EnteredNamespace::of(Namespace::open(&namespace_mount(state_dir, claim)).ok()?).ok()
}

pub fn find(state_dir: &Path, claim: &Prepared, attachment: &Attachment) -> Option<(EnteredNamespace, Link)> {
    let mut pod = enter(state_dir, claim)?;
    let link = device::find(attachment, &mut pod.netlink).ok()??;
    Some((pod, link))
}

/// For when nothing would update the rules any more.
pub fn remove_policies(state_dir: &Path, claim: &Prepared) -> Result<()> {
    for (pod, link) in claim.attachments.iter().filter_map(|attachment| find(state_dir, claim, attachment)) {
        NicTables::open(pod.namespace, link.index)?.remove()?;
    }
    Ok(())
}
