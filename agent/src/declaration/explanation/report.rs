//! The answer of `explain`. Features add their own fields to it, and their own lines to its text.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use nodeweir_model::Protocol;
use nodeweir_model::drops::Cause;
use serde::{Deserialize, Serialize};

use super::details::Details;

#[derive(Debug, Deserialize, Serialize)]
pub struct FrontendReport {
    /// Unspecified if the frontend is a port on many addresses.
    pub address: SocketAddr,
    pub protocol: String,
    pub kind: String,
    #[serde(flatten)]
    pub details: Details,
    pub paths: Vec<ClientPath>,
    /// Whole sentences.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// `None` unless the question names a client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<ConnectionVerdict>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub text: FrontendText,
    /// Something on the node is there to take connections to this address, port and protocol.
    #[serde(skip)]
    pub is_claimed: bool,
    /// A step has taken off the packet's mark, so no detour that needs a mark takes it. This note says why.
    #[serde(skip)]
    pub unmarked: Option<&'static str>,
    /// The note that says why something that we cannot see may translate the packet.
    #[serde(skip)]
    pub doubt: Option<&'static str>,
}

/// The details in words. `--output json` leaves them out.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct FrontendText {
    /// A name that the client resolves itself. The endpoints are then that name's addresses.
    pub name: Option<String>,
    /// It continues the frontend's first line.
    pub heading: String,
    pub lines_before_paths: Vec<String>,
    pub last_lines: Vec<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl FrontendReport {
    /// The kind of a frontend whose packets the node only routes.
    pub const DIRECT: &str = "Direct";

    pub fn claimed(kind: &str, address: SocketAddr, protocol: Protocol, paths: Vec<ClientPath>) -> Self {
        Self { is_claimed: true, ..Self::unclaimed(kind, address, protocol, paths) }
    }

    pub fn unclaimed(kind: &str, address: SocketAddr, protocol: Protocol, paths: Vec<ClientPath>) -> Self {
        Self {
            address,
            protocol: protocol.name().into(),
            kind: kind.into(),
            details: Details::default(),
            paths,
            notes: Vec::new(),
            verdict: None,
            text: FrontendText::default(),
            is_claimed: false,
            unmarked: None,
            doubt: None,
        }
    }

    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol.parse().ok()
    }

    pub fn is_translated(&self) -> bool {
        self.kind != Self::DIRECT && self.text.name.is_none()
    }

    /// Lets `translated` take the packets that no detour takes. As in the kernel, the first translation stays.
    pub fn translate(&mut self, translated: Self) {
        if self.is_translated() {
            return;
        }
        let earlier = std::mem::replace(self, translated);
        self.paths.splice(..0, earlier.paths.into_iter().filter(|path| path.is_detour));
        self.notes.extend(earlier.notes);
        self.is_claimed |= earlier.is_claimed;
        self.unmarked = earlier.unmarked;
    }

    /// Takes some clients' packets to a server on the node, unless an earlier detour has taken them.
    pub fn add_detour(&mut self, clients: String, server: SocketAddr, reason: &str) {
        let path = ClientPath::forwarded(vec![clients], vec![Endpoint::chosen(server, reason)]);
        let earlier_detours = self.paths.iter().take_while(|path| path.is_detour).count();
        self.paths.insert(earlier_detours, ClientPath { is_detour: true, ..path });
    }

    /// The endpoints that connections may go to.
    pub fn chosen(&self) -> impl Iterator<Item = &Endpoint> {
        self.paths.iter().flat_map(|path| &path.endpoints).filter(|endpoint| endpoint.chosen)
    }

    pub fn chosen_mut(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.paths.iter_mut().flat_map(ClientPath::chosen_mut)
    }

    pub fn remove_text(&mut self) {
        self.text = FrontendText::default();
        for path in &mut self.paths {
            path.text = None;
            for endpoint in &mut path.endpoints {
                endpoint.text = EndpointText::default();
            }
        }
    }
}

