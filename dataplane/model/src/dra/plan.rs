//! Decides everything about an allocated claim.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use super::allocation::{Allocation, Claim};
use super::claim::{Attachment, Dhcp, Original, Prepared};
use super::device::{Device, UnmovableError};
use super::parameters::{Mode, Parameters};
use super::state::ClaimState;
use crate::Mac;
use crate::nic::{RdmaGrant, RdmaScope};
use crate::services::Name;

/// An allocated device, as the node has it now.
#[derive(Clone, Debug)]
pub struct NicFacts {
    pub device: Device,
    pub link: LowerLink,
    pub max_mtu: Option<u32>,
    pub original: Original,
    /// The link that the administrator has made on the NIC for the VLAN of the parameters.
    pub foreign_vlan: Option<LowerLink>,
    /// If the NIC is an uplink: the addresses of the node and of its gateways. A child with one of them would draw the
    /// node's own traffic.
    pub node_addresses: Vec<IpAddr>,
    pub rdma_scope: RdmaScope,
    /// The PCI addresses of its virtual functions.
    pub virtual_functions: Vec<String>,
    /// The PCI address of its physical function.
    pub physical_function: Option<String>,
}

/// The claim that is in another's way.
#[derive(Clone, Debug)]
pub struct Holder {
    pub claim: Name,
    pub uid: String,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.claim.name())
    }
}

/// A link on the node, from which a pod's device takes its MAC and MTU.
#[derive(Clone, Debug)]
pub struct LowerLink {
    pub name: String,
    pub mac: Mac,
    pub mtu: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("the claim has {0} consumers, and a NIC can be in one pod only")]
    ConsumerCount(usize),
    #[error("the claim's consumer {0} is not a pod")]
    NotAPod(String),
    #[error("interface.name: {0:?} is given to two of the pod's devices")]
    NameTaken(String),
    #[error("device {0} is no longer on this node")]
    DeviceGone(String),
    #[error("device {device} is held by claim {holder}")]
    DeviceHeld { device: String, holder: Holder },
    #[error("VLAN {id} of device {device} is held by claim {holder}")]
    VlanHeld { id: u16, device: String, holder: Holder },
    #[error("rdma: {device} can be in one pod only, and is held by claim {holder}")]
    RdmaHeld { device: String, holder: Holder },
    #[error("device {device} cannot move, since claim {holder} has settings on it for a virtual function")]
    PhysicalFunctionInUse { device: String, holder: Holder },
    #[error("rdma: {0} has no RDMA device; select devices that have the attribute rdma")]
    NoRdma(String),
    #[error("vlan: the node has VLAN {id} as {link}, so pods can only share it")]
    VlanOfNode { id: u16, link: String },
    #[error(transparent)]
    Unmovable(#[from] UnmovableError),
    #[error("interface.addresses: {0} is the node's, or a gateway's of the node")]
    AddressOfNode(IpNet),
    #[error("interface.mtu: {mtu} is more than the {max_mtu} that {link} allows")]
    MtuTooLarge { mtu: u32, max_mtu: u32, link: String },
    #[error("interface.hardwareAddr: {mac} is that of {link}")]
    MacOfLowerLink { mac: Mac, link: String },
    #[error("capacity.requests: a bandwidth of 0 would carry nothing")]
    NoBandwidth,
    #[error("capacity.requests: the class hands over whole NICs, so the claim cannot ask for a part of the bandwidth")]
    ShareOfWholeNic,
}

impl PlanError {
    /// The claim whose end would make room.
    pub fn holder(&self) -> Option<&Holder> {
        match self {
            Self::DeviceHeld { holder, .. } | Self::VlanHeld { holder, .. } => Some(holder),
            Self::RdmaHeld { holder, .. } | Self::PhysicalFunctionInUse { holder, .. } => Some(holder),
            _ => None,
        }
    }
}

