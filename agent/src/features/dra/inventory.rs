//! Which of the node's links may be claimed, and what is known of each.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use glob::Pattern;
use nodeweir_link::{Error, Link, Netlink, Rdma, Target};
use nodeweir_model::dra::{Device, StayReason, device_name};

/// The link kinds that we offer; hardware has an empty kind. Bridges, tunnels and the like cannot be handed to a pod.
const KINDS: [&str; 7] = ["", "veth", "vlan", "macvlan", "ipvlan", "bond", "dummy"];
const MAX_STACK_DEPTH: usize = 8;
/// The start of the name of each VLAN link that we make.
pub const VLAN_LINK_PREFIX: &str = "nwv";
/// How the common CNI plugins name the node's end of a pod's veth.
const POD_LINKS: [&str; 7] = [nodeweir_model::POD_LINK_PREFIX, "veth", "cali", "lxc", "eni", "gke", "azv"];

/// The administrator's choice of links.
#[derive(Clone, Default)]
pub struct Selection {
    /// If there are any, only links that match one are offered.
    pub patterns: Vec<Pattern>,
    pub includes_uplink: bool,
}

/// `sysfs` is the link's folder.
fn read_device(link: &Link, sysfs: &Path) -> Device {
    let number = |folder: &Path, file| fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok();
    let file_name = |path: &Path| Some(path.file_name()?.to_str()?.to_owned());
    let hardware = sysfs.join("device").canonicalize().unwrap_or_default();
    // A virtio NIC is one level below its PCI function.
    let pci =
        hardware.ancestors().take(2).find(|it| it.join("subsystem").read_link().is_ok_and(|bus| bus.ends_with("pci")));
    let is_immovable = link.is_immovable || link.kind == "bond" || sysfs.join("phy80211").exists();
    Device {
        name: device_name(&link.name),
        link: link.name.clone(),
        mac: link.mac.to_string(),
        mtu: link.mtu,
        kind: if link.kind.is_empty() { "physical" } else { &link.kind }.into(),
        megabits: number(sysfs, "speed").filter(|&speed| speed > 0),
        driver: sysfs.join("device/driver").read_link().ok().and_then(|driver| file_name(&driver)),
        pci_bus_id: pci.and_then(file_name),
        pcie_root: pci
            .and_then(|pci| pci.ancestors().filter_map(file_name).filter(|name| name.starts_with("pci")).last()),
        numa_node: pci.and_then(|pci| number(pci, "numa_node")),
        is_virtual_function: pci.is_some_and(|pci| pci.join("physfn").exists()),
        virtual_functions: pci.and_then(|pci| number(pci, "sriov_totalvfs")),
        lost_carrier: link.up && !link.carrier,
        stays: is_immovable.then_some(StayReason::Immovable),
        rdma: None,
    }
}

pub fn offered(netlink: &mut Netlink, node_addresses: &[IpAddr], selection: &Selection) -> Result<Vec<Device>, Error> {
    let Selection { patterns, includes_uplink } = selection;
    let links = netlink.links()?;
    let routes = netlink.routes()?;
    let holding = netlink.addresses()?.into_iter().filter(|address| node_addresses.contains(&address.net.addr()));
    let uplinks = holding.map(|address| address.link).chain(netlink.default_links()?).collect();
    let carriers = carriers_of(uplinks, &links);
    let leads_to_pod = |link: &Link| {
        let host_route = routes.iter().any(|it| {
            it.target == Target::Link(link.index) && it.destination.prefix_len() == it.destination.max_prefix_len()
        });
        link.kind == "veth" && (host_route || POD_LINKS.iter().any(|prefix| link.name.starts_with(prefix)))
    };
    let mut rdma = if Rdma::is_loaded() { Rdma::open()?.by_link()? } else { BTreeMap::new() };
    let mut devices = Vec::new();
    for link in &links {
        let is_free = link.is_ethernet && link.controller.is_none() && !link.name.starts_with(VLAN_LINK_PREFIX);
        let is_selected = patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(&link.name));
        if !is_free || !is_selected {
            continue;
        }
        let is_uplink = with_parents(link.index, &links).any(|index| carriers.contains(&index));
        let has_offered_kind = KINDS.contains(&link.kind.as_str());
        let is_offered = if is_uplink {
            // A bridge that stays on the node can have children too.
            *includes_uplink && (has_offered_kind || link.kind == "bridge")
        } else {
            has_offered_kind && !leads_to_pod(link)
        };
        if !is_offered {
            continue;
        }
        let mut device = read_device(link, &Path::new("/sys/class/net").join(&link.name));
        if is_uplink {
            device.stays = Some(StayReason::Uplink);
        }
        device.rdma = rdma.remove(&link.index).map(|it| it.name);
        devices.push(device);
    }
    Ok(devices)
}

/// The uplinks, and every link that carries one: its bond or bridge members and its parent, recursively.
fn carriers_of(uplinks: HashSet<u32>, links: &[Link]) -> HashSet<u32> {
    let mut carriers = uplinks;
    for _ in 0..MAX_STACK_DEPTH {
        let members = links.iter().filter(|link| link.controller.is_some_and(|it| carriers.contains(&it)));
        let indexes = members.map(|link| link.index).chain(carriers.iter().copied());
        carriers = indexes.flat_map(|index| with_parents(index, links)).collect();
    }
    carriers
}

/// The link's index, and those of the links that it is stacked on.
fn with_parents(index: u32, links: &[Link]) -> impl Iterator<Item = u32> {
    let parent = |&index: &u32| {
        let link = links.iter().find(|link| link.index == index)?;
        if link.kind == "veth" || link.peer_is_elsewhere { None } else { link.peer }
    };
    std::iter::successors(Some(index), parent).take(MAX_STACK_DEPTH)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_virtual_functions_place_is_read_from_sysfs() {
        let root = tempfile::tempdir().unwrap();
        let pci = root.path().join("devices/pci0000:80/0000:80:01.0/0000:8a:00.1");
        let link = root.path().join("eth1");
        fs::create_dir_all(pci.join("physfn")).unwrap();
        fs::create_dir_all(&link).unwrap();
        symlink(&pci, link.join("device")).unwrap();
        symlink("../../bus/pci", pci.join("subsystem")).unwrap();
        symlink("../../bus/pci/drivers/iavf", pci.join("driver")).unwrap();
        fs::write(link.join("speed"), "25000\n").unwrap();
        for (numa_node, expected) in [("1\n", Some(1)), ("-1\n", None)] {
            fs::write(pci.join("numa_node"), numa_node).unwrap();
            let device = read_device(&Link::default(), &link);
            let place = [&device.pci_bus_id, &device.pcie_root, &device.driver].map(|it| it.as_deref().unwrap());
            assert_eq!(place, ["0000:8a:00.1", "pci0000:80", "iavf"]);
            assert_eq!(
                (device.numa_node, device.is_virtual_function, device.bandwidth()),
                (expected, true, 25_000_000_000)
            );
        }
    }
}
