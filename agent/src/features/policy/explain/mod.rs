//! Adds the policies' verdicts to an explanation.

mod domain_names;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Instant;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use nodeweir_link::Netlink;
use nodeweir_link::packet_path::{self, before_conntrack, dnat, filter};
use nodeweir_model::policy::{Connection, Decision, Direction, Gate, Mode, Path, Reason};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use serde::Serialize;

use super::enforcer::Enforcer;
use crate::declaration::explanation::{
    AddressLocation, Endpoint, ExplainKeys, FrontendReport, Journey, Question, Stage, Step, Target,
};
use crate::runtime::Worker;

pub const KEYS: ExplainKeys = ExplainKeys { endpoint_lists: &["policy"], ..ExplainKeys::NONE };

/// The most ranges of ports that a reason spells out.
const SHOWN_PORTS: usize = 8;
const NOT_ISOLATED: &str = "no policy isolates the pod";
const OWN_NODE: &str = "between a pod and its own node";

#[derive(Default, Serialize)]
struct EndpointDetails {
    policy: Vec<GateVerdict>,
    /// When the client loses an address that it has learnt for a domain name.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<Timestamp>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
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
    /// After a denial, where the policies do admit this client, such as `TCP 80` or `UDP 1000-2000`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    other_ports: Vec<String>,
}

impl EndpointDetails {
    fn add_to(self, endpoint: &mut Endpoint) {
        for GateVerdict { direction, allowed, reason, audit, other_ports, .. } in &self.policy {
            match allowed {
                None => endpoint.add_row(*direction, reason),
                Some(true) => endpoint.add_row(format!("{direction} allowed"), reason),
                Some(false) => {
                    endpoint.add_row(format!("{direction} DENIED"), reason);
                    endpoint.text.denials.push(format!("{direction} denied: {reason}"));
                    endpoint.is_dropped = true;
                    // Many policies allow DNS to anywhere, which says nothing about this server.
                    if other_ports.iter().any(|it| !it.ends_with(" 53")) {
                        let hint = other_ports_hint(other_ports, endpoint.address.port());
                        endpoint.add_row("other ports", &hint);
                        endpoint.text.denials.push(format!("{direction}: {hint}"));
                    }
                }
            }
            if let Some(why) = audit {
                endpoint.add_row(format!("{direction} in audit"), format!("would be denied: {why}"));
            }
        }
        endpoint.details.add(&self);
    }
}

fn port_range((protocol, ports): (Protocol, RangeInclusive<u16>)) -> String {
    match ports.into_inner() {
        (first, last) if first == last => format!("{} {first}", protocol.name()),
        (first, last) => format!("{} {first}-{last}", protocol.name()),
    }
}

fn other_ports_hint(other_ports: &[String], port: u16) -> String {
    let shown = other_ports[..other_ports.len().min(SHOWN_PORTS)].join(", ");
    let more = if other_ports.len() > SHOWN_PORTS { " and more" } else { "" };
    format!("the client is admitted on {shown}{more}, but the connection goes to port {port}")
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
        if let Target::DomainName(name, port) = &journey.question.target {
            journey.resolve_target(domain_names::without_policies(&journey.question, name, *port));
        }
        Ok(())
    })]
}

fn resolve_domain_name(enforcer: &Enforcer, journey: &mut Journey) -> Result<()> {
    let Target::DomainName(name, port) = &journey.question.target else { return Ok(()) };
    let frontends = Explainer::new(enforcer)?.domain_name(&journey.question, name, *port);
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
                    let open = if path == Path::ToNode { OWN_NODE } else { NOT_ISOLATED };
                    let verdict = enforced.map_or_else(|| plain(Some(true), open), |it| self.verdict(&it));
                    let audited = audited.filter(|it| !it.allowed && verdict.allowed == Some(true));
                    let other_ports = match verdict.allowed {
                        Some(false) => planner.open_ports(Gate { path, mode: Mode::Enforce }, connection, self.now),
                        _ => Vec::new(),
                    };
                    GateVerdict {
                        audit: audited.map(|it| self.verdict(&it).reason),
                        other_ports: other_ports.into_iter().map(port_range).collect(),
                        ..verdict
                    }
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
