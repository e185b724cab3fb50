//! Moves a claim's devices into a sandbox, and returns them to the node, even from a half-finished move.

mod cluster_routes;
mod device;
mod entered_namespace;
pub mod in_pod;
pub mod lower;
mod network;
pub mod offloads;
mod rdma;
pub mod virtual_function;
mod wires;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_kernel::bpf::{self, Guard, Hook};
use nodeweir_link::{Address, Limit, Link, Namespace, Netlink};
use nodeweir_model::dra::dhcp::ClientIdentity;
use nodeweir_model::dra::{Attachment, ClaimCondition, PodLink, Prepared};

use self::entered_namespace::EnteredNamespace;
use super::dhcp::{Client, DhcpSocket};
use super::wire::{Prober, Wire, WireKind};
use crate::options::Folders;

/// Our folder among the eBPF pins.
pub const PINS: &str = "dra";

/// The folder in which the attachment's guard is pinned.
pub fn pins(attachment: &Attachment, bpf_dir: &Path) -> PathBuf {
    bpf_dir.join(PINS).join(&attachment.id)
}

pub struct Attacher {
    folders: Folders,
    hook: Hook,
    /// What a pod must reach through its primary interface, whatever the routes of its NICs.
    pub cluster_ranges: Vec<IpNet>,
}

impl Attacher {
    pub fn new(folders: Folders, hook: Hook) -> Self {
        Self { folders, hook, cluster_ranges: Vec::new() }
    }

    fn namespace_mount(&self, claim: &Prepared) -> PathBuf {
        in_pod::namespace_mount(&self.folders.state_dir, claim)
    }

    fn enter(&self, claim: &Prepared) -> Option<EnteredNamespace> {
        in_pod::enter(&self.folders.state_dir, claim)
    }

    /// `protect` gets each device's index in the pod, before the device comes up. The claim gets its RDMA files.
    pub fn attach(
        &self,
        claim: &mut Prepared,
        sandbox: &Path,
        protect: impl Fn(&Attachment, u32) -> Result<()>,
    ) -> Result<()> {
        let namespace = Namespace::open(sandbox)?;
        ensure!(!namespace.is_current()?, "the pod uses the node's network");
        namespace.pin_at(&self.namespace_mount(claim))?;
        let mut pod = EnteredNamespace::of(namespace)?;
        claim.attachments.iter_mut().try_for_each(|attachment| self.attach_one(attachment, &mut pod, &protect))
    }

    /// Attaches stand-ins for the claim's NICs to a stand-in for its pod. So what the kernel would refuse in the
    /// sandbox is refused before there is one, and no NIC is touched for it.
    pub fn rehearse(&self, claim: &Prepared) -> Result<()> {
        let mut pod = EnteredNamespace::of(Namespace::scratch()?)?;
        let mut nodes = Vec::new();
        for attachment in &claim.attachments {
            let Attachment { device, original, mtu, .. } = attachment;
            let mut stand_in = attachment.for_stand_in();
            let mut node = EnteredNamespace::of(Namespace::scratch()?)?;
            node.netlink.create_veth(&device.link, original.mac, device.mtu.max(*mtu), "far-end", &node.namespace)?;
            node.netlink.set_up(&device.link)?;
            let outcome = node.namespace.run(|| Ok(self.attach_one(&mut stand_in, &mut pod, |_, _| Ok(()))))?;
            bpf::unpin(&pins(attachment, &self.folders.bpf_dir))?;
            outcome?;
            // Kept to the end, since the stand-in would vanish with its node's namespace.
            nodes.push(node);
        }
        Ok(())
    }

    fn attach_one(
        &self,
        attachment: &mut Attachment,
        pod: &mut EnteredNamespace,
        protect: impl Fn(&Attachment, u32) -> Result<()>,
    ) -> Result<()> {
        let mut attach = || {
            let link = device::bring_in(attachment, pod)?;
            pod.namespace.run(|| Ok(offloads::apply(&attachment.offloads, &link)))??;
            // Attach the guard before the link is up, so that no frame goes unchecked.
            self.guard(attachment, &link, pod)?;
            protect(attachment, link.index)?;
            let files = rdma::bring_in(attachment, &pod.namespace, &link)?;
            if let Some(grant) = &mut attachment.rdma {
                grant.files = files;
            }
            network::start(attachment, &link, pod)?;
            network::add_routing(attachment, &link, &self.cluster_ranges, &mut pod.netlink)
        };
        attach().with_context(|| format!("cannot attach {} as {}", attachment.device.link, attachment.name))
    }

    fn guard(&self, attachment: &Attachment, link: &Link, pod: &mut EnteredNamespace) -> Result<()> {
        let pins = pins(attachment, &self.folders.bpf_dir);
        let granted = attachment.ips();
        let mut guard = Guard::load(&pins, link.mac.0, attachment.guard.then_some(&granted))?;
        pod.namespace.run(|| Ok(guard.attach(self.hook, &link.name, &pins)))??;
        if let Some(bits) = attachment.bits_per_second {
            let limit = Limit { bytes_per_second: bits.div_ceil(8), burst: None };
            pod.netlink.limit(link, limit)?;
            pod.netlink.limit_received(link, &device::ifb_name(attachment), limit)?;
        }
        Ok(())
    }

