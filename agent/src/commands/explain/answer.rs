//! The agent's side: takes the packet through the features' steps.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Error, Result, anyhow, ensure};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use serde::{Deserialize, Serialize};

use super::subject::Subject;
use super::verdicts;
use crate::commands::client::Query;
use crate::declaration::explanation::{
    AddressLocation, ClientPath, Endpoint, Ends, FrontendReport, Journey, OtherNode, Question, Stage, Step, Target,
    UnknownService,
};
use crate::declaration::{Feature, RunningFeatures};
use crate::options::{Options, parse_ip, parse_name};
use crate::runtime::health::{Health, Staleness};
use crate::runtime::threads;
use crate::sources::{AddressResolver, Existence, Occasion};

/// For a pod whose port the question leaves out.
const USUAL_PORT: u16 = 80;

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub node: String,
    pub stale: Option<Staleness>,
    /// The node that the client is on, if that is another. It sees the connection first.
    pub client_node: Option<OtherNode>,
    pub frontends: Vec<FrontendReport>,
}

impl Explanation {
    /// Leaves what `--output json` prints.
    pub fn remove_text(&mut self) {
        self.frontends.iter_mut().for_each(FrontendReport::remove_text);
    }
}

pub fn parse(Query { target, protocol, .. }: &Query) -> Result<(Subject, Option<Protocol>)> {
    Ok((target.parse().map_err(Error::msg)?, protocol.as_deref().map(str::parse).transpose().map_err(Error::msg)?))
}

pub struct Explainer<'a> {
    pub options: &'a Options,
    pub features: &'a [Box<dyn Feature>],
    pub running: &'a RunningFeatures,
    pub resolver: &'a AddressResolver,
    pub health: &'a Health,
}

impl Explainer<'_> {
    pub async fn answer(&self, query: &Query) -> Result<Explanation> {
        let outcome = self.journey_to_subject(query).await;
        let stale = self.health.staleness();
        let mut journey = outcome.map_err(|error| match &stale {
            // With stale data, the object that was not found may have been created since.
            Some(stale) => anyhow!("{error:#}; {stale}"),
            None => error,
        })?;
        let node = self.options.node_name.clone();
        let client_node = journey.question.from.first().and_then(|&ip| verdicts::other_node(&journey.ends, &node, ip));
        self.add_missing_keys(&mut journey.frontends);
        Ok(Explanation { node, stale, client_node, frontends: journey.frontends })
    }

    async fn journey_to_subject(&self, query: &Query) -> Result<Journey> {
        let (subject, protocol) = parse(query)?;
        let (name, port, otherwise) = match subject {
            Subject::Plain(target) => return self.journey(query, target, protocol).await,
            Subject::Pod(name, port) => return self.journey_to_pod(query, &name, port, protocol).await,
            Subject::Named(name, port) => (name, port, None),
            Subject::ServiceOr(name, port, target) => (name, port, Some(target)),
        };
        let mut journey = match (self.journey(query, Target::Service(name.clone()), protocol).await, otherwise) {
            (Err(error), Some(target)) if error.is::<UnknownService>() => {
                return self.journey(query, target, protocol).await;
            }
            (Err(error), None)
                if error.is::<UnknownService>() && self.resolver.existence_of(&name).await == Existence::Present =>
            {
                return self.journey_to_pod(query, &name, port, protocol).await;
            }
            (outcome, _) => outcome?,
        };
        if let Some(port) = port {
            journey.frontends.retain(|frontend| frontend.address.port() == port);
            ensure!(
                !journey.frontends.is_empty(),
                "Service {name} has no port {port}; for a pod, write pod/{name}:{port}"
            );
        }
        Ok(journey)
    }

    /// It has the frontends of each address whose family the client has too.
    async fn journey_to_pod(
        &self,
        query: &Query,
        pod: &Name,
        port: Option<u16>,
        protocol: Option<Protocol>,
    ) -> Result<Journey> {
        let mut servers = query.pod_addresses.clone();
        if servers.is_empty() {
            servers = self.resolver.addresses_of(pod).await?;
        }
        ensure!(
            !servers.is_empty(),
            "this agent knows no pod {pod} that has an address; give its ADDRESS:PORT instead"
        );
        let (from, _) = client(query.from.as_deref(), self.resolver).await?;
        servers.retain(|&server| from.is_empty() || from.iter().any(|&ip| Family::of(server).has(ip)));

        let mut whole: Option<Journey> = None;
        for server in servers {
            let target = Target::Address(SocketAddr::new(server, port.unwrap_or(USUAL_PORT)));
            let mut journey = self.journey(query, target, protocol).await?;
            for frontend in &mut journey.frontends {
                frontend.text.heading += &format!(" of pod {pod}");
                if port.is_none() {
                    frontend.notes.push(format!("For another port, write pod/{pod}:PORT."));
                }
            }
            match &mut whole {
                Some(whole) => whole.frontends.append(&mut journey.frontends),
                None => whole = Some(journey),
            }
        }
        whole.with_context(|| format!("the client and pod {pod} have no address family in common"))
    }

    async fn journey(&self, query: &Query, target: Target, protocol: Option<Protocol>) -> Result<Journey> {
        let question = question(target, query.from.as_deref(), self.resolver).await?;
        let steps = if stays_in_client(&question) { Vec::new() } else { self.steps() };
        let (before_routing, after_routing) = steps.into_iter().partition(|step| step.stage < Stage::Routed);

        let mut journey = take(before_routing, begin(question)).await?;
        ensure!(journey.is_target_known, "no feature of this agent knows what {} is", query.target);
        keep_relevant(&mut journey.frontends, protocol);
        ensure!(protocol.is_none() || !journey.frontends.is_empty(), "{} has no port of that protocol", query.target);
        self.route(&mut journey).await?;

        let mut steps: Vec<Step> = after_routing;
        steps.push(verdicts::last_step(self.options.node_name.clone()));
        steps.sort_by_key(|step| step.stage);
        take(steps, journey).await
    }

    /// In their order.
    fn steps(&self) -> Vec<Step> {
        let off = self.features.iter().filter(|feature| !feature.is_on(&self.options.flags));
        let mut steps: Vec<Step> = self.running.iter().flat_map(|feature| feature.steps()).collect();
        steps.extend(off.flat_map(|feature| feature.steps_while_off()));
        steps.sort_by_key(|step| step.stage);
        steps
    }

    /// Settles each client's path, and finds out where its ends are.
    async fn route(&self, journey: &mut Journey) -> Result<()> {
        if journey.question.from.is_empty() {
            journey.frontends.iter_mut().for_each(tell_pods_apart);
            return Ok(());
        }
        // A single client takes a single path.
        for frontend in &mut journey.frontends {
            frontend.paths.truncate(1);
        }
        let servers = journey.frontends.iter().flat_map(FrontendReport::chosen).map(|endpoint| endpoint.address.ip());
        let addresses: BTreeSet<IpAddr> = servers.chain(journey.question.from.iter().copied()).collect();
        journey.ends = Ends {
            pods: self.resolver.find_pods_at(&addresses, Occasion::Question).await,
            nodes: self.resolver.nodes_at(&addresses),
            locations: threads::blocking(move || AddressLocation::of_each(&addresses)).await?,
        };
        Ok(())
    }

    fn add_missing_keys(&self, frontends: &mut [FrontendReport]) {
        for keys in self.features.iter().map(|feature| feature.declaration().explain_keys) {
            for frontend in frontends.iter_mut() {
                frontend.details.add_missing_values(keys.frontend_values);
                for endpoint in frontend.paths.iter_mut().flat_map(|path| &mut path.endpoints) {
                    endpoint.details.add_missing_lists(keys.endpoint_lists);
                }
            }
        }
    }
}

