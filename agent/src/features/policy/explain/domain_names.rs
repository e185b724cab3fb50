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

impl Explainer<'_> {
    /// A frontend for each family and protocol. It has a path for the client, or else for each pod with a rule for the
    /// name.
    pub(super) fn domain_name(&self, question: &Question, name: &DomainName, port: u16) -> Vec<FrontendReport> {
        let with_rule = self.enforcer.planner.clients_of(name);
        let paths = |family: Family, protocol| match question.client(family) {
            Some(client) if let Some(rule) = with_rule.get(&client) => vec![self.learnt(client, rule, name, port)],
            Some(client) => vec![self.unnamed(client, protocol, port)],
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
        let reason = format!("no rule has the name{doubt}; outside the cluster, {}", reasons.join("; or "));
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
