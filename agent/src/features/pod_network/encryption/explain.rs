//! Explains what becomes of a packet on its way to another Node.

use std::net::IpAddr;

use nodeweir_link::packet_path::wireguard;
use nodeweir_model::Family;
use serde::Serialize;

use super::protection::{Protection, ProtectionState};
use crate::declaration::explanation::{AddressLocation, Ends, Journey, Stage, Step};
use crate::features::pod_network::observations::Observed;
use crate::sources::nodes::Nodes;

#[derive(Serialize)]
struct EndpointDetails {
    encryption: Protection,
}

pub fn step(observed: Observed, nodes: Nodes) -> Step {
    Step::new(Stage::Postrouting(wireguard::GUARD), move |Journey { question, frontends, ends, .. }| {
        for frontend in frontends {
            let Some(client) = question.client(Family::of(frontend.address.ip())) else { continue };
            // A stranger's packet that nothing translates does not come by this node.
            if !ends.is_here(client) && !frontend.is_translated() {
                continue;
            }
            for endpoint in frontend.chosen_mut() {
                let Some(encryption) = protection(&observed, &nodes, ends, client, endpoint.address.ip()) else {
                    continue;
                };
                let Protection { state, reason } = &encryption;
                endpoint.is_dropped |= *state == ProtectionState::Dropped;
                endpoint
                    .add_row("on the wire", reason.as_ref().map_or(state.to_string(), |why| format!("{state}: {why}")));
                endpoint.details.add(&EndpointDetails { encryption });
            }
        }
        Ok(())
    })
}

/// `None` unless this node encrypts, and the server is on another Node.
fn protection(observed: &Observed, nodes: &Nodes, ends: &Ends, client: IpAddr, server: IpAddr) -> Option<Protection> {
    let plan = observed.plan.as_ref()?;
    let node = ends.nodes.get(&server)?;
    let pair = plan.pairs.get(node)?;
    if ends.location(client) == Some(AddressLocation::Node) && nodes.get(node)?.addresses.contains(&server) {
        return Some(Protection::clear("both ends are on the hosts' network"));
    }
    let is_covered = plan.encrypted.addresses.contains_key(&server)
        || plan.encrypted.ranges.keys().any(|range| range.contains(&server));
    if pair.is_encrypted && !is_covered {
        return Some(Protection::clear("this is not the Node's first address"));
    }
    Some(Protection::of(pair, observed.link_problem.is_none()))
}
