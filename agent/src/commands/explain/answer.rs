//! The agent's side: asks each feature in turn.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Error, Result, anyhow, ensure};
use nodeweir_model::{Family, Protocol};
use serde::{Deserialize, Serialize};

use super::verdicts;
use crate::commands::client::Query;
use crate::declaration::explanation::{ClientPath, Endpoint, FrontendReport, OtherNode, Question, Target};
use crate::declaration::{Seat, Witnesses};
use crate::options::{Options, parse_ip, parse_name};
use crate::runtime::health::{Health, Staleness};
use crate::runtime::threads;

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    #[serde(default)]
    pub node: String,
    pub stale: Option<Staleness>,
    /// The node that the client is on, if that is another. It sees the connection first.
    pub client_node: Option<OtherNode>,
    pub frontends: Vec<FrontendReport>,
}

pub fn parse(Query { target, protocol, .. }: &Query) -> Result<(Target, Option<Protocol>)> {
    Ok((target.parse().map_err(Error::msg)?, protocol.as_deref().map(str::parse).transpose().map_err(Error::msg)?))
}

pub async fn answer(options: &Options, witnesses: &Witnesses, health: &Health, query: &Query) -> Result<Explanation> {
    let explain = async {
        let (target, protocol) = parse(query)?;
        let question = question(target, query.from.as_deref(), witnesses).await?;
        let mut frontends = ask_features(&question, witnesses).await?;
        keep_relevant(&mut frontends, protocol);
        ensure!(protocol.is_none() || !frontends.is_empty(), "{} has no port of that protocol", query.target);
        let client_node = verdicts::add(&mut frontends, &question, options, witnesses).await?;
        Ok((client_node, frontends))
    };
    match (explain.await, health.staleness()) {
        // With stale data, the object that was not found may have been created since.
        (Err(error), Some(stale)) => Err(anyhow!("{error:#}; {stale}")),
        (Err(error), None) => Err(error),
        (Ok((client_node, frontends)), stale) => {
            Ok(Explanation { node: options.node_name.clone(), stale, client_node, frontends })
        }
    }
}

async fn question(target: Target, client: Option<&str>, witnesses: &Witnesses) -> Result<Question> {
    let socket = client.and_then(|client| client.parse::<SocketAddr>().ok());
    let from = match (socket, client) {
        (Some(socket), _) => vec![socket.ip()],
        (None, Some(client)) => addresses_of(client, witnesses).await?,
        (None, None) => Vec::new(),
    };
    let server = if let Target::Address(address) = target { Some(address.ip()) } else { None };
    if let Some(family) = server.map(Family::of) {
        ensure!(from.is_empty() || from.iter().any(|&ip| family.has(ip)), "the client has no {family} address");
    }
    let ends = from.iter().copied().chain(server).collect();
    let seats = threads::blocking(move || Seat::of_each(&ends)).await?;
    let is_to_node = server.is_some_and(|ip| ip.is_unspecified() || seats[&ip] == Seat::Node);
    Ok(Question {
        target,
        seat: from.first().map(|ip| seats[ip]),
        is_to_node,
        from,
        from_port: socket.map(|it| it.port()),
    })
}

async fn addresses_of(client: &str, witnesses: &Witnesses) -> Result<Vec<IpAddr>> {
    if let Ok(ip) = parse_ip(client) {
        return Ok(vec![ip]);
    }
    let name = parse_name(client).map_err(|_| anyhow!("--from: {client:?} is neither NAMESPACE/POD nor an address"))?;
    let found = witnesses.addresses_of(&name).await?;
    ensure!(!found.is_empty(), "--from: this agent knows no pod {client}; give its address instead");
    Ok(found)
}

async fn ask_features(question: &Question, witnesses: &Witnesses) -> Result<Vec<FrontendReport>> {
    let mut frontends = None;
    if let Target::Address(address) = question.target {
        if address.ip().is_loopback() && question.seat.is_some_and(|seat| seat != Seat::Node) {
            return Ok(direct(question, address, "the client's own loopback, so the packet never gets to this node"));
        }
        frontends = Some(direct(question, address, "no Service has this address and port"));
    }
    for feature in witnesses.features() {
        frontends = feature.explain(question, frontends).await?;
    }
    let is_service = matches!(question.target, Target::Service(_));
    let lacks = if is_service { "with --services=false" } else { "without --network-policy" };
    frontends.with_context(|| format!("this agent runs {lacks}"))
}

/// The answer for an address, unless a feature has a better one.
fn direct(question: &Question, address: SocketAddr, reason: &str) -> Vec<FrontendReport> {
    let report = |protocol| {
        let endpoints = vec![Endpoint::new(address, true, reason)];
        let path = ClientPath::forwarded(question.clients(Family::of(address.ip())), endpoints);
        FrontendReport::unclaimed(FrontendReport::DIRECT, address, protocol, vec![path])
    };
    [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(report).into()
}

/// Unless the question names a protocol, those count for which something is there, or else TCP and UDP.
fn keep_relevant(frontends: &mut Vec<FrontendReport>, protocol: Option<Protocol>) {
    let is_any_claimed = frontends.iter().any(|frontend| frontend.is_claimed);
    frontends.retain(|frontend| match protocol {
        Some(protocol) => frontend.protocol == protocol.name(),
        None if is_any_claimed => frontend.is_claimed,
        None => frontend.protocol != Protocol::Sctp.name(),
    });
}
