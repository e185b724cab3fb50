//! Opens the link on which a device speaks DHCP.

use anyhow::Result;
use nodeweir_link::{Link, Namespace, Netlink};

use super::inside::Inside;
use super::{device, lower};
use crate::features::dra::claim::Attachment;
use crate::features::dra::dhcp::{Place, Wire};
use crate::features::dra::parameters::Mode;

pub fn in_pod(attachment: &Attachment, pod: Inside, link: Link) -> Result<Wire> {
    let place = if attachment.lease().is_some() { Place::HasAddress } else { Place::Bare };
    Wire::open(&pod.namespace, link, attachment.mac, place)
}

/// A link that will move speaks from the node, since a move would cost it its carrier. For a child we make the child
/// itself, since its parent would not hear a server that is another child.
pub fn on_node(attachment: &Attachment) -> Result<Wire> {
    if attachment.mode == Mode::Move {
        let link = lower::raise(attachment, &mut Netlink::open()?)?;
        return Wire::open(&Namespace::current()?, link, attachment.mac, Place::Bare);
    }
    let mut scratch = Inside::of(Namespace::scratch()?)?;
    let link = device::bring_in(attachment, &mut scratch)?;
    scratch.netlink.set_up(&link.name)?;
    Wire::open(&scratch.namespace, link, attachment.mac, Place::Temporary)
}