/// `parameters` and `nics` have one entry for each of the claim's allocations; a NIC that is not on the node is
/// `None`. `stored` are the node's claims, among which may be an earlier plan for this one.
pub fn plan(
    claim: &Claim,
    parameters: &[Parameters],
    nics: &[Option<NicFacts>],
    stored: &[&Prepared],
) -> Result<Prepared, PlanError> {
    let [pod] = &claim.consumers[..] else { return Err(PlanError::ConsumerCount(claim.consumers.len())) };
    if !pod.is_pod {
        return Err(PlanError::NotAPod(pod.name.clone()));
    }
    let others: Vec<_> = stored.iter().filter(|other| other.uid != claim.uid).collect();
    let of_pod = others.iter().filter(|other| other.pod_uid == pod.uid).flat_map(|other| &other.attachments);
    let names = interface_names(parameters, of_pod.map(|attachment| attachment.name.clone()).collect())?;

    let mut attachments: Vec<Attachment> = Vec::new();
    for (index, name) in names.into_iter().enumerate() {
        let allocation = &claim.allocations[index];
        let parameters = &parameters[index];
        let of_others = others.iter().map(|it| (&it.uid, Name::new(&it.namespace, &it.name), &it.attachments));
        let own = (&claim.uid, Name::new(&claim.namespace, &claim.name), &attachments);
        let mut held = Vec::new();
        for (uid, name, attachments) in of_others.chain([own]) {
            held.extend(attachments.iter().map(|it| (it, Holder { claim: name.clone(), uid: uid.clone() })));
        }
        for (other, holder) in &held {
            ensure_compatible(&allocation.device, parameters, other, holder)?;
        }
        let Some(nic) = &nics[index] else { return Err(PlanError::DeviceGone(allocation.device.clone())) };
        let mut planned = attachment(format!("{}-{index}", claim.uid), name, allocation, parameters, nic)?;
        for (other, holder) in &held {
            ensure_hardware_is_free(&planned, nic, other, holder)?;
        }
        // A NIC that we have brought up ourselves goes down again after its last user.
        let mut earlier = stored.iter().flat_map(|it| &it.attachments).filter(|it| it.device.name == nic.device.name);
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
        name_in_pod: claim.name_in_pod.clone(),
        state: ClaimState::Leasing,
        network: None,
    })
}

/// The devices' names in the pod, which has `taken` already.
fn interface_names(parameters: &[Parameters], mut taken: Vec<String>) -> Result<Vec<String>, PlanError> {
    for name in parameters.iter().filter_map(|it| it.interface.name.clone()) {
        if taken.contains(&name) {
            return Err(PlanError::NameTaken(name));
        }
        taken.push(name);
    }
    let mut free = (1..).map(|number| format!("net{number}")).filter(|name| !taken.contains(name));
    Ok(parameters.iter().filter_map(|it| it.interface.name.clone().or_else(|| free.next())).collect())
}

/// A link can move, or have macvlan children, or have ipvlan children. A NIC that stays can have any VLANs besides.
fn ensure_compatible(
    device: &str,
    parameters: &Parameters,
    other: &Attachment,
    holder: &Holder,
) -> Result<(), PlanError> {
    if other.device.name != device {
        return Ok(());
    }
    let mode = parameters.mode();
    let vlan = parameters.vlan;
    let clashes = other.vlan == vlan && (mode == Mode::Move || other.mode != mode);
    if clashes && let Some(id) = vlan {
        return Err(PlanError::VlanHeld { id, device: device.into(), holder: holder.clone() });
    }
    if clashes || other.moves_nic() || mode.moves_nic(vlan) {
        return Err(PlanError::DeviceHeld { device: device.into(), holder: holder.clone() });
    }
    Ok(())
}

fn ensure_hardware_is_free(
    planned: &Attachment,
    nic: &NicFacts,
    other: &Attachment,
    holder: &Holder,
) -> Result<(), PlanError> {
    let holder = holder.clone();
    let shares_rdma = planned.rdma.is_some() && other.rdma.is_some() && planned.device.rdma == other.device.rdma;
    if shares_rdma && nic.rdma_scope == RdmaScope::OneNamespace {
        return Err(PlanError::RdmaHeld { device: planned.device.rdma.clone().unwrap_or_default(), holder });
    }
    let is_its_function = other.device.pci_bus_id.as_ref().is_some_and(|id| nic.virtual_functions.contains(id));
    if planned.moves_nic() && is_its_function && other.virtual_function.is_some() {
        return Err(PlanError::PhysicalFunctionInUse { device: planned.device.name.clone(), holder });
    }
    let is_its_parent = nic.physical_function.is_some() && nic.physical_function == other.device.pci_bus_id;
    if planned.virtual_function.is_some() && is_its_parent && other.moves_nic() {
        return Err(PlanError::DeviceHeld { device: other.device.name.clone(), holder });
    }
    Ok(())
}