async fn take(steps: Vec<Step>, journey: Journey) -> Result<Journey> {
    threads::blocking(move || steps.into_iter().try_fold(journey, |journey, step| (step.take)(journey))).await
}

/// The addresses that `--from` stands for, and its port.
async fn client(text: Option<&str>, resolver: &AddressResolver) -> Result<(Vec<IpAddr>, Option<u16>)> {
    let Some(text) = text else { return Ok((Vec::new(), None)) };
    match text.parse::<SocketAddr>() {
        Ok(socket) => Ok((vec![socket.ip()], Some(socket.port()))),
        Err(_) => Ok((addresses_of(text, resolver).await?, None)),
    }
}

async fn question(target: Target, from: Option<&str>, resolver: &AddressResolver) -> Result<Question> {
    let (from, from_port) = client(from, resolver).await?;
    let server = if let Target::Address(address) = target { Some(address.ip()) } else { None };
    if let Some(family) = server.map(Family::of) {
        ensure!(from.is_empty() || from.iter().any(|&ip| family.has(ip)), "the client has no {family} address");
    }
    let ends = from.iter().copied().chain(server).collect();
    let locations = threads::blocking(move || AddressLocation::of_each(&ends)).await?;
    let is_to_node = server.is_some_and(|ip| ip.is_unspecified() || locations[&ip] == AddressLocation::Node);
    Ok(Question { target, client_location: from.first().map(|ip| locations[ip]), is_to_node, from, from_port })
}

async fn addresses_of(client: &str, resolver: &AddressResolver) -> Result<Vec<IpAddr>> {
    if let Ok(ip) = parse_ip(client) {
        return Ok(vec![ip]);
    }
    let name = parse_name(client).map_err(|_| anyhow!("--from: {client:?} is neither NAMESPACE/POD nor an address"))?;
    let found = resolver.addresses_of(&name).await?;
    ensure!(!found.is_empty(), "--from: this agent knows no pod {client}; give its address instead");
    Ok(found)
}

fn stays_in_client(question: &Question) -> bool {
    matches!(question.target, Target::Address(address) if address.ip().is_loopback())
        && question.client_location.is_some_and(|location| location != AddressLocation::Node)
}

/// A packet for an address goes there, unless a step says otherwise.
fn begin(question: Question) -> Journey {
    let mut journey = Journey { question, frontends: Vec::new(), is_target_known: false, ends: Ends::default() };
    let Target::Address(address) = journey.question.target else { return journey };
    let reason = match stays_in_client(&journey.question) {
        true => "the client's own loopback, so the packet never gets to this node",
        false => "no Service has this address and port",
    };
    let direct = |protocol| {
        let clients = journey.question.clients(Family::of(address.ip()));
        let path = ClientPath::forwarded(clients, vec![Endpoint::chosen(address, reason)]);
        FrontendReport::unclaimed(FrontendReport::DIRECT, address, protocol, vec![path])
    };
    let frontends = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(direct);
    journey.resolve_target(frontends.into());
    journey
}

/// A detour takes only this node's pods.
fn tell_pods_apart(frontend: &mut FrontendReport) {
    if frontend.paths.iter().any(|path| path.is_detour) {
        let clients = frontend.paths.iter_mut().flat_map(|path| &mut path.clients);
        for pods in clients.filter(|clients| *clients == ClientPath::PODS) {
            *pods = "other pods".into();
        }
    }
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
