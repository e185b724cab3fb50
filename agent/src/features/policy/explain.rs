//! Adds the policies' verdicts to an explanation, and explains domain names.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use nodeweir_link::Netlink;
use nodeweir_link::packet_path::{self, before_conntrack, dnat, filter};
use nodeweir_model::policy::{Connection, Decision, Direction, DomainName, Gate, Mode, Path, Reason, RuleRef};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use serde::Serialize;

use super::enforcer::Enforcer;
use crate::declaration::explanation::{
    AddressLocation, ClientPath, Endpoint, ExplainKeys, FrontendReport, Journey, Question, Stage, Step, Target,
};
use crate::runtime::Worker;

pub const KEYS: ExplainKeys = ExplainKeys { endpoint_lists: &["policy"], ..ExplainKeys::NONE };

const OWN_NODE: &str = "between a pod and its own node";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FrontendDetails {
    domain_name: String,
}

#[derive(Default, Serialize)]
struct EndpointDetails {
    policy: Vec<GateVerdict>,
    /// When the client loses an address that it has learnt for a domain name.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<Timestamp>,
}

#[derive(Default, Serialize)]
struct GateVerdict {
    direction: &'static str,
    /// `None` if another node decides.
    allowed: Option<bool>,
    reason: String,
    /// The tier of the rule that decides, if one does.
    #[serde(skip_serializing_if = "Option::is_none")]
    tier: Option<String>,
    /// The name of the policy whose rule decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    policy: Option<String>,
    /// The id of the rule that decides, which is that rule's comment in nftables.
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
    /// Why it would be denied if the audited policies were enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    audit: Option<String>,
}

impl EndpointDetails {
    fn add_to(self, endpoint: &mut Endpoint) {
        for GateVerdict { direction, allowed, reason, audit, .. } in &self.policy {
            match allowed {
                None => endpoint.add_row(*direction, reason),
                Some(true) => endpoint.add_row(format!("{direction} allowed"), reason),
                Some(false) => {
                    endpoint.add_row(format!("{direction} DENIED"), reason);
                    endpoint.text.denials.push(format!("{direction} denied: {reason}"));
                    endpoint.is_dropped = true;
                }
            }
            if let Some(why) = audit {
                endpoint.add_row(format!("{direction} in audit"), format!("would be denied: {why}"));
            }
        }
        endpoint.details.add(&self);
    }
}

pub fn steps(enforcer: &Worker<Enforcer>) -> Vec<Step> {
    vec![
        Step::on_worker(Stage::Naming, enforcer, resolve_domain_name),
        Step::on_worker(Stage::Prerouting(before_conntrack::POLICY), enforcer, unmark_queries),
        Step::on_worker(Stage::Prerouting(dnat::DNS_FORWARDER), enforcer, steer_queries),
        Step::on_worker(Stage::Filter(filter::POLICY_EGRESS), enforcer, judge),
    ]
}

pub fn steps_while_off() -> Vec<Step> {
    vec![Step::new(Stage::Naming, |journey| {
        ensure!(!matches!(journey.question.target, Target::DomainName(..)), "this agent runs without --network-policy");
        Ok(())
    })]
}

fn resolve_domain_name(enforcer: &Enforcer, journey: &mut Journey) -> Result<()> {
    let Target::DomainName(name, port) = &journey.question.target else { return Ok(()) };
    let frontends = Explainer::new(enforcer)?.domain_name(&journey.question, name, *port)?;
    journey.resolve_target(frontends);
    Ok(())
}

fn unmark_queries(enforcer: &Enforcer, Journey { question, frontends, .. }: &mut Journey) -> Result<()> {
    for frontend in frontends {
        let Some((client, protocol)) = client_and_protocol(question, frontend) else { continue };
        if !enforcer.planner.may_use_dns_cache(client, protocol) {
            frontend.unmarked =
                Some("The pod does not use the DNS cache, since a policy keeps it from the cluster DNS.");
        }
    }
    Ok(())
}

fn steer_queries(enforcer: &Enforcer, Journey { question, frontends, .. }: &mut Journey) -> Result<()> {
    for frontend in frontends {
        let Some((client, protocol)) = client_and_protocol(question, frontend) else { continue };
        if enforcer.steering.takes(client, protocol, frontend.address) {
            let reason = "the agent's DNS forwarder, since the pod has domain names in its rules";
            frontend.add_detour(client.to_string(), packet_path::forwarder(Family::of(client)), reason);
        }
    }
    Ok(())
}

fn judge(enforcer: &Enforcer, Journey { question, frontends, ends, .. }: &mut Journey) -> Result<()> {
    let explainer = Explainer::new(enforcer)?;
    for frontend in frontends {
        let Some(protocol) = frontend.protocol() else { continue };
        let asked_client = question.client(Family::of(frontend.address.ip()));
        let is_translated = frontend.is_translated();
        let is_name = frontend.text.name.is_some();
        // The gates let a detour's queries pass, since only a pod that may reach the cluster DNS gets one.
        for path in frontend.paths.iter_mut().filter(|path| !path.is_detour) {
            let Some(client) = path.client.or(asked_client) else { continue };
            // Routing comes before the policies.
            let is_routed =
                |endpoint: &&mut Endpoint| ends.location(endpoint.address.ip()) != Some(AddressLocation::Unroutable);
            for endpoint in path.chosen_mut().filter(is_routed) {
                let details = explainer.judge(
                    Connection { client, server: endpoint.address, protocol },
                    is_translated,
                    &ends.pods,
                );
                // A name's endpoint has the expiry of that very name already.
                EndpointDetails { expires: details.expires.filter(|_| !is_name), ..details }.add_to(endpoint);
            }
        }
    }
    Ok(())
}

