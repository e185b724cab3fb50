//! Reads what the plan of a claim needs to know about the node. No link is changed here.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use nodeweir_link::{Link, Netlink, Rdma, Target, sysctl};
use nodeweir_model::IPV6_LINK_LOCAL;
use nodeweir_model::dra::{Device, LowerLink, NicFacts, Original, Parameters, StayReason};
use nodeweir_model::nic::RdmaScope;

use super::attach::{lower, offloads, virtual_function};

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
        rdma_scope: if device.rdma.is_some() { Rdma::open()?.scope()? } else { RdmaScope::default() },
        virtual_functions: (0..).map_while(|number| related_function(&nic, &format!("virtfn{number}"))).collect(),
        physical_function: related_function(&nic, "physfn"),
        original: original(device, nic, parameters, node)?,
    })
}

fn lower_link(link: &Link) -> LowerLink {
    LowerLink { name: link.name.clone(), mac: link.mac, mtu: link.mtu }
}

/// The PCI address behind one of the symbolic links of the NIC's function.
fn related_function(nic: &Link, relation: &str) -> Option<String> {
    let target = Path::new("/sys/class/net").join(&nic.name).join("device").join(relation).read_link().ok()?;
    Some(target.file_name()?.to_str()?.into())
}

fn has_soft_roce(device: &Device) -> Result<bool> {
    let Some(name) = &device.rdma else { return Ok(false) };
    let mut rdma = Rdma::open()?;
    Ok(rdma.device(name)?.is_some_and(|device| rdma.is_soft_roce(&device)))
}

fn original(device: &Device, nic: Link, parameters: &Parameters, node: &mut Netlink) -> Result<Original> {
    let on_link = node.addresses()?.into_iter().filter(|address| address.link == nic.index).map(|address| address.net);
    let addresses = on_link.filter(|net| !IPV6_LINK_LOCAL.contains(&net.addr())).collect();
    let accept_ra = if nic.up { None } else { sysctl::get(&lower::accept_ra(&nic.name)).ok() };
    let moves_nic = parameters.mode().moves_nic(parameters.vlan);
    let routes = if moves_nic { node.save_routes(nic.index)? } else { Vec::new() };
    let function = parameters.virtual_function().map(|asked| virtual_function::examine(asked, device, node));
    Ok(Original {
        offloads: offloads::examine(&parameters.offloads(), &nic, moves_nic)?,
        has_soft_roce: has_soft_roce(device)?,
        virtual_function: function.transpose()?,
        mac: nic.mac,
        alias: nic.alias,
        up: nic.up,
        addresses,
        accept_ra,
        routes,
    })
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
