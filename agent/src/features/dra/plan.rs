//! Decides everything about an allocated claim. No link is changed here.

use anyhow::{Context, Result, bail, ensure};
use nodeweir_link::{Link, Mac, Netlink, Target, sysctl};
use nodeweir_model::IPV6_LINK_LOCAL;
use sha2::{Digest, Sha256};

use super::api::{Allocation, Claim};
use super::attach::lower;
use super::claim::{Attachment, Dhcp, Original, Prepared};
use super::inventory::{Device, Stay};
use super::parameters::{Mode, Parameters};
use super::state::State;

/// `stored` are the node's claims, among which may be an earlier plan for this one.
pub fn plan(
    claim: &Claim,
    parameters: &[Parameters],
    devices: &[Device],
    stored: &[&Prepared],
    node: &mut Netlink,
) -> Result<Prepared> {
    let [pod] = &claim.consumers[..] else {
        bail!("the claim has {} consumers, and a NIC can be in one pod only", claim.consumers.len())
    };
    ensure!(pod.is_pod, "the claim's consumer {} is not a pod", pod.name);
    let others = || stored.iter().filter(|other| other.uid != claim.uid);
    let of_pod = others().filter(|other| other.pod_uid == pod.uid).flat_map(|other| &other.attachments);
    let names = names(parameters, of_pod.map(|attachment| attachment.name.clone()).collect())?;

    let mut attachments: Vec<Attachment> = Vec::new();
    for ((allocation, parameters), name) in claim.allocations.iter().zip(parameters).zip(names) {
        let device = devices.iter().find(|device| device.name == allocation.device);
        let device = device.with_context(|| format!("device {} is no longer on this node", allocation.device))?;
        let held = others().flat_map(|other| other.attachments.iter().map(|it| (&other.name, it)));
        for (holder, other) in held.chain(attachments.iter().map(|it| (&claim.name, it))) {
            ensure_compatible(device, parameters, other, holder)?;
        }
        let id = format!("{}-{}", claim.uid, attachments.len());
        let mut planned = attachment(id, name, allocation, parameters, device, node)?;
        // A NIC that we have brought up ourselves goes down again after its last user.
        let mut earlier = stored.iter().flat_map(|it| &it.attachments).filter(|it| it.device.name == device.name);
        if let Some(Attachment { original, .. }) = earlier.find(|it| !it.original.up) {
            planned.original.up = false;
            planned.original.accept_ra = original.accept_ra;
        }
        attachments.push(planned);
    }
    Ok(Prepared {
        uid: claim.uid.clone(),
        namespace: claim.namespace.clone(),
        name: claim.name.clone(),
        pod_uid: pod.uid.clone(),
        pod_name: pod.name.clone(),
        waiting_pods: Vec::new(),
        attachments,
        has_leases: parameters.iter().any(|it| !it.interface.addresses.is_empty() || it.open_ranges().count() > 0),
        is_generated: claim.is_generated,
        state: State::Leasing,
        network: None,
    })
}

/// The devices' names in the pod, which has `taken` already.
fn names(parameters: &[Parameters], mut taken: Vec<String>) -> Result<Vec<String>> {
    for name in parameters.iter().filter_map(|it| it.interface.name.clone()) {
        ensure!(!taken.contains(&name), "interface.name: {name:?} is given to two of the pod's devices");
        taken.push(name);
    }
    let mut free = (1..).map(|number| format!("net{number}")).filter(|name| !taken.contains(name));
    Ok(parameters.iter().filter_map(|it| it.interface.name.clone().or_else(|| free.next())).collect())
}

/// A link can move, or have macvlan children, or have ipvlan children. A NIC that stays can have any VLANs besides.
fn ensure_compatible(device: &Device, parameters: &Parameters, other: &Attachment, holder: &str) -> Result<()> {
    let mode = parameters.mode();
    let vlan = parameters.vlan;
    if other.device.name != device.name {
        return Ok(());
    }
    let moves_nic = other.moves_nic() || mode.moves_nic(vlan);
    let clashes = other.vlan == vlan && (mode == Mode::Move || other.mode != mode);
    match vlan {
        Some(id) if clashes => bail!("VLAN {id} of device {} is held by claim {holder}", device.name),
        _ if clashes || moves_nic => bail!("device {} is held by claim {holder}", device.name),
        _ => Ok(()),
    }
}

