//! The question of `explain`, and the parts of its answer.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::drops::Cause;
use nodeweir_model::policy::DomainName;
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use serde::{Deserialize, Serialize};

use super::seat::Seat;
use crate::options::parse_name;

#[derive(Clone, Debug)]
pub struct Question {
    pub target: Target,
    /// The client's addresses. Empty asks about every kind of client.
    pub from: Vec<IpAddr>,
    pub from_port: Option<u16>,
    /// Where that client is.
    pub seat: Option<Seat>,
    /// The target is one of the node's own addresses.
    pub is_to_node: bool,
}

impl Question {
    pub fn client(&self, family: Family) -> Option<IpAddr> {
        self.from.iter().copied().find(|&ip| family.has(ip))
    }

    /// For a path that all clients of the family take.
    pub fn clients(&self, family: Family) -> Vec<String> {
        self.client(family).iter().map(IpAddr::to_string).collect()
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
    /// `None` unless a Service owns the frontend.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler: Option<String>,
    pub in_kernel: Option<bool>,
    /// Why the Service's current spec was refused, so that it still has its earlier rules.
    pub refusal: Option<String>,
    pub paths: Vec<ClientPath>,
    /// `None` while the fast path is off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fast_path: Option<FastPathReport>,
    /// Whole sentences.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// `None` unless the question names a client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// Something on the node is there to take connections to this address, port and protocol.
    #[serde(skip)]
    pub is_claimed: bool,
}

impl FrontendReport {
    /// The kind of a frontend whose packets the node only routes.
    pub const DIRECT: &str = "Direct";

    pub fn claimed(kind: &str, address: SocketAddr, protocol: Protocol, paths: Vec<ClientPath>) -> Self {
        Self { is_claimed: true, ..Self::unclaimed(kind, address, protocol, paths) }
    }

    pub fn unclaimed(kind: &str, address: SocketAddr, protocol: Protocol, paths: Vec<ClientPath>) -> Self {
        let (domain_name, service, affinity_seconds, in_kernel, refusal, fast_path, notes, verdict, is_claimed) =
            Default::default();
        Self {
            kind: kind.into(),
            protocol: protocol.name().into(),
            address,
            domain_name,
            service,
            affinity_seconds,
            scheduler: None,
            in_kernel,
            refusal,
            paths,
            fast_path,
            notes,
            verdict,
            is_claimed,
        }
    }

    pub fn is_translated(&self) -> bool {
        self.kind != Self::DIRECT && self.domain_name.is_none()
    }

    /// The endpoints that connections may go to.
    pub fn chosen(&self) -> impl Iterator<Item = &Endpoint> {
        self.paths.iter().flat_map(|path| &path.endpoints).filter(|endpoint| endpoint.chosen)
    }
}

/// What becomes of a client's new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// It gets to the server's address. Whether anything listens there is not ours to know.
    Allowed,
    Dropped,
    Refused,
    /// It depends on the endpoint that the connection gets.
    Mixed,
    /// This node cannot tell.
    Undecided,
}

impl Verdict {
    /// For a connection that meets one of these.
    pub fn of_any(verdicts: impl IntoIterator<Item = Self>) -> Self {
        let join = |one, other| match (one, other) {
            _ if one == other => one,
            (Self::Undecided, _) | (_, Self::Undecided) => Self::Undecided,
            _ => Self::Mixed,
        };
        verdicts.into_iter().reduce(join).unwrap_or(Self::Undecided)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Another node, by its own name if we know that.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum OtherNode {
    Name(String),
    OfPod(String),
}

impl fmt::Display for OtherNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "Node {name}"),
            Self::OfPod(pod) => write!(f, "the node of pod {pod}"),
        }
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
    /// The path takes DNS queries to the node itself. It comes before the one that they would take otherwise.
    #[serde(skip)]
    pub is_detour: bool,
}

impl ClientPath {
    pub fn forwarded(clients: Vec<String>, endpoints: Vec<Endpoint>) -> Self {
        Self { clients, outcome: Outcome::Forwarded, reason: None, masqueraded: false, endpoints, is_detour: false }
    }

    pub fn detour(clients: String, server: SocketAddr, reason: &str) -> Self {
        Self { is_detour: true, ..Self::forwarded(vec![clients], vec![Endpoint::new(server, true, reason)]) }
    }

    pub fn stopped(clients: Vec<String>, cause: Cause) -> Self {
        let outcome = if cause.is_refusal() { Outcome::Rejected } else { Outcome::Dropped };
        Self { outcome, reason: Some(cause.description().into()), ..Self::forwarded(clients, Vec::new()) }
    }

    /// `of_endpoint` has the verdict on a connection that gets a chosen endpoint.
    pub fn verdict(&self, of_endpoint: impl FnMut(&Endpoint) -> Verdict) -> Verdict {
        match self.outcome {
            Outcome::Forwarded => Verdict::of_any(self.endpoints.iter().filter(|it| it.chosen).map(of_endpoint)),
            Outcome::Rejected => Verdict::Refused,
            Outcome::Dropped => Verdict::Dropped,
        }
    }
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
    /// The client's address as the packet leaves this node's rules. This and the rest need a client in the question.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// The node that gets the packet next, and decides the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<OtherNode>,
    /// On the way to that node, if this one encrypts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Protection>,
}

impl Endpoint {
    pub fn new(address: SocketAddr, chosen: bool, reason: impl Into<String>) -> Self {
        let (policy, expires, source, verdict, next, encryption) = Default::default();
        Self { address, chosen, reason: reason.into(), policy, expires, source, verdict, next, encryption }
    }
}

/// What a node that encrypts does with pods' packets for another Node.
#[derive(Debug, Deserialize, Serialize)]
pub struct Protection {
    pub state: ProtectionState,
    /// Why they are not encrypted.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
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
