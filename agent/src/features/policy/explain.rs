//! Adds the policies' verdicts to an explanation, and explains domain names.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use nodeweir_link::packet_path;
use nodeweir_model::policy::{Connection, Decision, Direction, DomainName, Gate, Mode, Path, Planner, Reason, RuleRef};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};

use super::steering::Steering;
use crate::declaration::explanation::{
    ClientPath, Endpoint, FrontendReport, Frontends, PolicyVerdict, Question, Target,
};

const OWN_NODE: &str = "between a pod and its own node";

pub struct Explainer<'a> {
    pub planner: &'a Planner,
    pub steering: &'a Steering,
    /// What we have not understood of each cluster policy.
    pub faults: &'a BTreeMap<Name, String>,
    pub node_addresses: Vec<IpAddr>,
    pub now: Instant,
}

impl Explainer<'_> {
    pub fn answer(&self, question: &Question, mut frontends: Frontends) -> Result<Frontends> {
        if let Target::DomainName(name, port) = &question.target {
            return self.domain_name(question, name, *port).map(Some);
        }
        for frontend in frontends.iter_mut().flatten() {
            let client = question.client(Family::of(frontend.address.ip()));
            let (Some(client), Ok(protocol)) = (client, frontend.protocol.parse()) else { continue };
            self.divert_queries(frontend, client, protocol);
            let is_translated = frontend.is_translated();
            // The gates let a detour's queries pass, since only a pod that may reach the cluster DNS gets one.
            let judged = frontend.paths.iter_mut().filter(|path| !path.is_detour);
            for endpoint in judged.flat_map(|path| &mut path.endpoints).filter(|it| it.chosen) {
                self.judge(endpoint, client, protocol, is_translated);
            }
        }
        Ok(frontends)
    }

    fn divert_queries(&self, frontend: &mut FrontendReport, client: IpAddr, protocol: Protocol) {
        if frontend.paths.iter().any(|path| path.is_detour) && !self.planner.may_use_dns_cache(client, protocol) {
            frontend.paths.retain(|path| !path.is_detour);
            frontend
                .notes
                .push("The pod does not use the DNS cache, since a policy keeps it from the cluster DNS.".into());
        }
        if self.steering.takes(client, protocol, frontend.address) {
            let reason = "the agent's DNS forwarder, since the pod has domain names in its rules";
            let forwarder = packet_path::forwarder(Family::of(client));
            frontend.paths.insert(0, ClientPath::detour(client.to_string(), forwarder, reason));
        }
    }

    /// A frontend for each family and protocol, with a path for each pod that has the name in a rule.
    fn domain_name(&self, question: &Question, name: &DomainName, port: u16) -> Result<Vec<FrontendReport>> {
        let mut clients = self.planner.clients_of(name);
        clients.retain(|client, _| question.from.is_empty() || question.from.contains(client));
        let pods = if question.from.is_empty() { "a pod on this node" } else { "that client on this node" };
        ensure!(!clients.is_empty(), "no domainNames rule of {pods} matches {name}");
        let frontend = |(family, protocol): (Family, Protocol)| {
            let clients = clients.iter().filter(|(client, _)| family.has(**client));
            let paths: Vec<_> =
                clients.map(|(&client, rule)| self.learnt(client, rule, name, protocol, port)).collect();
            let plain = FrontendReport::claimed("DomainName", (family.unspecified(), port).into(), protocol, paths);
            (!plain.paths.is_empty()).then(|| FrontendReport { domain_name: Some(name.to_string()), ..plain })
        };
        let ways = Family::ALL.into_iter().flat_map(|family| [(family, Protocol::Tcp), (family, Protocol::Udp)]);
        Ok(ways.filter_map(frontend).collect())
    }

    fn learnt(&self, client: IpAddr, rule: &RuleRef, name: &DomainName, protocol: Protocol, port: u16) -> ClientPath {
        let records = self.planner.learnt.of(client).filter(|(it, expires)| it.name == *name && *expires > self.now);
        let endpoint = |(server, expires): (IpAddr, Instant)| {
            let mut endpoint = Endpoint::new(SocketAddr::new(server, port), true, self.time_left(expires));
            self.judge(&mut endpoint, client, protocol, false);
            Endpoint { expires: self.timestamp(expires), ..endpoint }
        };
        let endpoints = records.map(|(record, expires)| (record.server, expires)).map(endpoint).collect();
        ClientPath {
            reason: Some(format!("{rule} has the name")),
            ..ClientPath::forwarded(vec![client.to_string()], endpoints)
        }
    }

    fn judge(&self, endpoint: &mut Endpoint, client: IpAddr, protocol: Protocol, is_translated: bool) {
        let planner = self.planner;
        let server = endpoint.address.ip();
        let connection = Connection { client, server: endpoint.address, protocol };
        let is_own = |ip: IpAddr| ip.is_loopback() || self.node_addresses.contains(&ip);
        for (direction, subject) in [(Direction::Egress, client), (Direction::Ingress, server)] {
            let plain = |allowed, reason: &str| PolicyVerdict { allowed, reason: reason.into(), ..Default::default() };
            let path = if is_own(server) { Path::ToNode } else { Gate::from(direction).path };
            let verdict = match () {
                () if !planner.is_local(subject) && planner.owner(subject).is_none() => continue,
                () if !planner.is_local(subject) => plain(None, "decided on that pod's node"),
                () if is_own(client) => plain(Some(true), OWN_NODE),
                () if client == server && !is_translated => plain(Some(true), &Reason::Itself.to_string()),
                () => {
                    let [enforced, audited] =
                        Mode::ALL.map(|mode| planner.judge(Gate { path, mode }, connection, self.now));
                    if let Some(Decision { reason: Reason::Learnt { expires, .. }, .. }) = enforced {
                        endpoint.expires = self.timestamp(expires);
                    }
                    let open = if path == Path::ToNode { OWN_NODE } else { "no policy isolates the pod" };
                    let verdict = enforced.map_or_else(|| plain(Some(true), open), |it| self.verdict(&it));
                    let audited = audited.filter(|it| !it.allowed && verdict.allowed == Some(true));
                    PolicyVerdict { audit: audited.map(|it| self.verdict(&it).reason), ..verdict }
                }
            };
            endpoint.policy.push(PolicyVerdict { direction: direction.name().into(), ..verdict });
        }
    }

    fn verdict(&self, Decision { allowed, reason, passed_by }: &Decision) -> PolicyVerdict {
        let mut text = reason.to_string();
        if let Reason::Learnt { expires, .. } = reason {
            text += &format!(", whose address {}", self.time_left(*expires));
        }
        text.extend(passed_by.iter().map(|rule| format!(", after a Pass by {rule}")));
        text.extend(reason.rule().and_then(|rule| self.faults.get(&rule.policy)).map(|fault| format!(" ({fault})")));
        PolicyVerdict {
            allowed: Some(*allowed),
            reason: text,
            tier: reason.rule().map(|rule| rule.tier.name().into()),
            policy: reason.rule().map(|rule| rule.policy.to_string()),
            rule: reason.rule().map(|rule| rule.id.to_string()),
            ..PolicyVerdict::default()
        }
    }

    fn time_left(&self, expires: Instant) -> String {
        format!("expires in {} s", (expires - self.now).as_secs())
    }

    fn timestamp(&self, expires: Instant) -> Option<Timestamp> {
        Timestamp::now().checked_add(expires - self.now).ok()
    }
}
