//! ClusterNetworkPolicies. Their CRD may be newer than we are, so we read each part strictly and on its own, and a rule
//! with anything unknown in it fails closed.

use std::sync::Arc;

use nodeweir_model::Protocol;
use nodeweir_model::directory::Selector;
use nodeweir_model::policy::{Action, ClusterPeer, ClusterPolicy, ClusterRule, Direction, Mode, PodPeer, Port, Tier};
use nodeweir_objects::{self as objects, LabelSelector};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::options::parse_range;
use crate::sources::api::convert::Problems;
use crate::sources::api::pods;

/// A fault quotes the object, and must fit into an Event.
const LONGEST_FAULT: usize = 600;
const IGNORED: &str = "the whole policy is ignored";

#[derive(Clone, Debug)]
pub struct ReadPolicy {
    /// `None` if its tier, priority or subject cannot be read.
    pub policy: Option<ClusterPolicy>,
    /// What we have not understood, and what became of it.
    pub fault: Option<String>,
    /// The fields that we read, to be stored for the next start.
    pub object: Arc<Value>,
}

impl ReadPolicy {
    /// Falls back from this unreadable policy to its `earlier` version, and keeps reporting the fault.
    pub fn replaced_by(self, earlier: objects::ClusterNetworkPolicy) -> Self {
        let fault = self.fault.as_ref().map(|it| it.replacen(IGNORED, "its last readable version stays in force", 1));
        policy(earlier, &mut Problems::default()).map_or(self, |earlier| Self { fault, ..earlier })
    }
}

#[derive(Deserialize)]
struct Spec {
    tier: TierName,
    priority: i64,
    subject: Value,
    ingress: Option<Vec<Value>>,
    egress: Option<Vec<Value>>,
}

#[derive(Deserialize)]
enum TierName {
    Admin,
    Baseline,
}

