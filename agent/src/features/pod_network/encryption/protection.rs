//! What a node that encrypts does with pods' packets for another Node.

use std::fmt;

use nodeweir_model::pod_network::Pair;
use serde::Serialize;

#[derive(Serialize)]
pub struct Protection {
    pub state: ProtectionState,
    /// Why they are not encrypted.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProtectionState {
    Encrypted,
    Clear,
    Dropped,
}

impl fmt::Display for ProtectionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Protection {
    pub fn clear(reason: impl ToString) -> Self {
        Self { state: ProtectionState::Clear, reason: Some(reason.to_string()) }
    }

    fn dropped(reason: impl ToString) -> Self {
        Self { state: ProtectionState::Dropped, reason: Some(reason.to_string()) }
    }

    pub fn of(pair: &Pair, is_peer_of_link: bool) -> Self {
        match &pair.contact {
            Ok(_) if !pair.is_encrypted => Self::clear("this node has not published its own switch yet"),
            Ok(_) if !is_peer_of_link => Self::dropped("this node's WireGuard link is not ready"),
            Ok(_) => Self { state: ProtectionState::Encrypted, reason: None },
            Err(obstacle) if pair.is_encrypted => Self::dropped(obstacle),
            Err(obstacle) => Self::clear(obstacle),
        }
    }
}
