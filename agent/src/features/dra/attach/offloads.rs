//! Sets a device's offloads. The link is in this thread's namespace.

use anyhow::{Context, Result, ensure};
use nodeweir_link::{Link, Netlink, offloads};
use nodeweir_model::nic::{OffloadSizes, Offloads};

/// Fails unless the device then has all that is `asked`.
pub fn apply(asked: &Offloads, link: &Link) -> Result<()> {
    if !asked.features.is_empty() {
        offloads::want_features(link.index, &offloads::features(link.index)?.changes(&asked.features)?)?;
        offloads::features(link.index)?.confirm(&asked.features)?;
    }
    if asked.sizes != OffloadSizes::default() {
        let mut netlink = Netlink::open()?;
        netlink.set_offload_sizes(&link.name, asked.sizes).context("interface")?;
    }
    Ok(())
}

/// Refuses what the NIC or the kernel could never do, before anything changes. A child has features of its own, so
/// only their names can be checked. Returns what a NIC that moves must get back.
pub fn examine(asked: &Offloads, nic: &Link, moves_nic: bool) -> Result<Offloads> {
    for ((field, size), (_, present)) in asked.sizes.named().into_iter().zip(nic.offload_sizes.named()) {
        ensure!(size.is_none() || present.is_some(), "interface.{field}: this kernel is too old to set it");
    }
    let mut original = Offloads::default();
    if !asked.features.is_empty() {
        let features = offloads::features(nic.index)?;
        features.changes(&asked.features)?;
        if moves_nic {
            features.ensure_possible(&asked.features)?;
            original.features = features.as_changes();
        }
    }
    // The kernel lets one size follow another, so all are restored.
    if moves_nic && asked.sizes != OffloadSizes::default() {
        original.sizes = nic.offload_sizes;
    }
    Ok(original)
}

pub fn restore(original: &Offloads, link: &Link) -> Result<()> {
    if !original.features.is_empty() {
        offloads::want_features(link.index, &original.features)?;
    }
    if original.sizes != OffloadSizes::default() {
        Netlink::open()?.set_offload_sizes(&link.name, original.sizes)?;
    }
    Ok(())
}
