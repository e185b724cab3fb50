//! The claimed NICs, for `status`, `explain` and the metrics.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_kernel::bpf::{Guard, Traffic};
use nodeweir_model::dra::{Attachment, ClaimCondition, Prepared};
use nodeweir_model::policy::Direction;
use serde::Serialize;

use super::attach::pins;
use super::policy::NicReport;
use super::snapshot::Observed;
use crate::declaration::Row;
use crate::runtime::metrics::Sample;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NicStatus {
    claim: String,
    pod: String,
    device: String,
    vlan: Option<u16>,
    interface: String,
    addresses: Vec<IpNet>,
    attached: bool,
    ready: bool,
    reason: &'static str,
    dhcp_lease_expires: Option<Timestamp>,
    class: Option<String>,
    /// The RDMA device that the pod gets.
    rdma_device: Option<String>,
    /// The directions in which a MultiNetworkPolicy isolates it.
    isolated: Vec<&'static str>,
}

impl Row for NicStatus {
    const HEADINGS: &[&str] = &["CLAIM", "POD", "DEVICE", "INTERFACE", "STATE", "ADDRESSES", "ISOLATED"];

    fn cells(&self) -> Vec<String> {
        let device = self.vlan.map_or(self.device.clone(), |id| format!("{} (VLAN {id})", self.device));
        let device = device + &self.rdma_device.as_ref().map(|name| format!(" (RDMA {name})")).unwrap_or_default();
        let mut addresses: Vec<_> = self.addresses.iter().map(IpNet::to_string).collect();
        if let Some(time) = self.dhcp_lease_expires {
            addresses.push(format!("(DHCP until {time:.0})"));
        }
        let state = if self.attached { "attached" } else { "prepared" };
        let state =
            if self.reason.eq_ignore_ascii_case(state) { state.into() } else { format!("{state} ({})", self.reason) };
        let isolated = if self.isolated.is_empty() { "-".into() } else { self.isolated.join(",") };
        vec![self.claim.clone(), self.pod.clone(), device, self.interface.clone(), state, addresses.join(" "), isolated]
    }
}

fn devices(claims: &[Observed]) -> impl Iterator<Item = (&Prepared, &Attachment, &ClaimCondition)> {
    claims.iter().flat_map(|it| it.devices().map(move |(attachment, condition)| (&it.claim, attachment, condition)))
}

fn report_on<'a>(attachment: &Attachment, reports: &'a [NicReport]) -> Option<&'a NicReport> {
    reports.iter().find(|report| report.id == attachment.id)
}

pub fn nics(claims: &[Observed], reports: &[NicReport]) -> Vec<NicStatus> {
    let status = |(claim, attachment, condition): (&Prepared, &Attachment, &ClaimCondition)| NicStatus {
        claim: claim.to_string(),
        pod: claim.pod_name.clone(),
        device: attachment.device.link.clone(),
        vlan: attachment.vlan,
        interface: attachment.name.clone(),
        addresses: attachment.all_addresses(),
        attached: claim.state.is_attached(),
        ready: condition.is_ready(),
        reason: condition.reason(),
        dhcp_lease_expires: attachment.lease().map(|lease| lease.expires),
        class: attachment.class.clone(),
        rdma_device: attachment.rdma.as_ref().and(attachment.device.rdma.clone()),
        isolated: report_on(attachment, reports).iter().flat_map(|it| &it.isolated).map(|it| it.name()).collect(),
    };
    devices(claims).map(status).collect()
}

/// A sentence for each device that has one of the addresses.
pub fn notes(claims: &[Observed], ends: &[IpAddr]) -> Vec<String> {
    let note = |(claim, attachment, condition): (&Prepared, &Attachment, &ClaimCondition)| {
        let ip = attachment.ips().into_iter().find(|ip| ends.contains(ip))?;
        Some(format!(
            "{ip} is on {} of pod {}, from claim {claim}. Its packets bypass this node's Services and \
             NetworkPolicies. {condition}.",
            attachment.name, claim.pod_name
        ))
    };
    devices(claims).filter_map(note).collect()
}

pub fn samples(claims: &[Observed], reports: &[NicReport], bpf_dir: &Path) -> Vec<Sample> {
    let mut samples = Vec::new();
    for (claim, attachment, condition) in devices(claims) {
        let ready =
            Sample::gauge("claim_ready", "Whether a claimed device works in its pod", condition.is_ready().into());
        let mut of_device = Vec::new();
        if let Some(traffic) = Guard::traffic(&pins(attachment, bpf_dir)) {
            of_device.extend(traffic_samples(traffic));
        }
        if let Some(report) = report_on(attachment, reports) {
            of_device.extend(Direction::ALL.map(|direction| {
                let count = report.dropped[direction as usize];
                Sample::counter("claim_policy_dropped_packets", "Packets that MultiNetworkPolicies forbid", count)
                    .by("direction", direction.name())
            }));
        }
        of_device.push(ready);
        samples.extend(of_device.into_iter().map(|it| {
            it.by("namespace", &claim.namespace)
                .by("claim", &claim.name)
                .by("request", &attachment.request)
                .by("device", &attachment.device.name)
        }));
    }
    samples
}

fn traffic_samples(traffic: Traffic) -> [Sample; 5] {
    let packets = |direction, count| {
        Sample::counter("claim_packets", "Packets of a claimed device", count).by("direction", direction)
    };
    let bytes = |direction, count| {
        Sample::counter("claim_bytes", "Bytes of a claimed device", count).by("direction", direction)
    };
    [
        packets("sent", traffic.sent_packets),
        packets("received", traffic.received_packets),
        bytes("sent", traffic.sent_bytes),
        bytes("received", traffic.received_bytes),
        Sample::counter("claim_dropped_packets", "Packets that the guard has stopped", traffic.dropped_packets),
    ]
}