/// What becomes of a client's new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ConnectionVerdict {
    /// It gets to the server's address. Whether anything listens there is not ours to know.
    Allowed,
    Dropped,
    Refused,
    /// It depends on the endpoint that the connection gets.
    Mixed,
    /// This node cannot tell.
    Undecided,
}

impl ConnectionVerdict {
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

impl fmt::Display for ConnectionVerdict {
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

/// What happens to the connections of some clients.
#[derive(Debug, Deserialize, Serialize)]
pub struct ClientPath {
    pub clients: Vec<String>,
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub masqueraded: bool,
    pub endpoints: Vec<Endpoint>,
    /// For a path whose endpoints are unknown, if the verdict does not need them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<ConnectionVerdict>,
    /// Words that replace those for the outcome and the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// The one client of this path, if the question names none.
    #[serde(skip)]
    pub client: Option<IpAddr>,
    /// The path leads to the node itself. It comes before the one that its clients would take otherwise.
    #[serde(skip)]
    pub is_detour: bool,
}

impl ClientPath {
    /// What `clients` calls the pods as a kind.
    pub const PODS: &str = "pods";

    pub fn forwarded(clients: Vec<String>, endpoints: Vec<Endpoint>) -> Self {
        Self {
            clients,
            outcome: Outcome::Forwarded,
            reason: None,
            masqueraded: false,
            endpoints,
            verdict: None,
            text: None,
            client: None,
            is_detour: false,
        }
    }

    pub fn stopped(clients: Vec<String>, cause: Cause) -> Self {
        let outcome = if cause.is_refusal() { Outcome::Rejected } else { Outcome::Dropped };
        Self { outcome, reason: Some(cause.description.into()), ..Self::forwarded(clients, Vec::new()) }
    }

    pub fn chosen_mut(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.endpoints.iter_mut().filter(|endpoint| endpoint.chosen)
    }

    /// `of_endpoint` has the verdict on a connection that gets a chosen endpoint.
    pub fn verdict(&self, of_endpoint: impl FnMut(&Endpoint) -> ConnectionVerdict) -> ConnectionVerdict {
        let chosen = self.endpoints.iter().filter(|endpoint| endpoint.chosen);
        match self.outcome {
            Outcome::Forwarded => self.verdict.unwrap_or_else(|| ConnectionVerdict::of_any(chosen.map(of_endpoint))),
            Outcome::Rejected => ConnectionVerdict::Refused,
            Outcome::Dropped => ConnectionVerdict::Dropped,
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
    #[serde(flatten)]
    pub details: Details,
    /// The client's address as the packet leaves this node's rules. This and the next two need a client in the question.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<ConnectionVerdict>,
    /// The node that gets the packet next, and decides the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<OtherNode>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub text: EndpointText,
    #[serde(skip)]
    pub is_dropped: bool,
    /// A step gives this endpoint's packets one of the node's addresses, even if the path as a whole does not.
    #[serde(skip)]
    pub is_masqueraded: bool,
    /// A step gives them this source, whatever masquerading would.
    #[serde(skip)]
    pub fixed_source: Option<IpAddr>,
}

/// The details in words. `--output json` leaves them out.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct EndpointText {
    /// Each is a label and a reason.
    pub rows: Vec<(String, String)>,
    /// The reasons that a trace repeats under its verdict.
    pub denials: Vec<String>,
}

impl Endpoint {
    pub fn chosen(address: SocketAddr, reason: impl Into<String>) -> Self {
        Self { chosen: true, ..Self::passed_over(address, reason) }
    }

    pub fn passed_over(address: SocketAddr, reason: impl Into<String>) -> Self {
        Self {
            address,
            chosen: false,
            reason: reason.into(),
            details: Details::default(),
            source: None,
            verdict: None,
            next: None,
            text: EndpointText::default(),
            is_dropped: false,
            is_masqueraded: false,
            fixed_source: None,
        }
    }

    pub fn add_row(&mut self, label: impl Into<String>, reason: impl Into<String>) {
        self.text.rows.push((label.into(), reason.into()));
    }
}