fn attachment(
    id: String,
    name: String,
    allocation: &Allocation,
    parameters: &Parameters,
    nic: &NicFacts,
) -> Result<Attachment, PlanError> {
    let mode = parameters.mode();
    let interface = &parameters.interface;
    let moves_nic = mode.moves_nic(parameters.vlan);
    if moves_nic {
        nic.device.ensure_movable()?;
    }
    if let Some(&address) = interface.addresses.iter().find(|it| nic.node_addresses.contains(&it.addr())) {
        return Err(PlanError::AddressOfNode(address));
    }
    let lower = lower_link(nic, parameters)?;
    let mtu = interface.mtu.unwrap_or(lower.mtu);
    let max_mtu = if moves_nic { nic.max_mtu.unwrap_or(u32::MAX) } else { lower.mtu };
    if mtu > max_mtu {
        return Err(PlanError::MtuTooLarge { mtu, max_mtu, link: lower.name.clone() });
    }
    let share = allocation.bandwidth.filter(|&bits| bits < nic.device.bandwidth());
    if share == Some(0) {
        return Err(PlanError::NoBandwidth);
    }
    if moves_nic && share.is_some() {
        return Err(PlanError::ShareOfWholeNic);
    }
    let default_mac = if mode == Mode::Macvlan { derived_mac(&id) } else { lower.mac };
    let mac = interface.hardware_addr.unwrap_or(default_mac);
    if mode == Mode::Macvlan && mac == lower.mac {
        return Err(PlanError::MacOfLowerLink { mac, link: lower.name.clone() });
    }
    // On a shared NIC, RDMA could also send from the addresses of the node and of other pods.
    let has_rdma = parameters.rdma.unwrap_or(moves_nic && nic.device.rdma.is_some());
    if has_rdma && nic.device.rdma.is_none() {
        return Err(PlanError::NoRdma(nic.device.link.clone()));
    }
    let dhcp = Dhcp { max_mtu: interface.mtu.is_none().then_some(max_mtu), lease: None };
    Ok(Attachment {
        id,
        request: allocation.request.clone(),
        class: Some(allocation.class.clone()),
        share_id: allocation.share_id.clone(),
        device: nic.device.clone(),
        original: nic.original.clone(),
        mode,
        name,
        mtu,
        mac,
        addresses: interface.addresses.clone(),
        routes: parameters.routes.clone(),
        guard: parameters.guard.unwrap_or(true),
        bits_per_second: if parameters.limit_bandwidth.unwrap_or(true) { share } else { None },
        vlan: parameters.vlan,
        dhcp: parameters.uses_dhcp().then_some(dhcp),
        rules: parameters.rules.clone(),
        neighbors: parameters.neighbors.clone(),
        sysctls: parameters.sysctls.clone(),
        skips_probes: parameters.probe == Some(false),
        offloads: parameters.offloads(),
        rdma: has_rdma.then(RdmaGrant::default),
        virtual_function: parameters.virtual_function(),
    })
}

/// A locally administered MAC, which is the same on any node that prepares the claim.
fn derived_mac(attachment_id: &str) -> Mac {
    let digest = Sha256::digest(attachment_id);
    Mac([2, digest[0], digest[1], digest[2], digest[3], digest[4]])
}

/// A VLAN link that we make has the NIC's MAC and MTU, so only the administrator's can differ.
fn lower_link<'a>(nic: &'a NicFacts, parameters: &Parameters) -> Result<&'a LowerLink, PlanError> {
    let (Some(id), Some(link)) = (parameters.vlan, &nic.foreign_vlan) else { return Ok(&nic.link) };
    if parameters.mode() == Mode::Move {
        return Err(PlanError::VlanOfNode { id, link: link.name.clone() });
    }
    Ok(link)
}
