//! Reads what the plan of a claim needs to know about the node. No link is changed here.

use std::net::IpAddr;

use anyhow::Result;
use nodeweir_link::{Link, Netlink, Target, sysctl};
use nodeweir_model::IPV6_LINK_LOCAL;
use nodeweir_model::dra::{Device, LowerLink, NicFacts, Original, Parameters, StayReason};

use super::attach::lower;

pub fn read(device: &Device, parameters: &Parameters, node: &mut Netlink) -> Result<NicFacts> {
    let nic = node.existing_link(&device.link)?;
    let foreign_vlan = match parameters.vlan {
        Some(id) => lower::foreign_vlan(&nic, id, node)?,
        None => None,
    };
    let is_uplink = device.stays == Some(StayReason::Uplink);
    Ok(NicFacts {
        device: device.clone(),
        link: lower_link(&nic),
        max_mtu: nic.max_mtu,
        foreign_vlan: foreign_vlan.as_ref().map(lower_link),
        node_addresses: if is_uplink { node_and_gateway_addresses(node)? } else { Vec::new() },
        original: original(nic, parameters, node)?,
    })
}

fn lower_link(link: &Link) -> LowerLink {
    LowerLink { name: link.name.clone(), mac: link.mac, mtu: link.mtu }
}

fn original(nic: Link, parameters: &Parameters, node: &mut Netlink) -> Result<Original> {
    let on_link = node.addresses()?.into_iter().filter(|address| address.link == nic.index).map(|address| address.net);
    let addresses = on_link.filter(|net| !IPV6_LINK_LOCAL.contains(&net.addr())).collect();
    let accept_ra = if nic.up { None } else { sysctl::get(&lower::accept_ra(&nic.name)).ok() };
    let moves_nic = parameters.mode().moves_nic(parameters.vlan);
    let routes = if moves_nic { node.save_routes(nic.index)? } else { Vec::new() };
    Ok(Original { mac: nic.mac, alias: nic.alias, up: nic.up, addresses, accept_ra, routes })
}

fn node_and_gateway_addresses(node: &mut Netlink) -> Result<Vec<IpAddr>> {
    let mut addresses = node.ips()?;
    for route in node.routes()? {
        if let Target::Gateway { address, .. } = route.target {
            addresses.push(address);
        }
    }
    Ok(addresses)
}
