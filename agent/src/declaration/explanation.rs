//! The question of `explain`, and the parts of its answer.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::policy::DomainName;
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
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
    DomainName(DomainName, u16),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = text.parse().map(Self::Address).ok().or_else(|| parse_name(text).map(Self::Service).ok());
        let found = found.or_else(|| domain_name(text));
        found.ok_or_else(|| format!("{text:?} is neither NAMESPACE/NAME nor ADDRESS:PORT nor DOMAIN[:PORT]"))
    }
}

fn domain_name(text: &str) -> Option<Target> {
    let (name, port) = text.split_once(':').unwrap_or((text, "443"));
    let is_address = name.chars().all(|it| it.is_ascii_digit() || it == '.');
    Some(Target::DomainName(name.parse().ok().filter(|_| !is_address)?, port.parse().ok()?))
}

/// `None` until a feature has recognised the target.
pub type Frontends = Option<Vec<FrontendReport>>;

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendReport {
    /// Unspecified for a NodePort, and for a domain name.
    pub address: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain_name: Option<String>,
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

impl FrontendReport {
    /// One that no Service has.
    pub fn plain(kind: &str, address: SocketAddr, protocol: Protocol, paths: Vec<ClientPath>) -> Self {
        let (domain_name, service, affinity_seconds, in_kernel, refusal, fast_path) = Default::default();
        let (kind, protocol) = (kind.into(), protocol.name().into());
        Self { address, domain_name, protocol, kind, service, affinity_seconds, in_kernel, refusal, paths, fast_path }
    }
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
    /// When the client loses an address that it has learnt for a domain name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Timestamp>,
}

impl Endpoint {
    pub fn new(address: SocketAddr, chosen: bool, reason: impl Into<String>) -> Self {
        Self { address, chosen, reason: reason.into(), policy: Vec::new(), expires: None }
    }
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct PolicyVerdict {
    pub direction: String,
    /// `None` if another node decides.
    pub allowed: Option<bool>,
    pub reason: String,
    /// The tier of the rule that decides, if one does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tier: Option<String>,
    /// The name of the policy whose rule decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The id of the rule that decides, which is that rule's comment in nftables.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// Why it would be denied if the audited policies were enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit: Option<String>,
}
