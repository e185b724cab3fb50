//! What conntrack knows of an SCTP association.

use nodeweir_link::netlink::Attributes;

use super::attributes::PROTOCOL_INFO;

const SCTP_INFO: u16 = 3;
const SCTP_STATE: u16 = 1;

// From `nf_conntrack_sctp.h`. The states between the first two are the steps of a shutdown.
const ESTABLISHED: u8 = 4;
const SHUTDOWN_ACK_SENT: u8 = 7;
/// What older kernels call an association that they have picked up from its heartbeats.
const HEARTBEAT_ACKED: u8 = 9;

/// Whether the entry is of an association that has finished its handshake, and has not closed yet.
pub(super) fn is_associated(entry: Attributes) -> bool {
    matches!(state(entry), Some(ESTABLISHED..=SHUTDOWN_ACK_SENT | HEARTBEAT_ACKED))
}

fn state(entry: Attributes) -> Option<u8> {
    entry.get(PROTOCOL_INFO)?.get(SCTP_INFO)?.array(SCTP_STATE).map(u8::from_be_bytes)
}
