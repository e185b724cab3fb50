//! The RDMA device of a claimed NIC. This thread's namespace counts as the node's.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nodeweir_link::{Link, Namespace, Netlink, Rdma, RdmaDevice};
use nodeweir_model::dra::Attachment;
use nodeweir_model::nic::{DeviceFile, RdmaScope};

/// Where devices are kept in namespaces, the kernel makes a new one in the machine's first namespace. On a node that
/// is a container, something outside must pass it on.
const APPEARANCE: Duration = Duration::from_secs(1);

/// The name of a soft RoCE device that cannot follow its NIC, and so must be made anew on each side.
fn soft_device(attachment: &Attachment) -> Option<&str> {
    attachment.device.rdma.as_deref().filter(|_| attachment.original.has_soft_roce && attachment.moves_nic())
}

/// Call before the NIC leaves the namespace. The kernel would end the device too, but late, and its name with it.
pub fn end_soft_device(attachment: &Attachment, namespace: &Namespace, nic: &Link) -> Result<()> {
    if soft_device(attachment).is_none() || !Rdma::is_loaded() {
        return Ok(());
    }
    let mut rdma = namespace.run(Rdma::open)?;
    let device = rdma.by_link()?.remove(&nic.index);
    Ok(device.map_or(Ok(()), |device| rdma.delete_soft_roce(&device))?)
}

/// Call once the device is in the pod. Returns the files that its containers need.
pub fn bring_in(attachment: &Attachment, pod: &Namespace, link: &Link) -> Result<Vec<DeviceFile>> {
    if attachment.rdma.is_none() {
        return Ok(Vec::new());
    }
    let name = attachment.device.rdma.as_deref().context("rdma: the NIC no longer has an RDMA device")?;
    let mut on_node = Rdma::open()?;
    let mut in_pod = pod.run(Rdma::open)?;
    if soft_device(attachment).is_some() {
        in_pod.add_soft_roce(name, &link.name)?;
    }
    let device = wait_for(name, &mut on_node)?;
    if on_node.scope()? == RdmaScope::OneNamespace {
        on_node.move_to(&device, pod)?;
    }
    Ok(in_pod.files(&device)?)
}

fn wait_for(name: &str, rdma: &mut Rdma) -> Result<RdmaDevice> {
    let deadline = Instant::now() + APPEARANCE;
    loop {
        match rdma.device(name)? {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
            found => return found.with_context(|| format!("rdma: the node no longer has the device {name}")),
        }
    }
}

/// Call before the NIC leaves the pod. Does nothing if the device is not there.
pub fn take_out(attachment: &Attachment, pod: &Namespace) -> Result<()> {
    let Some(name) = attachment.rdma.as_ref().and(attachment.device.rdma.as_deref()) else { return Ok(()) };
    let mut in_pod = pod.run(Rdma::open)?;
    if in_pod.scope()? == RdmaScope::AllNamespaces {
        return Ok(());
    }
    if soft_device(attachment).is_some() {
        // An attach that was cut short has left the pod's device on the node, where it is in the way of the node's own.
        let mut on_node = Rdma::open()?;
        if Netlink::open()?.link(&attachment.device.link)?.is_none()
            && let Some(device) = on_node.device(name)?
        {
            on_node.delete_soft_roce(&device)?;
        }
    } else if let Some(device) = in_pod.device(name)? {
        let node = Namespace::current()?;
        pod.run(|| in_pod.move_to(&device, &node))?;
    }
    Ok(())
}

/// Call once the NIC is back on the node.
pub fn restore_soft_device(attachment: &Attachment, nic: &Link) -> Result<()> {
    let Some(name) = soft_device(attachment) else { return Ok(()) };
    let mut rdma = Rdma::open()?;
    if rdma.device(name)?.is_none() {
        rdma.add_soft_roce(name, &nic.name)?;
    }
    Ok(())
}
