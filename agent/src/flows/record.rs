//! What `nodeweir flows` and `--flow-log` write.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use clap::ValueEnum;
use k8s_openapi::jiff::Timestamp;
use nodeweir_model::Protocol;
use nodeweir_model::drops::{Cause, Effect, FlowEvent};
use nodeweir_model::policy::{Direction, DomainName};
use nodeweir_model::services::Name;
use serde::{Deserialize, Serialize};

use crate::declaration::{Departure, Flow};
use crate::options::{Span, parse_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FlowVerdict {
    /// Recorded only while someone follows them, or with --flow-log
    #[value(aliases = ["allow", "forwarded"])]
    Allowed,
    /// The client gets no answer
    #[value(aliases = ["drop", "deny", "denied"])]
    Dropped,
    /// The client gets a reset or an ICMP error
    #[value(aliases = ["refuse", "reject", "rejected"])]
    Refused,
    /// Allowed, but an audited policy would drop it
    #[value(alias = "audited")]
    Audit,
}

impl FlowVerdict {
    fn of(cause: Option<Cause>) -> Self {
        match cause.map(|cause| cause.effect) {
            None => Self::Allowed,
            Some(Effect::Audited) => Self::Audit,
            Some(Effect::Refused) => Self::Refused,
            Some(Effect::Dropped) => Self::Dropped,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, clap::Args)]
pub struct Filter {
    /// Only flows with one of these verdicts
    #[arg(long = "verdict", value_name = "VERDICT,...", value_delimiter = ',', ignore_case = true)]
    verdicts: Vec<FlowVerdict>,
    /// Only flows of which this pod is the client or the server
    #[arg(long, value_name = "NS/NAME", value_parser = |text: &str| parse_name(text).map(|name| name.to_string()))]
    pub pod: Option<String>,
    /// Only flows of which a pod of this namespace is the client or the server
    #[arg(long, value_name = "NS")]
    pod_namespace: Option<String>,
    /// Only flows that are no older than this, such as 10m
    #[arg(long, value_name = "DURATION")]
    since: Option<Span>,
}

impl Filter {
    pub fn takes(&self, verdict: FlowVerdict) -> bool {
        self.verdicts.is_empty() || self.verdicts.contains(&verdict)
    }

    pub fn takes_only_allowed(&self) -> bool {
        !self.verdicts.is_empty() && self.verdicts.iter().all(|&verdict| verdict == FlowVerdict::Allowed)
    }

    pub(super) fn matches(&self, flow: &Flow) -> bool {
        let ends = || flow.client.iter().chain(&flow.server);
        self.takes(FlowVerdict::of(flow.event.cause))
            && self.pod.as_ref().is_none_or(|pod| ends().any(|end| end.as_str() == pod))
            && self.pod_namespace.as_ref().is_none_or(|namespace| ends().any(|end| end.namespace() == namespace))
    }

    /// The time of the oldest flow that it takes from the history.
    pub(super) fn earliest(&self) -> Option<Timestamp> {
        Timestamp::now().checked_sub(self.since?.0).ok()
    }
}

/// Each begins with its time, in a fixed width, so that sorting the lines of many nodes merges them.
#[derive(Debug, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Line {
    Flow(Box<Record>),
    /// That many flows had no record, since they came too fast.
    Lost {
        time: String,
        node: String,
        lost: u64,
    },
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    time: String,
    node: String,
    verdict: FlowVerdict,
    protocol: String,
    /// The client's pod.
    client: Option<String>,
    client_address: IpAddr,
    client_port: Option<u16>,
    /// The pod at `endpoint`, or else at `address`.
    server: Option<String>,
    /// What the client has addressed.
    address: IpAddr,
    port: Option<u16>,
    /// The names for which the client has got that address, the latest first.
    domain_names: Vec<String>,
    service: Option<String>,
    /// Where the node has sent it instead.
    endpoint: Option<SocketAddr>,
    direction: Option<String>,
    cause: Option<String>,
    reason: String,
    policies: Vec<String>,
    rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    egress: Option<Departure>,
    /// The claimed NIC of this node's pod that the packet has used.
    #[serde(skip_serializing_if = "Option::is_none")]
    interface: Option<String>,
}

impl Line {
    pub(super) fn of(node: &str, flow: &Flow) -> Self {
        let FlowEvent { cause, protocol, client, addressed_to, server, .. } = flow.event;
        let name = |name: &Option<Name>| name.as_ref().map(Name::to_string);
        let port = |port| (port != 0).then_some(port);
        let plain_reason = || cause.map_or("no policy of this node judges it", |cause| cause.description).into();
        Self::Flow(Box::new(Record {
            time: format!("{:.3}", flow.time),
            node: node.into(),
            verdict: FlowVerdict::of(cause),
            protocol: protocol_name(protocol),
            client: name(&flow.client),
            client_address: client.ip(),
            client_port: port(client.port()),
            server: name(&flow.server),
            address: addressed_to.ip(),
            port: port(addressed_to.port()),
            domain_names: flow.domain_names.iter().map(DomainName::to_string).collect(),
            service: name(&flow.frontend_owner),
            endpoint: flow.event.is_translated().then_some(server),
            direction: cause.and_then(|cause| direction(cause, flow.sender.is_some())).map(|it| it.name().into()),
            cause: cause.map(|cause| cause.name.into()),
            reason: flow.reason.clone().unwrap_or_else(plain_reason),
            policies: flow.deciders.iter().map(Name::to_string).collect(),
            rule: flow.rule.map(|id| id.to_string()),
            egress: flow.egress.clone(),
            interface: flow.interface.clone(),
        }))
    }

    pub(super) fn lost(node: &str, lost: u64) -> Self {
        Self::Lost { time: format!("{:.3}", Timestamp::now()), node: node.into(), lost }
    }
}

/// As the pod of this node sees it, if there is one.
pub(super) fn direction(cause: Cause, is_from_pod: bool) -> Option<Direction> {
    cause.direction.or(is_from_pod.then_some(Direction::Egress))
}

fn protocol_name(number: u8) -> String {
    match number {
        1 => "ICMP".into(),
        58 => "ICMPv6".into(),
        _ => Protocol::from_number(number).map_or_else(|| number.to_string(), |protocol| protocol.name().into()),
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flow(record) => record.fmt(f),
            Self::Lost { time, node, lost } => write!(f, "{time} {node} lost {lost} records, which came too fast"),
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time, node, verdict, protocol, reason, .. } = self;
        let end =
            |ip: IpAddr, port: Option<u16>| port.map_or(ip.to_string(), |port| SocketAddr::new(ip, port).to_string());
        let named = |name: Option<String>, end: String| name.map(|name| format!("{name} ({end})")).unwrap_or(end);
        let client = named(self.client.clone(), end(self.client_address, self.client_port));
        let service = self.service.as_ref().map(|it| format!("Service {it}"));
        let domain_names = (!self.domain_names.is_empty()).then(|| self.domain_names.join(" or "));
        let addressed = end(self.address, self.port);
        let server = match self.endpoint {
            Some(endpoint) => {
                format!("{} via {}", named(self.server.clone(), endpoint.to_string()), named(service, addressed))
            }
            None => named(service.or(self.server.clone()).or(domain_names), addressed),
        };
        write!(f, "{time} {node} ")?;
        verdict.serialize(&mut *f)?;
        write!(f, " {protocol} {client} -> {server}: ")?;
        if let Some(direction) = &self.direction {
            let interface = self.interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
            write!(f, "{direction}{interface}: ")?;
        }
        f.write_str(reason)?;
        self.egress.iter().try_for_each(|egress| write!(f, "; {egress}"))
    }
}