/// A rule without its name and action. Those are read apart, since they apply even if the rest cannot be read.
#[derive(Deserialize)]
#[serde(expecting = "struct Rule")]
struct RuleSpec {
    from: Option<Vec<Pods>>,
    to: Option<Vec<Peer>>,
    protocols: Option<Vec<ProtocolEntry>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Pods {
    Namespaces(LabelSelector),
    Pods(PodSelectors),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodSelectors {
    #[serde(default)]
    namespace_selector: LabelSelector,
    pod_selector: LabelSelector,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Peer {
    Namespaces(LabelSelector),
    Pods(PodSelectors),
    Networks(Vec<String>),
    Nodes(LabelSelector),
    DomainNames(Vec<String>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum ProtocolEntry {
    Tcp(Ports),
    Udp(Ports),
    Sctp(Ports),
    DestinationNamedPort(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ports {
    destination_port: Option<PortNumbers>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum PortNumbers {
    Number(u16),
    Range(PortRange),
}

#[derive(Deserialize)]
struct PortRange {
    start: u16,
    end: u16,
}

pub fn policy(object: objects::ClusterNetworkPolicy, problems: &mut Problems) -> Option<ReadPolicy> {
    let mode = crate::sources::api::policies::mode(&object, problems);
    let mut faults = Vec::new();
    let policy = match read_policy(&object.spec, mode, &mut faults) {
        Ok(policy) => Some(policy),
        Err(cause) => {
            faults = vec![format!("{IGNORED}: {cause}")];
            None
        }
    };
    let mut fault = faults.join("; ");
    fault.truncate(fault.floor_char_boundary(LONGEST_FAULT));
    let known = &object.metadata;
    let metadata = json!({"name": known.name, "uid": known.uid, "annotations": known.annotations});
    Some(ReadPolicy {
        policy,
        fault: (!fault.is_empty()).then(|| fault.replace(char::is_control, " ")),
        object: json!({"metadata": metadata, "spec": object.spec}).into(),
    })
}

fn read_policy(spec: &Value, mode: Mode, faults: &mut Vec<String>) -> Result<ClusterPolicy, String> {
    let note_unknown = |path: serde_ignored::Path| faults.push(format!("spec.{path} is unknown, and ignored"));
    let Spec { tier, priority, subject, ingress, egress } =
        serde_ignored::deserialize(spec, note_unknown).map_err(|error| format!("spec: {error}"))?;
    let (namespaces, pods) =
        read_strictly(&subject).and_then(selectors).map_err(|cause| format!("subject: {cause}"))?;
    let rules = [read_rules(ingress, Direction::Ingress, faults), read_rules(egress, Direction::Egress, faults)];
    let tier = match tier {
        TierName::Admin => Tier::Admin,
        TierName::Baseline => Tier::Baseline,
    };
    Ok(ClusterPolicy { tier, priority, mode, namespaces, pods, rules })
}

fn read_rules(objects: Option<Vec<Value>>, direction: Direction, faults: &mut Vec<String>) -> Vec<ClusterRule> {
    let mut rules = Vec::new();
    for (number, object) in (1..).zip(objects.unwrap_or_default()) {
        let (rule, fault) = read_rule(object, direction);
        rules.push(rule);
        if let Some(fault) = fault {
            faults.push(format!("{} rule {number} {fault}", direction.name()));
        }
    }
    rules
}

/// Also returns what was not understood.
fn read_rule(mut object: Value, direction: Direction) -> (ClusterRule, Option<String>) {
    let mut take_field = |key| object.as_object_mut().and_then(|fields| fields.remove(key)).unwrap_or_default();
    let name = take_field("name");
    let action = take_field("action");
    let name = name.as_str().filter(|name| !name.is_empty()).map(Into::into);
    let (action, fault) = match action.as_str() {
        Some("Accept") => (Action::Accept, None),
        Some("Deny") => (Action::Deny, None),
        Some("Pass") => (Action::Pass, None),
        _ => (Action::Deny, Some(format!("denies what it matches: its action {action} is unknown"))),
    };
    match read_strictly(&object).and_then(|rule| matchers(rule, direction, action)) {
        Ok((peers, ports)) => (ClusterRule { name, action, peers: Some(peers), ports }, fault),
        Err(cause) => {
            let effect = if action == Action::Accept { "matches nothing" } else { "denies everything" };
            (ClusterRule::failing_closed(name, action), Some(format!("{effect}: {cause}")))
        }
    }
}

fn matchers(
    rule: RuleSpec,
    direction: Direction,
    action: Action,
) -> Result<(Vec<ClusterPeer>, Option<Vec<Port>>), String> {
    let peers = match (direction, rule.from, rule.to) {
        (Direction::Ingress, Some(from), None) => read_list(from, |it| Ok(vec![pod_peer(it)?]))?,
        (Direction::Egress, None, Some(to)) => read_list(to, |it| peers(it, action))?,
        _ => return Err("an ingress rule needs `from`, and an egress rule `to`".into()),
    };
    Ok((peers, rule.protocols.map(|entries| read_list(entries, ports)).transpose()?))
}

fn peers(peer: Peer, action: Action) -> Result<Vec<ClusterPeer>, String> {
    match peer {
        Peer::Namespaces(selector) => Ok(vec![pod_peer(Pods::Namespaces(selector))?]),
        Peer::Pods(selectors) => Ok(vec![pod_peer(Pods::Pods(selectors))?]),
        Peer::Networks(ranges) => read_list(ranges, |text| Ok(vec![ClusterPeer::Network(parse_range(&text)?)])),
        Peer::Nodes(nodes) => Ok(vec![ClusterPeer::Nodes(selector(nodes)?)]),
        Peer::DomainNames(_) if action != Action::Accept => Err("only an Accept rule can have domainNames".into()),
        Peer::DomainNames(names) => read_list(names, |text| Ok(vec![ClusterPeer::Name(text.parse()?)])),
    }
}

fn pod_peer(pods: Pods) -> Result<ClusterPeer, String> {
    selectors(pods).map(|(namespaces, pods)| ClusterPeer::Pods(PodPeer::Anywhere { namespaces, pods }))
}

/// Returns the selector of namespaces and the selector of pods.
fn selectors(pods: Pods) -> Result<(Selector, Selector), String> {
    match pods {
        Pods::Namespaces(namespaces) => Ok((selector(namespaces)?, Selector::default())),
        Pods::Pods(it) => Ok((selector(it.namespace_selector)?, selector(it.pod_selector)?)),
    }
}

fn selector(selector: LabelSelector) -> Result<Selector, String> {
    let mut problems = Problems::default();
    pods::selector(selector, &mut problems).ok_or_else(|| problems.0.concat())
}

fn ports(entry: ProtocolEntry) -> Result<Vec<Port>, String> {
    let (protocol, Ports { destination_port }) = match entry {
        ProtocolEntry::Tcp(ports) => (Protocol::Tcp, ports),
        ProtocolEntry::Udp(ports) => (Protocol::Udp, ports),
        ProtocolEntry::Sctp(ports) => (Protocol::Sctp, ports),
        // The server's pod says which protocol the name is for.
        ProtocolEntry::DestinationNamedPort(name) => {
            let named = |protocol| Port::Named { protocol, name: name.as_str().into() };
            return Ok([Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(named).into());
        }
    };
    let (first, last) = match destination_port {
        None => (0, u16::MAX),
        Some(PortNumbers::Number(port)) => (port, port),
        Some(PortNumbers::Range(PortRange { start, end })) if start <= end => (start, end),
        Some(PortNumbers::Range(PortRange { start, end })) => return Err(format!("no port is from {start} to {end}")),
    };
    Ok(vec![Port::Range { protocol, first, last }])
}

/// Refuses an empty list, which the API forbids and which could mean everything or nothing.
fn read_list<T, U>(list: Vec<T>, read: impl Fn(T) -> Result<Vec<U>, String>) -> Result<Vec<U>, String> {
    let lists = list.into_iter().map(read).collect::<Result<Vec<_>, _>>()?;
    if lists.is_empty() { Err("a list is empty".into()) } else { Ok(lists.into_iter().flatten().collect()) }
}

/// Fails at any key that `T` lacks.
fn read_strictly<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    let mut unknown = None;
    let mut note = |path: serde_ignored::Path| {
        unknown.get_or_insert(path.to_string().replace(".?", ""));
    };
    let read = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note));
    let read = read.map_err(|error| error.to_string())?;
    match unknown {
        Some(path) => Err(format!("{path} is unknown")),
        None => Ok(read),
    }
}
