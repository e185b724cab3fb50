//! Explains a target that is a domain name.

use std::net::{IpAddr, SocketAddr};

use nodeweir_model::policy::{Direction, DomainName, RuleRef};
use nodeweir_model::{Family, Protocol};
use serde::Serialize;

use super::{EndpointDetails, Explainer, NOT_ISOLATED};
use crate::declaration::explanation::{ClientPath, ConnectionVerdict, Endpoint, FrontendReport, Outcome, Question};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FrontendDetails {
    domain_name: String,
}

/// One for each family and protocol that has `paths`.
fn frontends(name: &DomainName, port: u16, paths: impl Fn(Family, Protocol) -> Vec<ClientPath>) -> Vec<FrontendReport> {
    let frontend = |(family, protocol): (Family, Protocol)| {
        let address = (family.unspecified(), port).into();
        let mut report = FrontendReport::claimed("DomainName", address, protocol, paths(family, protocol));
        report.text.name = Some(name.to_string());
        report.details.add(&FrontendDetails { domain_name: name.to_string() });
        (!report.paths.is_empty()).then_some(report)
    };
    let ways = Family::ALL.into_iter().flat_map(|family| [(family, Protocol::Tcp), (family, Protocol::Udp)]);
    ways.filter_map(frontend).collect()
}

pub fn without_policies(question: &Question, name: &DomainName, port: u16) -> Vec<FrontendReport> {
    let path = |family| ClientPath {
        text: Some("this agent enforces no policies".into()),
        verdict: Some(ConnectionVerdict::Allowed),
        ..ClientPath::forwarded(question.clients(family), Vec::new())
    };
    let is_asked = |&family: &Family| question.from.is_empty() || question.client(family).is_some();
    frontends(name, port, |family, _| Some(family).filter(is_asked).map(path).into_iter().collect())
}

impl Explainer<'_> {
    /// A frontend for each family and protocol. It has a path for the client, or else for each pod with a rule for the
    /// name.
    pub(super) fn domain_name(&self, question: &Question, name: &DomainName, port: u16) -> Vec<FrontendReport> {
        self.enforcer.names.catch_up();
        let with_rule = self.enforcer.planner.clients_of(name);
        let paths = |family: Family, protocol| match question.client(family) {
            Some(client) if let Some(rule) = with_rule.get(&client) => vec![self.learnt(client, rule, name, port)],
            Some(client) => {
                vec![self.resolved(client, name, port).unwrap_or_else(|| self.unnamed(client, protocol, port))]
            }
            None if !question.from.is_empty() => Vec::new(),
            None if with_rule.is_empty() => {
                let text = "no pod of this node has the name in a rule; --from gives the verdict for one pod".into();
                vec![ClientPath {
                    text: Some(text),
                    ..ClientPath::forwarded(vec![ClientPath::PODS.into()], Vec::new())
                }]
            }
            None => {
                let clients = with_rule.iter().filter(|(client, _)| family.has(**client));
                clients.map(|(&client, rule)| self.learnt(client, rule, name, port)).collect()
            }
        };
        frontends(name, port, paths)
    }

    /// For a client that has no rule for the name, but has looked it up. It may have led to a name that a rule has.
    fn resolved(&self, client: IpAddr, name: &DomainName, port: u16) -> Option<ClientPath> {
        let endpoint = |server| Endpoint::chosen(SocketAddr::new(server, port), "the pod has got it for the name");
        let endpoints = Vec::from_iter(self.enforcer.names.servers_of(client, name).into_iter().map(endpoint));
        (!endpoints.is_empty()).then(|| ClientPath {
            text: Some("no rule has the name".into()),
            ..ClientPath::forwarded(vec![client.to_string()], endpoints)
        })
    }

    /// For a client that has no rule for the name. We do not know the name's addresses, so we judge them all.
    fn unnamed(&self, client: IpAddr, protocol: Protocol, port: u16) -> ClientPath {
        let mut verdicts = Vec::new();
        let mut reasons = Vec::new();
        for decision in self.enforcer.planner.outside_decisions(Direction::Egress.into(), client, protocol, port) {
            let is_allowed = decision.as_ref().is_none_or(|it| it.allowed);
            let reason = decision.map_or(NOT_ISOLATED.into(), |it| self.verdict(&it).reason);
            verdicts.push(if is_allowed { ConnectionVerdict::Allowed } else { ConnectionVerdict::Dropped });
            reasons.push(format!("egress {}: {reason}", if is_allowed { "allowed" } else { "denied" }));
        }
        let verdict = ConnectionVerdict::of_any(verdicts);
        let doubt = if verdict == ConnectionVerdict::Mixed { ", so its address decides" } else { "" };
        let mut reason = format!("no rule has the name{doubt}; outside the cluster, {}", reasons.join("; or "));
        if verdict != ConnectionVerdict::Allowed && self.enforcer.planner.has_names(client) {
            reason += ". If it is an alias of a name in a rule, look it up in the pod and ask again";
        }
        ClientPath {
            outcome: if verdict == ConnectionVerdict::Dropped { Outcome::Dropped } else { Outcome::Forwarded },
            text: Some(reason.clone()),
            reason: Some(reason),
            verdict: Some(verdict),
            ..ClientPath::forwarded(vec![client.to_string()], Vec::new())
        }
    }

    fn learnt(&self, client: IpAddr, rule: &RuleRef, name: &DomainName, port: u16) -> ClientPath {
        let mut endpoints = Vec::new();
        for (record, expires) in self.enforcer.planner.learnt.lock().of(client) {
            if record.name == *name && expires > self.now {
                let mut endpoint = Endpoint::chosen(SocketAddr::new(record.server, port), self.time_left(expires));
                EndpointDetails { expires: self.timestamp(expires), ..EndpointDetails::default() }
                    .add_to(&mut endpoint);
                endpoints.push(endpoint);
            }
        }
        let outcome = if endpoints.is_empty() { "no address is learnt now" } else { "these addresses are learnt" };
        let reason = format!("{rule} has the name");
        ClientPath {
            text: Some(format!("{outcome}; {reason}")),
            reason: Some(reason),
            client: Some(client),
            ..ClientPath::forwarded(vec![client.to_string()], endpoints)
        }
    }
}
