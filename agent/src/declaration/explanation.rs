//! The question of `explain`, and the parts of its answer.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use nodeweir_model::Family;
use nodeweir_model::services::Name;
use serde::{Deserialize, Serialize};

use crate::options::parse_name;

#[derive(Clone, Debug)]
pub struct Question {
    pub target: Target,
    /// The client's addresses. Empty asks about every kind of client.
    pub from: Vec<IpAddr>,
}

impl Question {
    pub fn client(&self, family: Family) -> Option<IpAddr> {
        self.from.iter().copied().find(|&ip| family.has(ip))
    }
}

#[derive(Clone, Debug)]
pub enum Target {
    Service(Name),
    Address(SocketAddr),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = text.parse().map(Self::Address).ok().or_else(|| parse_name(text).map(Self::Service).ok());
        found.ok_or_else(|| format!("{text:?} is neither NAMESPACE/NAME nor ADDRESS:PORT"))
    }
}

/// `None` until a feature has recognised the target.
pub type Frontends = Option<Vec<FrontendReport>>;

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendReport {
    /// Unspecified for a NodePort.
    pub address: SocketAddr,
    pub protocol: String,
    pub kind: String,
    /// The Service that owns the frontend. After a conflict, it may not be the Service that the user asked about.
    pub service: Option<String>,
    pub affinity_seconds: Option<u32>,
    pub in_kernel: Option<bool>,
    /// Why the Service's current spec was refused, so that it still has its earlier rules.
    pub refusal: Option<String>,
    pub paths: Vec<ClientPath>,
    /// `None` while the fast path is off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fast_path: Option<FastPathReport>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct FastPathReport {
    /// The flows to the frontend that the cache holds now, from the client if the question names one.
    pub flows: usize,
    /// Why the cache never holds any.
    pub never: Option<String>,
}

/// What happens to the connections of some clients.
#[derive(Debug, Deserialize, Serialize)]
pub struct ClientPath {
    pub clients: Vec<String>,
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub masqueraded: bool,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Forwarded,
    Rejected,
    Dropped,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub chosen: bool,
    pub reason: String,
    pub policy: Vec<PolicyVerdict>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct PolicyVerdict {
    pub direction: String,
    /// `None` if another node decides.
    pub allowed: Option<bool>,
    pub reason: String,
    /// The id of the rule that allows it, which is that rule's comment in nftables.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
}
