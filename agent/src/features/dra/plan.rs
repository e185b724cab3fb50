//! Decides everything about an allocated claim. No link is changed here.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use nodeweir_link::{Mac, Netlink};
use sha2::{Digest, Sha256};

use super::api::{Allocation, Claim};
use super::claim::{Attachment, Original, Prepared};
use super::inventory::Device;
use super::parameters::{Mode, Parameters};
use super::state::State;

/// `others` are the node's other prepared claims.
pub fn plan(
    claim: &Claim,
    parameters: &[Parameters],
    devices: &[Device],
    others: &[&Prepared],
    node: &mut Netlink,
) -> Result<Prepared> {
    let [pod] = &claim.consumers[..] else {
        bail!("the claim has {} consumers, and a NIC can be in one pod only", claim.consumers.len())
    };
    ensure!(pod.is_pod, "the claim's consumer {} is not a pod", pod.name);
    let of_pod = others.iter().filter(|other| other.pod_uid == pod.uid).flat_map(|other| &other.attachments);
    let mut names: Vec<_> = of_pod.map(|attachment| attachment.name.clone()).collect();
    for name in parameters.iter().filter_map(|it| it.interface.name.clone()) {
        ensure!(!names.contains(&name), "interface.name: {name:?} is given to two of the pod's devices");
        names.push(name);
    }

    let mut attachments: Vec<Attachment> = Vec::new();
    for (allocation, parameters) in claim.allocations.iter().zip(parameters) {
        let device = devices.iter().find(|device| device.name == allocation.device);
        let device = device.with_context(|| format!("device {} is no longer on this node", allocation.device))?;
        let mode = parameters.mode.unwrap_or_default();
        let held = others.iter().flat_map(|other| other.attachments.iter().map(|it| (&other.name, it)));
        for (holder, other) in held.chain(attachments.iter().map(|it| (&claim.name, it))) {
            let shareable = mode != Mode::Move && other.mode == mode;
            ensure!(other.device.name != device.name || shareable, "device {} is held by claim {holder}", device.name);
        }
        let name = parameters.interface.name.clone().unwrap_or_else(|| {
            let free =
                (1..).map(|number| format!("net{number}")).find(|name| !names.contains(name)).unwrap_or_default();
            names.push(free.clone());
            free
        });
        attachments.push(attachment(
            format!("{}-{}", claim.uid, attachments.len()),
            name,
            allocation,
            parameters,
            device,
            node,
        )?);
    }
    let has_leases = parameters.iter().any(|it| !it.ranges.is_empty());
    Ok(Prepared {
        uid: claim.uid.clone(),
        namespace: claim.namespace.clone(),
        name: claim.name.clone(),
        pod_uid: pod.uid.clone(),
        pod_name: pod.name.clone(),
        attachments,
        has_leases,
        state: if has_leases { State::Leasing } else { State::Prepared },
    })
}

fn attachment(
    id: String,
    name: String,
    allocation: &Allocation,
    parameters: &Parameters,
    device: &Device,
    node: &mut Netlink,
) -> Result<Attachment> {
    let (link, mode) = (node.existing_link(&device.link)?, parameters.mode.unwrap_or_default());
    let mtu = parameters.interface.mtu.unwrap_or(link.mtu);
    let most = if mode == Mode::Move { link.max_mtu.unwrap_or(u32::MAX) } else { link.mtu };
    ensure!(mtu <= most, "interface.mtu: {mtu} is more than the {most} that {} allows", link.name);
    let share = allocation.bandwidth.filter(|&bits| bits < device.bandwidth());
    ensure!(share != Some(0), "capacity.requests: a bandwidth of 0 would carry nothing");
    ensure!(
        mode != Mode::Move || share.is_none(),
        "capacity.requests: the class hands over whole NICs, so the claim cannot ask for a part of the bandwidth"
    );

    let digest = Sha256::digest(&id);
    let own =
        if mode == Mode::Macvlan { Mac([2, digest[0], digest[1], digest[2], digest[3], digest[4]]) } else { link.mac };
    let on_link = node.addresses()?.into_iter().filter(|address| address.link == link.index).map(|address| address.net);
    let addresses = on_link.filter(|net| !matches!(net.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local())).collect();
    Ok(Attachment {
        id,
        request: allocation.request.clone(),
        share_id: allocation.share_id.clone(),
        device: device.clone(),
        original: Original { mac: link.mac, alias: link.alias, up: link.up, addresses },
        mode,
        name,
        mtu,
        mac: parameters.interface.hardware_addr.unwrap_or(own),
        addresses: parameters.interface.addresses.clone(),
        routes: parameters.routes.clone(),
        guard: parameters.guard.unwrap_or(true),
        bits_per_second: share,
    })
}
