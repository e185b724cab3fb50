//! The link on the node that a pod's device stands on: the NIC, or a VLAN link that we make on it.

use anyhow::{Result, ensure};
use nodeweir_link::{Child, Edit, Link, Netlink, sysctl};
use nodeweir_model::IPV6_LINK_LOCAL;
use nodeweir_model::dra::{Attachment, Mode, StayReason};
use sha2::{Digest, Sha256};

use crate::features::dra::inventory::VLAN_LINK_PREFIX;

/// With these, and with no address, the node neither answers on a VLAN nor routes for it.
const ISOLATING_SYSCTLS: [(&str, &str, i64); 4] =
    [("ipv4", "arp_ignore", 8), ("ipv4", "forwarding", 0), ("ipv4", "rp_filter", 1), ("ipv6", "disable_ipv6", 1)];

/// The name marks the link as ours from its first moment.
fn vlan_name(nic: &str, id: u16) -> String {
    format!("{VLAN_LINK_PREFIX}{:.7x}.{id}", Sha256::digest(nic))
}

pub fn accept_ra(nic: &str) -> String {
    format!("net/ipv6/conf/{nic}/accept_ra")
}

/// A kernel may have no IPv6.
fn set_if_present(setting: &str, value: i64) -> Result<()> {
    match sysctl::set(setting, value) {
        Err(error) if error.is_missing() => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// The link that the administrator has made for this VLAN, which we use and never change.
pub fn foreign_vlan(nic: &Link, id: u16, node: &mut Netlink) -> Result<Option<Link>> {
    let is_vlan = |link: &Link| link.peer == Some(nic.index) && link.vlan == Some(id) && !link.peer_is_elsewhere;
    Ok(node.links()?.into_iter().find(|link| is_vlan(link) && link.name != vlan_name(&nic.name, id)))
}

/// Returns the link, made if need be, and up.
pub fn raise(attachment: &Attachment, node: &mut Netlink) -> Result<Link> {
    let nic = node.existing_link(&attachment.device.link)?;
    if !nic.up {
        ensure!(attachment.device.stays != Some(StayReason::Uplink), "the uplink {} is down", nic.name);
        // A router's advertisement would give the node a default route there, and make an uplink of the NIC.
        set_if_present(&accept_ra(&nic.name), 0)?;
        node.set_up(&nic.name)?;
    }
    let Some(id) = attachment.vlan else { return Ok(nic) };
    if let Some(link) = foreign_vlan(&nic, id, node)? {
        ensure!(attachment.mode != Mode::Move, "the node has VLAN {id} as {}", link.name);
        return Ok(link);
    }
    let name = vlan_name(&nic.name, id);
    if node.link(&name)?.is_none() {
        node.create_child(Child::Vlan(id), &nic, Edit { name: Some(&name), ..Edit::default() })?;
    }
    for (family, setting, value) in ISOLATING_SYSCTLS {
        set_if_present(&format!("net/{family}/conf/{name}/{setting}"), value)?;
    }
    node.set_up(&name)?;
    Ok(node.existing_link(&name)?)
}

/// Undoes [`raise`], as far as none of the `others` needs it.
pub fn retire(attachment: &Attachment, others: &[&Attachment], node: &mut Netlink) -> Result<()> {
    let Attachment { device, original, vlan, .. } = attachment;
    let on_nic: Vec<_> = others.iter().filter(|other| other.device.link == device.link).collect();
    if let Some(id) = *vlan
        && on_nic.iter().all(|other| other.vlan != Some(id))
    {
        node.delete_link(&vlan_name(&device.link, id))?;
    }
    if original.up || !on_nic.is_empty() {
        return Ok(());
    }
    // Since we raised it, the name may have gone to another NIC, or the node may have begun to use this one.
    let Some(nic) = node.link(&device.link)?.filter(|nic| nic.mac == original.mac) else { return Ok(()) };
    let is_new = |net: ipnet::IpNet| !original.addresses.contains(&net) && !IPV6_LINK_LOCAL.contains(&net);
    let is_in_use = nic.controller.is_some()
        || node.addresses()?.iter().any(|it| it.link == nic.index && is_new(it.net))
        || node.links()?.iter().any(|it| it.peer == Some(nic.index) && it.kind != "veth" && !it.peer_is_elsewhere);
    if !is_in_use {
        node.set_down(&nic.name)?;
    }
    if let Some(value) = original.accept_ra {
        set_if_present(&accept_ra(&nic.name), value)?;
    }
    Ok(())
}
