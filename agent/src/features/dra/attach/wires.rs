//! Chooses the link through which the agent speaks for a device.

use std::collections::BTreeMap;

use anyhow::Result;
use nodeweir_link::{Namespace, Netlink};
use nodeweir_model::dra::{Attachment, Mode};

use super::entered_namespace::EnteredNamespace;
use super::{device, lower, virtual_function};
use crate::features::dra::wire::{Prober, Wire, WireKind};

/// A link that will move is used where it is, since a move would cost it its carrier. A macvlan or ipvlan child is made
/// in a scratch namespace, since its parent would not hear the other children.
pub fn outside_pod(attachment: &Attachment) -> Result<Wire> {
    if attachment.mode == Mode::Move {
        // Again, since a reboot has undone it.
        virtual_function::apply(attachment, &mut Netlink::open()?)?;
        return of_lower_link(attachment);
    }
    let mut scratch = EnteredNamespace::of(Namespace::scratch()?)?;
    let link = device::bring_in(attachment, &mut scratch)?;
    scratch.netlink.set_up(&link.name)?;
    Wire::new(scratch.namespace, link, WireKind::Temporary)
}

fn of_lower_link(attachment: &Attachment) -> Result<Wire> {
    let link = lower::raise(attachment, &mut Netlink::open()?)?;
    Wire::new(Namespace::current()?, link, WireKind::OnNode)
}

/// `in_pod` is the device, if it is attached.
pub fn prober(attachment: &Attachment, in_pod: Option<Wire>) -> Result<Prober> {
    let wire = match (attachment.mode, in_pod) {
        // The answer to a probe is for no address, so ipvlan gives it to the parent.
        (Mode::Ipvlan, _) => of_lower_link(attachment)?,
        (_, Some(wire)) => wire,
        (_, None) => outside_pod(attachment)?,
    };
    let mut prober = Prober { wire, taken: BTreeMap::new(), passed_on: Vec::new() };
    if attachment.moves_nic() {
        prober.passed_on = attachment.original.addresses.iter().map(|net| net.addr()).collect();
    } else if attachment.mode != Mode::Move {
        let mut node = Netlink::open()?;
        let parent = lower::raise(attachment, &mut node)?;
        let on_parent = node.addresses()?.into_iter().filter(|address| address.link == parent.index);
        prober.taken = on_parent.map(|address| (address.net.addr(), parent.mac)).collect();
    }
    Ok(prober)
}
