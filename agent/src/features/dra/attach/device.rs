//! The pod's device as a link: how it gets into the pod, and out again.

use anyhow::{Result, ensure};
use nodeweir_link::{Address, Child, Edit, Link, Namespace, Netlink};
use nodeweir_model::dra::{Attachment, Mode};
use tracing::warn;

use super::entered_namespace::EnteredNamespace;
use super::{lower, offloads, rdma, virtual_function};

const TAG: &str = "nodeweir claim ";

/// A moved NIC has this alias until it is fully restored, so that we find it even after a rename.
fn tag(attachment: &Attachment) -> String {
    format!("{TAG}{}", attachment.id)
}

pub fn is_claimed(link: &Link) -> bool {
    link.alias.starts_with(TAG)
}

/// The device inside the pod through which received traffic is shaped.
pub fn ifb_name(attachment: &Attachment) -> String {
    format!("nwb{}", &attachment.id[attachment.id.len().saturating_sub(12)..])
}

/// Moves the device into the pod, or makes it there. This thread's namespace counts as the node's.
pub fn bring_in(attachment: &Attachment, pod: &mut EnteredNamespace) -> Result<Link> {
    let Attachment { name, mac, mtu, .. } = attachment;
    let mut node = Netlink::open()?;
    ensure!(pod.netlink.link(name)?.is_none(), "the pod already has a link of that name");
    let lower = if attachment.moves_nic() {
        // Again, since a reboot has undone it.
        virtual_function::apply(attachment, &mut node)?;
        node.existing_link(&attachment.device.link)?
    } else {
        lower::raise(attachment, &mut node)?
    };
    let mac = Some(*mac).filter(|mac| *mac != lower.mac && attachment.mode != Mode::Ipvlan);
    let edit = Edit { namespace: Some(&pod.namespace), name: Some(name), mac, mtu: Some(*mtu) };
    match attachment.mode {
        Mode::Move => {
            node.set_alias(&lower.name, tag(attachment))?;
            rdma::end_soft_device(attachment, &Namespace::current()?, &lower)?;
            node.edit(&lower, edit)?;
        }
        Mode::Macvlan => node.create_child(Child::Macvlan, &lower, edit)?,
        Mode::Ipvlan => node.create_child(Child::Ipvlan, &lower, edit)?,
    }
    pod.netlink.set_alias(name, tag(attachment))?;
    Ok(pod.netlink.existing_link(name)?)
}

/// Finds the device by its alias, or else by its name, since a privileged pod can change either.
pub fn find(attachment: &Attachment, pod: &mut Netlink) -> Result<Option<Link>> {
    let kind = match attachment.mode {
        Mode::Move if attachment.vlan.is_some() => "vlan",
        Mode::Move => attachment.device.kind.trim_start_matches("physical"),
        Mode::Macvlan => "macvlan",
        Mode::Ipvlan => "ipvlan",
    };
    let mut links = pod.links()?;
    let tag = tag(attachment);
    links.retain(|link| {
        link.alias == tag || (link.name == attachment.name && link.kind == kind && link.mac == attachment.mac)
    });
    Ok(links.into_iter().max_by_key(|link| link.alias == tag))
}

pub fn take_out(
    attachment: &Attachment,
    EnteredNamespace { namespace, netlink: pod }: &mut EnteredNamespace,
) -> Result<()> {
    pod.delete_link(&ifb_name(attachment))?;
    let Some(link) = find(attachment, pod)? else { return Ok(()) };
    if !attachment.moves_nic() {
        return Ok(pod.delete_link(&link.name)?);
    }
    pod.set_alias(&link.name, tag(attachment))?;
    rdma::end_soft_device(attachment, namespace, &link)?;
    let home = Namespace::current()?;
    Ok(pod.edit(&link, Edit { namespace: Some(&home), name: Some(&attachment.device.link), ..Edit::default() })?)
}

/// Makes a NIC that is back on the node as it was.
pub fn restore(attachment: &Attachment) -> Result<()> {
    if !attachment.moves_nic() {
        return Ok(());
    }
    let mut node = Netlink::open()?;
    let Some(link) = node.links()?.into_iter().find(|link| link.alias == tag(attachment)) else { return Ok(()) };
    let name = &attachment.device.link;
    let original = &attachment.original;
    let renamed = Some(&**name).filter(|name| *name != link.name);
    // A MAC that the physical function has fixed stays until the claim ends.
    let is_fixed = attachment.virtual_function.is_some_and(|settings| settings.mac.is_some());
    let mac = Some(original.mac).filter(|mac| *mac != link.mac && !is_fixed);
    node.edit(&link, Edit { namespace: None, name: renamed, mac, mtu: Some(attachment.device.mtu) })?;
    let link = node.existing_link(name)?;
    // The NIC itself is of more use to the node than these.
    for outcome in [offloads::restore(&original.offloads, &link), rdma::restore_soft_device(attachment, &link)] {
        if let Err(error) = outcome {
            warn!(link = name, "{error:#}; the NIC returns without that");
        }
    }
    if original.up {
        node.set_up(name)?;
    }
    for &net in &original.addresses {
        node.add_address(Address { link: link.index, net })?;
    }
    for route in &original.routes {
        // The node may have changed so that a route no longer fits, and that must not keep the NIC claimed.
        if let Err(error) = node.restore_route(route, link.index) {
            warn!(link = name, "{error}; the NIC returns without it");
        }
    }
    Ok(node.set_alias(name, original.alias.clone())?)
}
