//! Moves a claim's devices into a sandbox, and returns them to the node, even from a half-finished move.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nodeweir_kernel::bpf::{self, Guard, Hook};
use nodeweir_link::{Address, Child, Edit, Limit, Link, Namespace, Netlink, Route, Target, sysctl};

use super::claim::{Attachment, Prepared};
use super::parameters::Mode;
use crate::options::Folders;

pub struct Attacher {
    pub folders: Folders,
    pub hook: Hook,
}

/// A moved NIC has this alias until it is fully restored, so that we find it even after a rename.
fn tag(attachment: &Attachment) -> String {
    format!("nodeweir claim {}", attachment.id)
}

/// The device inside the pod through which received traffic is shaped.
fn ifb_name(attachment: &Attachment) -> String {
    format!("nwb{}", &attachment.id[attachment.id.len().saturating_sub(12)..])
}

impl Attacher {
    /// The path of our mount that keeps the pod's namespace alive. A veth or a VLAN would be destroyed with it.
    fn namespace_mount(&self, claim: &Prepared) -> PathBuf {
        self.folders.state_dir.join("netns").join(&claim.uid)
    }

    pub fn attach(&self, claim: &Prepared, sandbox: &Path) -> Result<()> {
        let namespace = Namespace::open(sandbox)?;
        if namespace.is_current()? {
            bail!("the pod uses the node's network");
        }
        namespace.hold_at(&self.namespace_mount(claim))?;
        let (mut node, mut pod) = (Netlink::open()?, namespace.run(Netlink::open)?);
        for attachment in &claim.attachments {
            let attached = bring_in(attachment, &mut node, &mut pod, &namespace)
                .and_then(|link| self.configure(attachment, &link, &mut pod, &namespace));
            attached.with_context(|| format!("cannot attach {} as {}", attachment.device.link, attachment.name))?;
        }
        Ok(())
    }

    fn configure(&self, attachment: &Attachment, link: &Link, pod: &mut Netlink, namespace: &Namespace) -> Result<()> {
        let (pins, granted): (_, Vec<_>) =
            (attachment.pins(&self.folders.bpf_dir), attachment.addresses.iter().map(|it| it.addr()).collect());
        // Attach the guard before the link is up, so that no frame goes unchecked.
        let mut guard = Guard::load(&pins, link.mac.0, attachment.guard.then_some(&granted))?;
        namespace.run(|| Ok(guard.attach(self.hook, &link.name, &pins)))??;
        if let Some(bits) = attachment.bits_per_second {
            let limit = Limit { bytes_per_second: bits.div_ceil(8), burst: None };
            pod.limit(link, limit)?;
            pod.limit_received(link, &ifb_name(attachment), limit)?;
        }
        if granted.iter().any(|ip| ip.is_ipv6()) {
            namespace.run(|| sysctl::set(&format!("net/ipv6/conf/{}/disable_ipv6", link.name), 0))?;
        }
        pod.set_up(&link.name)?;
        for &net in &attachment.addresses {
            pod.add_address(Address { link: link.index, net })?;
        }
        for route in &attachment.routes {
            let target =
                route.gateway.map_or(Target::Link(link.index), |address| Target::Gateway { address, link: link.index });
            pod.replace_route(Route::new(route.destination.trunc(), target))?;
        }
        Ok(())
    }

    /// Returns the claim's devices to the node. Does nothing if they are already there.
    pub fn release(&self, claim: &Prepared) -> Result<()> {
        let (home, mut node) = (Namespace::current()?, Netlink::open()?);
        let mut pod = self.enter(claim);
        for attachment in &claim.attachments {
            bpf::unpin(&attachment.pins(&self.folders.bpf_dir))?;
            let taken = pod.as_mut().map_or(Ok(()), |pod| take_out(attachment, pod, &home));
            taken
                .and_then(|()| restore(attachment, &mut node))
                .with_context(|| format!("cannot return {}", attachment.device.link))?;
        }
        Ok(Namespace::let_go(&self.namespace_mount(claim))?)
    }

    /// Opens a netlink socket in the pod's namespace. After a reboot the mount point exists, but holds no namespace.
    fn enter(&self, claim: &Prepared) -> Option<Netlink> {
        Namespace::open(&self.namespace_mount(claim)).and_then(|namespace| namespace.run(Netlink::open)).ok()
    }

    /// The device as the pod has it now.
    pub fn inside(&self, claim: &Prepared, attachment: &Attachment) -> Option<Link> {
        find(attachment, &mut self.enter(claim)?).ok()?
    }
}

fn bring_in(attachment: &Attachment, node: &mut Netlink, pod: &mut Netlink, namespace: &Namespace) -> Result<Link> {
    let Attachment { name, mac, mtu, .. } = attachment;
    let (nic, tag) = (node.existing_link(&attachment.device.link)?, tag(attachment));
    if pod.link(name)?.is_some() {
        bail!("the pod already has a link of that name");
    }
    let mac = Some(*mac).filter(|mac| *mac != nic.mac);
    let edit = Edit { namespace: Some(namespace), name: Some(name), mac, mtu: Some(*mtu) };
    match attachment.mode {
        Mode::Move => node.set_alias(&nic.name, tag).and_then(|()| node.edit(&nic, edit))?,
        Mode::Macvlan | Mode::Ipvlan => {
            node.set_up(&nic.name)?;
            node.create_child(
                if attachment.mode == Mode::Macvlan { Child::Macvlan } else { Child::Ipvlan },
                &nic,
                edit,
            )?;
            pod.set_alias(name, tag)?;
        }
    }
    Ok(pod.existing_link(name)?)
}

/// Finds the device by its alias, or else by its name, since a privileged pod can change either.
fn find(attachment: &Attachment, pod: &mut Netlink) -> Result<Option<Link>> {
    let kind = match attachment.mode {
        Mode::Move => attachment.device.kind.trim_start_matches("physical"),
        Mode::Macvlan => "macvlan",
        Mode::Ipvlan => "ipvlan",
    };
    let (mut links, tag) = (pod.links()?, tag(attachment));
    links.retain(|link| {
        link.alias == tag || link.name == attachment.name && link.kind == kind && link.mac == attachment.mac
    });
    Ok(links.into_iter().max_by_key(|link| link.alias == tag))
}

fn take_out(attachment: &Attachment, pod: &mut Netlink, home: &Namespace) -> Result<()> {
    pod.delete_link(&ifb_name(attachment))?;
    let Some(link) = find(attachment, pod)? else { return Ok(()) };
    if attachment.mode != Mode::Move {
        return Ok(pod.delete_link(&link.name)?);
    }
    pod.set_alias(&link.name, tag(attachment))?;
    Ok(pod.edit(&link, Edit { namespace: Some(home), name: Some(&attachment.device.link), ..Edit::default() })?)
}

fn restore(attachment: &Attachment, node: &mut Netlink) -> Result<()> {
    let Some(link) = node.links()?.into_iter().find(|link| link.alias == tag(attachment)) else { return Ok(()) };
    let (name, original) = (&attachment.device.link, &attachment.original);
    let (renamed, mac) =
        (Some(&**name).filter(|name| *name != link.name), Some(original.mac).filter(|mac| *mac != link.mac));
    node.edit(&link, Edit { namespace: None, name: renamed, mac, mtu: Some(attachment.device.mtu) })?;
    if original.up {
        node.set_up(name)?;
    }
    original.addresses.iter().try_for_each(|&net| node.add_address(Address { link: link.index, net }))?;
    Ok(node.set_alias(name, original.alias.clone())?)
}
