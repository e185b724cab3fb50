//! The state of each peer, for `status` and the metrics.

use std::net::SocketAddr;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use nodeweir_link::wireguard::{PeerReading, WireGuard};
use nodeweir_model::pod_network::{Pair, Plan};
use serde::Serialize;

use super::protection::{Protection, ProtectionState as State};
use crate::declaration::Row;
use crate::runtime::metrics::Sample;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerStatus {
    pub node: String,
    #[serde(flatten)]
    pub protection: Protection,
    public_key: Option<String>,
    endpoint: Option<SocketAddr>,
    last_handshake: Option<Timestamp>,
    received_bytes: u64,
    sent_bytes: u64,
}

impl Row for PeerStatus {
    const HEADINGS: &[&str] = &["PEER", "TRAFFIC", "ENDPOINT", "HANDSHAKE", "RECEIVED", "SENT", "REASON"];

    fn cells(&self) -> Vec<String> {
        let ago = |time| format!("{} s ago", Timestamp::now().duration_since(time).as_secs());
        vec![
            self.node.clone(),
            self.protection.state.to_string(),
            self.endpoint.map_or("-".into(), |it| it.to_string()),
            self.last_handshake.map_or("-".into(), ago),
            self.received_bytes.to_string(),
            self.sent_bytes.to_string(),
            self.protection.reason.clone().unwrap_or("-".into()),
        ]
    }
}

/// Empty unless the node encrypts.
pub fn peers(plan: Option<&Plan>) -> Result<Vec<PeerStatus>> {
    let Some(Plan { pairs, .. }) = plan.filter(|plan| !plan.pairs.is_empty()) else { return Ok(Vec::new()) };
    let readings = WireGuard::read_if_present()?.peers;
    let status = |(name, pair): (&String, &Pair)| {
        let contact = pair.contact.as_ref().ok();
        let reading = contact.and_then(|(key, _)| readings.get(key));
        let PeerReading { last_handshake, received_bytes, sent_bytes, .. } = *reading.unwrap_or(&Default::default());
        PeerStatus {
            node: name.clone(),
            protection: Protection::of(pair, reading.is_some()),
            public_key: contact.map(|(key, _)| key.to_string()),
            endpoint: contact.map(|&(_, endpoint)| endpoint),
            last_handshake: last_handshake.and_then(|seconds| Timestamp::from_second(seconds).ok()),
            received_bytes,
            sent_bytes,
        }
    };
    Ok(pairs.iter().map(status).collect())
}

pub fn samples(peers: &[PeerStatus]) -> Vec<Sample> {
    let in_state = |state: State| {
        let count = peers.iter().filter(|peer| peer.protection.state == state).count();
        let help = "Other Nodes by what becomes of pods' traffic to them, if this node encrypts";
        Sample::gauge("encryption_peers", help, count as u64).by("state", &state.to_string())
    };
    let of_peer = |peer: &PeerStatus| {
        let handshake = peer.last_handshake.map_or(0, |time| time.as_second().unsigned_abs());
        let samples = [
            Sample::gauge("wireguard_last_handshake_seconds", "The Unix time of the last handshake, or 0", handshake),
            Sample::counter("wireguard_received_bytes", "Bytes that came from the peer", peer.received_bytes),
            Sample::counter("wireguard_sent_bytes", "Bytes that went to the peer", peer.sent_bytes),
        ];
        samples.map(|sample| sample.by("peer", &peer.node))
    };
    let of_peers = peers.iter().filter(|peer| peer.public_key.is_some()).flat_map(of_peer);
    [State::Encrypted, State::Clear, State::Dropped].map(in_state).into_iter().chain(of_peers).collect()
}
