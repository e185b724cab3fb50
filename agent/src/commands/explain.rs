//! `nodeweir explain`: where connections go, and why.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::Result;
use nodeweir_model::policy::{Connection, Decision, Direction, Planner, Reason};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use serde::{Deserialize, Serialize};

use super::{Place, Question, aligned};
use crate::features::Features;
use crate::options::{parse_ip, parse_name};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  nodeweir explain default/web
  nodeweir explain default/web --from default/client
  nodeweir explain 10.96.0.10:53 --from 10.244.1.7 --output json")]
pub struct Arguments {
    /// A Service as NS/NAME, or any ADDRESS:PORT
    target: String,
    /// The client, which adds NetworkPolicy's verdict
    #[arg(long, value_name = "NS/POD|ADDRESS")]
    from: Option<String>,
    #[command(flatten)]
    place: Place,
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

#[derive(Debug, Deserialize, Serialize)]
pub struct Explanation {
    frontends: Vec<FrontendReport>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendReport {
    /// Unspecified for a NodePort.
    pub address: SocketAddr,
    pub protocol: String,
    pub kind: String,
    /// The owner, which after a conflict may not be the one that was asked about.
    pub service: Option<String>,
    pub affinity_seconds: Option<u32>,
    pub in_kernel: Option<bool>,
    /// Why the Service has these earlier rules, and not those that it asks for.
    pub refusal: Option<String>,
    pub paths: Vec<Path>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Path {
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
    direction: String,
    /// `None` where this node does not decide.
    allowed: Option<bool>,
    reason: String,
    /// The id of the rule that allows it, which is that rule's comment in nftables.
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
}

pub fn run(Arguments { target, from, place }: Arguments) -> Result<()> {
    target.parse::<Target>().map_err(anyhow::Error::msg)?;
    place.output.print(&nodeweir_cni::agent::ask(&place.state_dir, &Question::Explain { target, from })?, text)
}

pub async fn answer(features: &Features, target: &str, from: Option<&str>) -> Result<Explanation, String> {
    let target: Target = target.parse()?;
    let from = match from {
        Some(client) => addresses(features, client).await?,
        None => Vec::new(),
    };
    let mut frontends = match (&features.services, &target) {
        (Some(services), _) => services.explain(target.clone(), from.clone()).await?,
        (None, Target::Service(_)) => return Err("this agent runs with --services=false".into()),
        (None, Target::Address(_)) => Vec::new(),
    };
    if let (Target::Address(address), true) = (target, frontends.is_empty()) {
        if !from.is_empty() && !from.iter().any(|&ip| Family::of(address.ip()).has(ip)) {
            return Err(format!("the client has no {} address", Family::of(address.ip())));
        }
        frontends.extend([Protocol::Tcp, Protocol::Udp].map(|protocol| direct(address, protocol, &from)));
    }
    if let Some(policy) = features.policy.as_ref().filter(|_| !from.is_empty()) {
        frontends = policy
            .enforcer
            .ask(move |enforcer| {
                frontends.iter_mut().for_each(|frontend| judge(frontend, &from, &enforcer.planner));
                frontends
            })
            .await;
    }
    Ok(Explanation { frontends })
}

async fn addresses(features: &Features, client: &str) -> Result<Vec<IpAddr>, String> {
    if let Ok(ip) = parse_ip(client) {
        return Ok(vec![ip]);
    }
    let pod = parse_name(client).map_err(|_| format!("--from: {client:?} is neither NAMESPACE/POD nor an address"))?;
    let found = match &features.policy {
        Some(policy) => policy.enforcer.ask(move |enforcer| enforcer.planner.addresses_of(&pod)).await,
        None => features
            .leases()
            .await?
            .into_iter()
            .filter(|lease| lease.pod.as_deref() == Some(client))
            .map(|it| it.address)
            .collect(),
    };
    if found.is_empty() {
        Err(format!("--from: this agent knows no pod {client}; give its address instead"))
    } else {
        Ok(found)
    }
}

fn direct(address: SocketAddr, protocol: Protocol, from: &[IpAddr]) -> FrontendReport {
    let clients = from.iter().filter(|&&ip| Family::of(address.ip()).has(ip)).map(IpAddr::to_string).collect();
    let endpoints = vec![Endpoint {
        address,
        chosen: true,
        reason: "no Service has this address and port".into(),
        policy: Vec::new(),
    }];
    FrontendReport {
        address,
        protocol: protocol.name().into(),
        kind: "Direct".into(),
        service: None,
        affinity_seconds: None,
        in_kernel: None,
        refusal: None,
        paths: vec![Path { clients, outcome: Outcome::Forwarded, reason: None, masqueraded: false, endpoints }],
    }
}

fn judge(frontend: &mut FrontendReport, from: &[IpAddr], planner: &Planner) {
    let client = from.iter().copied().find(|&ip| Family::of(frontend.address.ip()).has(ip));
    let (Some(client), Ok(protocol)) = (client, frontend.protocol.parse()) else { return };
    let is_own = |ip| std::net::UdpSocket::bind((ip, 0)).is_ok();
    for endpoint in frontend.paths.iter_mut().flat_map(|path| &mut path.endpoints).filter(|endpoint| endpoint.chosen) {
        for (direction, subject) in [(Direction::Egress, client), (Direction::Ingress, endpoint.address.ip())] {
            let mut rule = None;
            let (allowed, reason) =
                match planner.judge(direction, Connection { client, server: endpoint.address, protocol }) {
                    _ if !planner.is_local(subject) && planner.owner(subject).is_none() => continue,
                    _ if !planner.is_local(subject) => (None, "decided on that pod's node".into()),
                    _ if is_own(client) || is_own(endpoint.address.ip()) => {
                        (Some(true), "between a pod and its own node".into())
                    }
                    _ if client == endpoint.address.ip() => (Some(true), Reason::Itself.to_string()),
                    Some(Decision { allowed, reason }) => {
                        if let Reason::Rule(found) = &reason {
                            rule = Some(found.id.to_string());
                        }
                        (Some(allowed), reason.to_string())
                    }
                    None => (Some(true), "no policy isolates the pod".into()),
                };
            endpoint.policy.push(PolicyVerdict { direction: direction.name().into(), allowed, reason, rule });
        }
    }
}

fn text(explanation: &Explanation) -> String {
    explanation.frontends.iter().map(frontend_text).collect::<Vec<_>>().join("\n")
}

fn frontend_text(frontend: &FrontendReport) -> String {
    let FrontendReport { address, protocol, kind, .. } = frontend;
    let at = if address.ip().is_unspecified() {
        format!("{} port {}", Family::of(address.ip()), address.port())
    } else {
        address.to_string()
    };
    let mut text = format!("{kind} {at}/{protocol}");
    text.extend(frontend.service.iter().map(|service| format!(" of Service {service}")));
    text.extend(frontend.affinity_seconds.map(|seconds| format!(", clients stick for {seconds} s")));
    text.extend(frontend.in_kernel.map(|held| if held { ", in the kernel" } else { ", NOT IN THE KERNEL as planned" }));
    text += "\n";
    text.extend(
        frontend.refusal.iter().map(|cause| format!("  Refused, as {cause}. These are its last good rules.\n")),
    );
    for path in &frontend.paths {
        let outcome = match (path.outcome, path.masqueraded) {
            (Outcome::Forwarded, _) if frontend.service.is_none() => "routed",
            (Outcome::Forwarded, true) => "forwarded, masqueraded",
            (Outcome::Forwarded, false) => "forwarded with the client's address",
            (Outcome::Rejected, _) => "rejected",
            (Outcome::Dropped, _) => "dropped",
        };
        let clients = if path.clients.is_empty() { "anywhere".into() } else { path.clients.join(", ") };
        text += &format!(
            "  From {clients}: {outcome}{}\n",
            path.reason.as_ref().map(|it| format!(", as {it}")).unwrap_or_default()
        );
        let rows = path.endpoints.iter().flat_map(|endpoint| {
            let verdicts = endpoint.policy.iter().map(|PolicyVerdict { direction, allowed, reason, .. }| {
                let word = allowed.map_or("", |allowed| if allowed { " allowed" } else { " DENIED" });
                [String::new(), format!("{direction}{word}"), reason.clone()]
            });
            let standing = if endpoint.chosen { "chosen" } else { "passed over" };
            [[endpoint.address.to_string(), standing.into(), endpoint.reason.clone()]].into_iter().chain(verdicts)
        });
        text += &aligned(4, rows);
    }
    text
}
