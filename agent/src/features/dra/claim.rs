//! What was decided for a claim.

use std::fmt;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use nodeweir_link::Mac;
use serde::{Deserialize, Serialize};

use super::inventory::Device;
use super::parameters::{Mode, RouteEntry};
use super::state::State;

pub const DRIVER: &str = "dra.nodeweir.io";
/// Our folder among the eBPF pins.
pub const PINS: &str = "dra";

// These are stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Prepared {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub pod_uid: String,
    pub pod_name: String,
    pub attachments: Vec<Attachment>,
    pub has_leases: bool,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    /// Unique on the node.
    pub id: String,
    pub request: String,
    pub share_id: Option<String>,
    pub device: Device,
    pub original: Original,
    pub mode: Mode,
    pub name: String,
    pub mtu: u32,
    pub mac: Mac,
    pub addresses: Vec<IpNet>,
    pub routes: Vec<RouteEntry>,
    pub guard: bool,
    pub bits_per_second: Option<u64>,
}

/// The NIC as the node had it, beyond what [`Device`] says.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Original {
    pub mac: Mac,
    pub alias: String,
    pub up: bool,
    pub addresses: Vec<IpNet>,
}

impl Attachment {
    pub fn pins(&self, bpf_dir: &Path) -> PathBuf {
        bpf_dir.join(PINS).join(&self.id)
    }
}

impl fmt::Display for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A pod's sandbox, as the container runtime reports it.
#[derive(Clone)]
pub struct Sandbox {
    pub id: String,
    pub namespace: String,
    pub pod_uid: String,
    /// `None` for a pod in the node's network.
    pub network: Option<PathBuf>,
}

impl Sandbox {
    /// The runtime lists stopped sandboxes too, whose namespaces are gone.
    pub fn is_alive(&self) -> bool {
        self.network.as_ref().is_some_and(|path| path.exists())
    }
}
