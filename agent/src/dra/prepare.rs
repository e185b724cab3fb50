//! From an allocated claim to a stored plan, and back. No link is touched here.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use nodeweir_link::{Mac, Netlink};
use sha2::{Digest, Sha256};

use super::nri::Sandbox;
use super::parameters::{Mode, Parameters};
use super::store::Original;
use super::{Attachment, Device, Dra, Prepared};
use crate::api::{Allocation, Claim};
use crate::worker::Backoff;

impl Dra {
    pub(super) async fn prepare(&self, namespace: &str, name: &str, uid: &str) -> Result<Prepared> {
        let _turn = self.turn.lock().await;
        ensure!(
            self.nri_connected.load(Ordering::Relaxed),
            "the container runtime is not connected through NRI, so the pod would start without its NIC; \
             in containerd 1.7, set disable = false under [plugins.\"io.containerd.nri.v1.nri\"]"
        );
        let own = uid.to_owned();
        if let Some(done) =
            self.driver.ask(move |driver| driver.claim(&own).filter(|claim| !claim.leasing).cloned()).await
        {
            return Ok(done);
        }
        let claim = self.agent.api.claim(namespace, name).await?.filter(|claim| claim.uid == uid);
        let claim = claim.context("the claim is gone")?;
        let merge =
            |it: &Allocation| Parameters::merge(it.of_class.iter(), it.of_claim.iter()).map_err(anyhow::Error::msg);
        let parameters: Vec<_> = claim.allocations.iter().map(merge).collect::<Result<_>>()?;

        let planned = parameters.clone();
        let mut prepared = self.driver.ask(move |driver| driver.reserve(&claim, &planned)).await?;
        if prepared.leasing {
            let node_uid =
                self.driver.ask(|driver| driver.node.as_ref().map(|node| node.uid.clone())).await.unwrap_or_default();
            let claim = prepared.clone();
            for (attachment, parameters) in prepared.attachments.iter_mut().zip(parameters) {
                for pool in parameters.ranges {
                    let address = self.agent.api.lease(pool, &claim, &attachment.id, &node_uid).await?;
                    attachment.addresses.push(IpNet::new_assert(address, pool.range().prefix_len()));
                }
            }
            prepared.leasing = false;
            let leased = prepared.clone();
            self.driver.ask(|driver| driver.save(leased)).await?;
        }
        Ok(prepared)
    }

    pub(super) async fn unprepare(&self, uid: &str) -> Result<()> {
        let _turn = self.turn.lock().await;
        let [first, second] = [uid.to_owned(), uid.to_owned()];
        if self.driver.ask(move |driver| driver.release(&first)).await?.is_some_and(|claim| claim.has_leases) {
            self.agent.api.end_leases(uid).await?;
        }
        self.driver.ask(move |driver| driver.forget(&second)).await
    }

    /// The kubelet does not prepare a claim again for a later pod, so its sandbox is the first we hear of it.
    /// Says whether every claim that it might have could be read.
    pub(super) async fn check_newcomer(&self, sandbox: &Sandbox) -> Result<bool> {
        let Sandbox { namespace, pod_uid, .. } = sandbox;
        let suspects = self.claims().into_iter().filter(|it| it.namespace == *namespace && it.pod_uid != *pod_uid);
        let fetch = async |prepared: Prepared| (self.agent.api.claim(namespace, &prepared.name).await, prepared);
        let mut complete = true;
        for (claim, prepared) in futures_util::future::join_all(suspects.map(fetch)).await {
            complete &= claim.is_ok();
            let Some(claim) = claim.ok().flatten().filter(|claim| claim.uid == prepared.uid) else { continue };
            let Some(heir) = claim.consumers.iter().find(|pod| pod.uid == *pod_uid).cloned() else { continue };
            if claim.consumers.iter().any(|pod| pod.uid == prepared.pod_uid) {
                bail!("claim {} is in use by pod {}, and a NIC can be in one pod only", claim.name, prepared.pod_name);
            }
            self.driver.ask(move |driver| driver.hand_over(&prepared.uid, heir)).await?;
        }
        Ok(complete)
    }

    /// For a sandbox that started unchecked: it may be heir to a claim whose NIC is idle.
    pub(super) async fn check_later(self: Arc<Self>, sandbox: Sandbox) {
        let mut backoff = Backoff::up_to(Duration::from_secs(10));
        let is_idle = |claim: &Prepared| claim.namespace == sandbox.namespace && !claim.attached;
        loop {
            tokio::time::sleep(backoff.fail()).await;
            if !self.claims().iter().any(is_idle) || !sandbox.is_alive() {
                return;
            }
            let outcome = match self.check_newcomer(&sandbox).await {
                Ok(false) => continue,
                Ok(true) => self.driver.ask(move |driver| driver.sandbox_started(&sandbox)).await,
                Err(error) => Err(error),
            };
            return outcome.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
    }
}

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
        leasing: has_leases,
        has_leases,
        sandbox: None,
        attached: false,
        failure: None,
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
