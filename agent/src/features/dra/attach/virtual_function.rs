//! A virtual function's settings on its physical function. They hold for as long as the claim is prepared, and no pod
//! can change them. The function is found by its PCI address, which a reboot does not change.

use anyhow::{Context, Result};
use nodeweir_link::{Edit, Mac, Netlink, VirtualFunction};
use nodeweir_model::dra::{Attachment, Device};
use nodeweir_model::nic::VfSettings;
use tracing::warn;

fn find(device: &Device, node: &mut Netlink) -> Result<Option<VirtualFunction>> {
    Ok(device.pci_bus_id.as_deref().map_or(Ok(None), |id| node.virtual_function(id))?)
}

fn existing(device: &Device, node: &mut Netlink) -> Result<VirtualFunction> {
    let missing = || format!("virtualFunction: {} has no physical function on the node", device.link);
    find(device, node)?.with_context(missing)
}

/// The present values of the settings that are `asked`.
pub fn examine(asked: VfSettings, device: &Device, node: &mut Netlink) -> Result<VfSettings> {
    let function = existing(device, node)?;
    Ok(node.virtual_function_settings(&function)?.unwrap_or_default().replaced_by(asked))
}

/// Call while the function's link is on the node.
pub fn apply(attachment: &Attachment, node: &mut Netlink) -> Result<()> {
    let Some(settings) = attachment.virtual_function else { return Ok(()) };
    let function = existing(&attachment.device, node)?;
    let mut apply = || {
        if let Some(mac) = settings.mac {
            set_own_mac(&function, mac, node)?;
        }
        Ok::<_, anyhow::Error>(node.set_virtual_function(&function, settings)?)
    };
    apply().context("virtualFunction")
}

/// Does nothing if the function is gone.
pub fn restore(attachment: &Attachment, node: &mut Netlink) -> Result<()> {
    let Some(original) = attachment.original.virtual_function else { return Ok(()) };
    let Some(function) = find(&attachment.device, node)? else { return Ok(()) };
    if original.mac.is_some() {
        set_own_mac(&function, attachment.original.mac, node)?;
    }
    // A driver may refuse even a value that it has already, and a MAC that is written there is locked.
    let present = node.virtual_function_settings(&function)?.unwrap_or_default();
    let changes = original.differing_from(present);
    node.set_virtual_function(&function, VfSettings { max_tx_rate: None, ..changes })?;
    // igb takes no rate while it has no carrier, which must not keep the pod from ending.
    if let Err(error) =
        node.set_virtual_function(&function, VfSettings { max_tx_rate: changes.max_tx_rate, ..VfSettings::default() })
    {
        warn!(link = attachment.device.link, "{error}; the function keeps its rate");
    }
    Ok(())
}

/// The link takes a MAC from the physical function only at a reset, and none of its own while that has fixed one.
fn set_own_mac(function: &VirtualFunction, mac: Mac, node: &mut Netlink) -> Result<()> {
    let Some(name) = &function.link else { return Ok(()) };
    let link = node.existing_link(name)?;
    if link.mac != mac {
        node.set_virtual_function(function, VfSettings { mac: Some(Mac::default()), ..VfSettings::default() })?;
        node.edit(&link, Edit { mac: Some(mac), ..Edit::default() })?;
    }
    Ok(())
}
