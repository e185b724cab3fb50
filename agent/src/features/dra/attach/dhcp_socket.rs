//! Opens the link on which a device speaks DHCP.

use anyhow::Result;
use nodeweir_link::{Link, Namespace, Netlink};
use nodeweir_model::dra::{Attachment, Mode};

use super::entered_namespace::EnteredNamespace;
use super::{device, lower};
use crate::features::dra::dhcp::{DhcpLink, DhcpSocket};

pub fn in_pod(attachment: &Attachment, pod: EnteredNamespace, link: Link) -> Result<DhcpSocket> {
    let link_use = if attachment.lease().is_some() { DhcpLink::WithAddress } else { DhcpLink::WithoutAddress };
    DhcpSocket::open(&pod.namespace, link, attachment.mac, link_use)
}

/// A link that will move is used where it is, since a move would cost it its carrier. A macvlan or ipvlan child is made
/// in a scratch namespace, since its parent would not hear a server that is another child.
pub fn on_node(attachment: &Attachment) -> Result<DhcpSocket> {
    if attachment.mode == Mode::Move {
        let link = lower::raise(attachment, &mut Netlink::open()?)?;
        return DhcpSocket::open(&Namespace::current()?, link, attachment.mac, DhcpLink::WithoutAddress);
    }
    let mut scratch = EnteredNamespace::of(Namespace::scratch()?)?;
    let link = device::bring_in(attachment, &mut scratch)?;
    scratch.netlink.set_up(&link.name)?;
    DhcpSocket::open(&scratch.namespace, link, attachment.mac, DhcpLink::Temporary)
}
