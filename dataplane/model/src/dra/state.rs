//! The life of a prepared claim.
//!
//! ```text
//! Leasing ─▶ Prepared ◀─▶ InTransit ◀─▶ Attached
//!                          ▲     │
//!                     Failed ◀─ RollingBack
//! ```

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(from = "Stored", into = "Stored")]
pub enum ClaimState {
    /// The preparation is not complete. Addresses may have been leased that the attachments do not list yet.
    Leasing,
    /// The devices are on the node, and wait for the pod's sandbox.
    Prepared,
    /// The devices are moving into or out of the sandbox. After a crash they are taken back.
    InTransit {
        sandbox: String,
    },
    Attached {
        sandbox: String,
    },
    /// Attaching has failed, and some devices may still be in the sandbox.
    RollingBack {
        sandbox: String,
        cause: String,
    },
    /// The devices are back on the node after a failure, and wait for the next sandbox.
    Failed {
        cause: String,
    },
}

impl ClaimState {
    /// The sandbox in which devices may be.
    pub fn sandbox(&self) -> Option<&str> {
        match self {
            Self::InTransit { sandbox } | Self::Attached { sandbox } | Self::RollingBack { sandbox, .. } => {
                Some(sandbox)
            }
            Self::Leasing | Self::Prepared | Self::Failed { .. } => None,
        }
    }

    pub fn is_attached(&self) -> bool {
        matches!(self, Self::Attached { .. })
    }

    /// Why the last attempt to attach failed.
    pub fn failure(&self) -> Option<&str> {
        if let Self::RollingBack { cause, .. } | Self::Failed { cause } = self { Some(cause) } else { None }
    }
}

/// The state's fields in every version of `dra.db`.
#[derive(Deserialize, Serialize)]
struct Stored {
    leasing: bool,
    sandbox: Option<String>,
    attached: bool,
    failure: Option<String>,
}

impl From<Stored> for ClaimState {
    fn from(Stored { leasing, sandbox, attached, failure }: Stored) -> Self {
        match (sandbox, failure) {
            // Ignore the other fields: no device moves before leasing is complete.
            _ if leasing => Self::Leasing,
            (None, None) => Self::Prepared,
            (None, Some(cause)) => Self::Failed { cause },
            (Some(sandbox), _) if attached => Self::Attached { sandbox },
            (Some(sandbox), None) => Self::InTransit { sandbox },
            (Some(sandbox), Some(cause)) => Self::RollingBack { sandbox, cause },
        }
    }
}

impl From<ClaimState> for Stored {
    fn from(state: ClaimState) -> Self {
        Self {
            leasing: state == ClaimState::Leasing,
            sandbox: state.sandbox().map(Into::into),
            attached: state.is_attached(),
            failure: state.failure().map(Into::into),
        }
    }
}

#[test]
fn each_state_is_stored_as_version_1_has_it() {
    let sandbox = || "s".to_owned();
    let cause = || "c".to_owned();
    for (state, (leasing, sandbox, attached, failure)) in [
        (ClaimState::Leasing, (true, None, false, None)),
        (ClaimState::Prepared, (false, None, false, None)),
        (ClaimState::InTransit { sandbox: sandbox() }, (false, Some("s"), false, None)),
        (ClaimState::Attached { sandbox: sandbox() }, (false, Some("s"), true, None)),
        (ClaimState::RollingBack { sandbox: sandbox(), cause: cause() }, (false, Some("s"), false, Some("c"))),
        (ClaimState::Failed { cause: cause() }, (false, None, false, Some("c"))),
    ] {
        let stored =
            serde_json::json!({"leasing": leasing, "sandbox": sandbox, "attached": attached, "failure": failure});
        assert_eq!(serde_json::to_value(&state).unwrap(), stored);
        assert_eq!(serde_json::from_value::<ClaimState>(stored).unwrap(), state);
    }
}