fn attachment(
    id: String,
    name: String,
    allocation: &Allocation,
    parameters: &Parameters,
    device: &Device,
    node: &mut Netlink,
) -> Result<Attachment> {
    let nic = node.existing_link(&device.link)?;
    let mode = parameters.mode();
    let Parameters { interface, vlan, .. } = parameters;
    let moves_nic = mode.moves_nic(*vlan);
    if moves_nic {
        device.ensure_movable()?;
    }
    if device.stays == Some(Stay::Uplink) {
        ensure_not_the_nodes(parameters, node)?;
    }
    let lower = lower_link(&nic, parameters, node)?;
    let mtu = interface.mtu.unwrap_or(lower.mtu);
    let most = if moves_nic { nic.max_mtu.unwrap_or(u32::MAX) } else { lower.mtu };
    ensure!(mtu <= most, "interface.mtu: {mtu} is more than the {most} that {} allows", lower.name);
    let share = allocation.bandwidth.filter(|&bits| bits < device.bandwidth());
    ensure!(share != Some(0), "capacity.requests: a bandwidth of 0 would carry nothing");
    ensure!(
        !moves_nic || share.is_none(),
        "capacity.requests: the class hands over whole NICs, so the claim cannot ask for a part of the bandwidth"
    );

    let digest = Sha256::digest(&id);
    let own =
        if mode == Mode::Macvlan { Mac([2, digest[0], digest[1], digest[2], digest[3], digest[4]]) } else { lower.mac };
    let mac = interface.hardware_addr.unwrap_or(own);
    ensure!(mode != Mode::Macvlan || mac != lower.mac, "interface.hardwareAddr: {mac} is that of {}", lower.name);
    let on_link = node.addresses()?.into_iter().filter(|address| address.link == nic.index).map(|address| address.net);
    let addresses = on_link.filter(|net| !IPV6_LINK_LOCAL.contains(&net.addr())).collect();
    let accept_ra = sysctl::get(&lower::accept_ra(&nic.name)).ok().filter(|_| !nic.up);
    let routes: Vec<Vec<u8>> = if moves_nic { node.save_routes(nic.index)? } else { Vec::new() };
    Ok(Attachment {
        id,
        request: allocation.request.clone(),
        share_id: allocation.share_id.clone(),
        device: device.clone(),
        original: Original { mac: nic.mac, alias: nic.alias, up: nic.up, addresses, accept_ra, routes },
        mode,
        name,
        mtu,
        mac,
        addresses: interface.addresses.clone(),
        routes: parameters.routes.clone(),
        guard: parameters.guard.unwrap_or(true),
        bits_per_second: share.filter(|_| parameters.limit_bandwidth != Some(false)),
        vlan: *vlan,
        dhcp: parameters.uses_dhcp().then(|| Dhcp { max_mtu: interface.mtu.is_none().then_some(most), lease: None }),
        rules: parameters.rules.clone(),
        neighbors: parameters.neighbors.clone(),
        sysctls: parameters.sysctls.clone(),
    })
}

/// The link whose MAC and MTU the device starts from. A VLAN link of ours has the NIC's.
fn lower_link(nic: &Link, parameters: &Parameters, node: &mut Netlink) -> Result<Link> {
    let Some(id) = parameters.vlan else { return Ok(nic.clone()) };
    let Some(link) = lower::foreign_vlan(nic, id, node)? else { return Ok(nic.clone()) };
    ensure!(
        parameters.mode() != Mode::Move,
        "vlan: the node has VLAN {id} as {}, so pods can only share it",
        link.name
    );
    Ok(link)
}

/// A child of the uplink with such an address would draw the node's own traffic.
fn ensure_not_the_nodes(parameters: &Parameters, node: &mut Netlink) -> Result<()> {
    let gateway = |target| if let Target::Gateway { address, .. } = target { Some(address) } else { None };
    let vital: Vec<_> = node.routes()?.into_iter().filter_map(|it| gateway(it.target)).chain(node.ips()?).collect();
    match parameters.interface.addresses.iter().find(|it| vital.contains(&it.addr())) {
        Some(address) => bail!("interface.addresses: {address} is the node's, or a gateway's of the node"),
        None => Ok(()),
    }
}