fn client_and_protocol(question: &Question, frontend: &FrontendReport) -> Option<(IpAddr, Protocol)> {
    question.client(Family::of(frontend.address.ip())).zip(frontend.protocol())
}

struct Explainer<'a> {
    enforcer: &'a Enforcer,
    node_addresses: Vec<IpAddr>,
    now: Instant,
}

impl<'a> Explainer<'a> {
    fn new(enforcer: &'a Enforcer) -> Result<Self> {
        Ok(Self { enforcer, node_addresses: Netlink::open()?.ips()?, now: Instant::now() })
    }

    /// A frontend for each family and protocol, with a path for each pod that has the name in a rule.
    fn domain_name(&self, question: &Question, name: &DomainName, port: u16) -> Result<Vec<FrontendReport>> {
        let mut clients = self.enforcer.planner.clients_of(name);
        clients.retain(|client, _| question.from.is_empty() || question.from.contains(client));
        let pods = if question.from.is_empty() { "a pod on this node" } else { "that client on this node" };
        ensure!(!clients.is_empty(), "no domainNames rule of {pods} matches {name}");
        let frontend = |(family, protocol): (Family, Protocol)| {
            let clients = clients.iter().filter(|(client, _)| family.has(**client));
            let paths: Vec<_> = clients.map(|(&client, rule)| self.learnt(client, rule, name, port)).collect();
            let mut report =
                FrontendReport::claimed("DomainName", (family.unspecified(), port).into(), protocol, paths);
            report.text.name = Some(name.to_string());
            report.details.add(&FrontendDetails { domain_name: name.to_string() });
            (!report.paths.is_empty()).then_some(report)
        };
        let ways = Family::ALL.into_iter().flat_map(|family| [(family, Protocol::Tcp), (family, Protocol::Udp)]);
        Ok(ways.filter_map(frontend).collect())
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

    /// `pods` has the ends that are pods, even if no policy here needs to know them.
    fn judge(&self, connection: Connection, is_translated: bool, pods: &BTreeMap<IpAddr, Name>) -> EndpointDetails {
        let planner = &self.enforcer.planner;
        let client = connection.client;
        let server = connection.server.ip();
        let mut details = EndpointDetails::default();
        let is_own = |ip: IpAddr| ip.is_loopback() || self.node_addresses.contains(&ip);
        for (direction, subject) in [(Direction::Egress, client), (Direction::Ingress, server)] {
            let plain = |allowed, reason: &str| GateVerdict { allowed, reason: reason.into(), ..Default::default() };
            let path = if is_own(server) { Path::ToNode } else { Gate::from(direction).path };
            let verdict = match () {
                () if !planner.is_local(subject)
                    && planner.owner(subject).is_none()
                    && !pods.contains_key(&subject) =>
                {
                    continue;
                }
                () if !planner.is_local(subject) => plain(None, "decided on that pod's node"),
                () if is_own(client) => plain(Some(true), OWN_NODE),
                () if client == server && !is_translated => plain(Some(true), &Reason::Itself.to_string()),
                () => {
                    let [enforced, audited] =
                        Mode::ALL.map(|mode| planner.judge(Gate { path, mode }, connection, self.now));
                    if let Some(Decision { reason: Reason::Learnt { expires, .. }, .. }) = enforced {
                        details.expires = self.timestamp(expires);
                    }
                    let open = if path == Path::ToNode { OWN_NODE } else { "no policy isolates the pod" };
                    let verdict = enforced.map_or_else(|| plain(Some(true), open), |it| self.verdict(&it));
                    let audited = audited.filter(|it| !it.allowed && verdict.allowed == Some(true));
                    GateVerdict { audit: audited.map(|it| self.verdict(&it).reason), ..verdict }
                }
            };
            details.policy.push(GateVerdict { direction: direction.name(), ..verdict });
        }
        details
    }

    fn verdict(&self, Decision { allowed, reason, passed_by }: &Decision) -> GateVerdict {
        let mut text = reason.to_string();
        if let Reason::Learnt { expires, .. } = reason {
            text += &format!(", whose address {}", self.time_left(*expires));
        }
        if let Some(rule) = passed_by {
            text += &format!(", after a Pass by {rule}");
        }
        if let Some(fault) = reason.rule().and_then(|rule| self.enforcer.reports.faults.get(&rule.policy)) {
            text += &format!(" ({fault})");
        }
        GateVerdict {
            allowed: Some(*allowed),
            reason: text,
            tier: reason.rule().map(|rule| rule.tier.name().into()),
            policy: reason.rule().map(|rule| rule.policy.to_string()),
            rule: reason.rule().map(|rule| rule.id.to_string()),
            ..GateVerdict::default()
        }
    }

    fn time_left(&self, expires: Instant) -> String {
        format!("expires in {} s", (expires - self.now).as_secs())
    }

    fn timestamp(&self, expires: Instant) -> Option<Timestamp> {
        Timestamp::now().checked_add(expires - self.now).ok()
    }
}
