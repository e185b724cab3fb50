//! The claimed NICs, for `status` and the metrics.

use std::path::Path;

use ipnet::IpNet;
use nodeweir_kernel::bpf::Guard;
use serde::Serialize;

use super::claim::{Attachment, Prepared};
use crate::declaration::Row;
use crate::runtime::metrics::Sample;

#[derive(Serialize)]
pub struct NicStatus {
    claim: String,
    pod: String,
    device: String,
    interface: String,
    addresses: Vec<IpNet>,
    attached: bool,
}

impl Row for NicStatus {
    const HEADINGS: &[&str] = &["CLAIM", "POD", "DEVICE", "INTERFACE", "STATE", "ADDRESSES"];

    fn cells(&self) -> Vec<String> {
        let addresses = self.addresses.iter().map(IpNet::to_string).collect::<Vec<_>>().join(" ");
        let state = if self.attached { "attached" } else { "prepared" };
        [&*self.claim, &self.pod, &self.device, &self.interface, state, &addresses].map(String::from).into()
    }
}

fn attachments(claims: &[Prepared]) -> impl Iterator<Item = (&Prepared, &Attachment)> {
    claims.iter().flat_map(|claim| claim.attachments.iter().map(move |attachment| (claim, attachment)))
}

pub fn nics(claims: &[Prepared]) -> Vec<NicStatus> {
    let status = |(claim, attachment): (&Prepared, &Attachment)| NicStatus {
        claim: claim.to_string(),
        pod: claim.pod_name.clone(),
        device: attachment.device.link.clone(),
        interface: attachment.name.clone(),
        addresses: attachment.addresses.clone(),
        attached: claim.state.is_attached(),
    };
    attachments(claims).map(status).collect()
}

pub fn samples(claims: &[Prepared], bpf_dir: &Path) -> Vec<Sample> {
    let mut samples = Vec::new();
    for (claim, attachment) in attachments(claims) {
        let Some(traffic) = Guard::traffic(&attachment.pins(bpf_dir)) else { continue };
        let packets = |direction, count| {
            Sample::counter("claim_packets", "Packets of a claimed device", count).by("direction", direction)
        };
        let bytes = |direction, count| {
            Sample::counter("claim_bytes", "Bytes of a claimed device", count).by("direction", direction)
        };
        let all = [
            packets("sent", traffic.sent_packets),
            packets("received", traffic.received_packets),
            bytes("sent", traffic.sent_bytes),
            bytes("received", traffic.received_bytes),
            Sample::counter(
                "claim_dropped_packets",
                "Packets from a source that the claim lacks",
                traffic.dropped_packets,
            ),
        ];
        samples.extend(all.map(|it| {
            it.by("namespace", &claim.namespace)
                .by("claim", &claim.name)
                .by("request", &attachment.request)
                .by("device", &attachment.device.name)
        }));
    }
    samples
}