    /// Gives a device in the pod what a new DHCP lease says, in the place of what the `old` one said.
    pub fn readdress(&self, claim: &Prepared, old: &Attachment, new: &Attachment) -> Result<()> {
        let Some((mut pod, link)) = self.find(claim, new) else { return Ok(()) };
        Guard::grant(&pins(new, &self.folders.bpf_dir), new.mac.0, new.guard.then_some(&new.ips()))?;
        network::remove_lease(old, new, &link, &mut pod.netlink)?;
        pod.netlink.set_mtu(&link.name, new.mtu)?;
        network::add_addresses(new, &link, &mut pod.netlink)?;
        network::add_routing(new, &link, &self.cluster_ranges, &mut pod.netlink)
    }

    /// Gives the leased address its new lifetime in the kernel.
    pub fn prolong(&self, claim: &Prepared, attachment: &Attachment) -> Result<()> {
        let Some((mut pod, link)) = self.find(claim, attachment) else { return Ok(()) };
        let Some(lease) = attachment.lease() else { return Ok(()) };
        let address = Address { link: link.index, net: lease.address.into() };
        // An address that has expired has taken its routes along.
        let has_expired = !pod.netlink.addresses()?.contains(&address);
        network::add_leased_address(attachment, &link, &mut pod.netlink)?;
        if has_expired && link.up {
            network::add_routing(attachment, &link, &self.cluster_ranges, &mut pod.netlink)?;
        }
        Ok(())
    }

    /// Call after a change of `cluster_ranges`.
    pub fn reroute(&self, claim: &Prepared) -> Result<()> {
        let Some(mut pod) = self.enter(claim) else { return Ok(()) };
        claim.attachments.iter().try_for_each(|it| cluster_routes::keep(it, &self.cluster_ranges, &mut pod.netlink))
    }

    /// Returns the claim's devices to the node. Does nothing if they are already there.
    pub fn release(&self, claim: &Prepared) -> Result<()> {
        let mut pod = self.enter(claim);
        for attachment in &claim.attachments {
            let mut release = || {
                if let Some(pod) = &mut pod {
                    rdma::take_out(attachment, &pod.namespace)?;
                    device::take_out(attachment, pod)?;
                    network::remove(attachment, &mut pod.netlink)?;
                }
                // Only now, since the pod could send unguarded until the device is out.
                bpf::unpin(&pins(attachment, &self.folders.bpf_dir))?;
                device::restore(attachment)
            };
            release().with_context(|| format!("cannot return {}", attachment.device.link))?;
        }
        Ok(Namespace::unpin(&self.namespace_mount(claim))?)
    }

    /// Removes what a released claim has on the node, as far as none of the `others` needs it.
    pub fn retire(&self, claim: &Prepared, others: &[&Attachment]) -> Result<()> {
        let mut node = Netlink::open()?;
        for attachment in &claim.attachments {
            // A rehearsal that was cut short leaves its pins.
            bpf::unpin(&pins(attachment, &self.folders.bpf_dir))?;
            virtual_function::restore(attachment, &mut node)?;
            lower::retire(attachment, others, &mut node)?;
        }
        Ok(())
    }

    fn find(&self, claim: &Prepared, attachment: &Attachment) -> Option<(EnteredNamespace, Link)> {
        in_pod::find(&self.folders.state_dir, claim, attachment)
    }

    /// The namespace in which the claim's devices are.
    pub fn held(&self, claim: &Prepared) -> Option<Namespace> {
        self.enter(claim).map(|pod| pod.namespace)
    }

    /// How an attached device is now.
    pub fn observe(&self, claim: &Prepared, attachment: &Attachment) -> ClaimCondition {
        let Some((mut pod, link)) = self.find(claim, attachment) else { return ClaimCondition::DeviceMissing };
        let present = pod.netlink.addresses().unwrap_or_default();
        let addresses = present.iter().filter(|it| it.link == link.index).map(|it| it.net).collect();
        let found = PodLink { up: link.up, carrier: link.carrier, addresses };
        ClaimCondition::of_attached(attachment, &found, Timestamp::now())
    }

    /// The device itself, if it is attached.
    pub fn wire_in_pod(&self, claim: &Prepared, attachment: &Attachment) -> Result<Option<Wire>> {
        if !claim.state.is_attached() {
            return Ok(None);
        }
        let (pod, link) = self.find(claim, attachment).context("the device is no longer in the pod")?;
        Wire::new(pod.namespace, link, WireKind::InPod).map(Some)
    }

    pub fn prober(&self, claim: &Prepared, attachment: &Attachment) -> Result<Prober> {
        wires::prober(attachment, self.wire_in_pod(claim, attachment)?)
    }

    /// A client that uses the device in its pod, or else on the node.
    pub fn dhcp_client(&self, claim: &Prepared, attachment: &Attachment) -> Result<Client> {
        let wire = self.wire_in_pod(claim, attachment)?.map_or_else(|| wires::outside_pod(attachment), Ok)?;
        let identity = ClientIdentity { mac: attachment.mac, id: attachment.id.clone(), mtu: wire.link.mtu };
        let socket = DhcpSocket::open(wire, attachment.mac)?;
        let node_addresses = if attachment.moves_nic() { Vec::new() } else { Netlink::open()?.ips()? };
        Ok(Client { socket, identity, node_addresses, cluster_ranges: self.cluster_ranges.clone() })
    }
}
