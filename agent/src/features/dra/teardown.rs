//! Removes what the driver keeps on the node. No agent may be running.

use anyhow::Result;
use nodeweir_cni::{chained, nics};
use nodeweir_kernel::bpf::Hook;
use nodeweir_link::Netlink;
use nodeweir_model::dra::{Attachment, ClaimState, Prepared};

use super::attach::{Attacher, in_pod};
use super::gates::Gates;
use super::metadata;
use super::store::Store;
use crate::declaration::Cleanup;
use crate::options::Folders;

pub fn run(cleanup: &mut Cleanup) {
    let folders = cleanup.folders;
    cleanup.step(|| return_all(folders));
    let plugin = folders.cni_bin_dir.join(chained::NAME);
    match super::chained_plugin::listed_in(folders).filter(|_| plugin.exists()) {
        Some(list) => cleanup.report.kept.push(format!("{}, which {} still names", plugin.display(), list.display())),
        None => cleanup.file(plugin),
    }
}

/// Returns every claimed NIC to the node, and forgets the claims.
fn return_all(folders: &Folders) -> Result<Vec<String>> {
    Gates::open(folders, "").update([].iter())?;
    let _ = std::fs::remove_dir(metadata::folder(&folders.state_dir));
    let _ = std::fs::remove_dir(nics::markers(&folders.state_dir));
    let path = Store::path(&folders.state_dir);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let attacher = Attacher::new(folders.clone(), Hook::best());
    let store = Store::open(&folders.state_dir)?;
    // Collected first, so that one failure does not stop the rest.
    let mut outcomes: Vec<_> = store.claims().map(|it| in_pod::remove_policies(&folders.state_dir, it)).collect();
    outcomes.extend(store.claims().map(|claim| attacher.release(claim)));
    for claim in store.claims() {
        end_dhcp_leases(&attacher, &Prepared { state: ClaimState::Prepared, ..claim.clone() });
    }
    outcomes.extend(store.claims().map(|claim| attacher.retire(claim, &[])));
    outcomes.into_iter().collect::<Result<()>>()?;
    let _ = std::fs::remove_dir(folders.state_dir.join("netns"));
    std::fs::remove_file(path)?;
    Ok(store.claims().map(|claim| format!("claim {claim}")).collect())
}

/// After a reboot the NIC's name may be another link's, which we must neither raise nor send on.
fn is_on_node(attachment: &Attachment) -> bool {
    let link = Netlink::open().and_then(|mut node| node.link(&attachment.device.link));
    link.is_ok_and(|link| link.is_some_and(|link| [attachment.original.mac, attachment.mac].contains(&link.mac)))
}

/// A lease that cannot be released expires by itself.
fn end_dhcp_leases(attacher: &Attacher, claim: &Prepared) {
    for attachment in &claim.attachments {
        let Some(lease) = attachment.lease().filter(|_| is_on_node(attachment)) else { continue };
        let _ = attacher.dhcp_client(claim, attachment).and_then(|client| client.release(lease));
    }
}
