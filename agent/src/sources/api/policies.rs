//! NetworkPolicies to model types. What is malformed in a policy allows nothing.

use kube::ResourceExt;
use nodeweir_model::directory::Selector;
use nodeweir_model::policy::{Mode, NetworkPolicyRule, Peer, PodPeer, Policy, Port};
use nodeweir_model::services::Name;
use nodeweir_objects as objects;
use tracing::warn;

use super::convert::{Problems, created};
use super::pods::selector;
use super::request::call;
use crate::options::parse_range;
use crate::runtime::{Backoff, retry};

/// Whether the namespace of a deleted policy is terminating or gone. It asks until the API server answers, since our
/// watch of namespaces may lag behind that of policies.
pub async fn is_terminating(client: kube::Client, policy: &Name) -> bool {
    let namespaces = kube::Api::<objects::Namespace>::all(client);
    let report =
        |problem: &str| warn!(%policy, "a deleted policy stays in force until its namespace can be read: {problem}");
    let found = retry(Backoff::of_api_server(), || call(namespaces.get_opt(policy.namespace())), report).await;
    found.is_none_or(|it| it.metadata.deletion_timestamp.is_some())
}

/// A policy with an unknown mode is enforced.
pub fn mode(object: &impl ResourceExt, problems: &mut Problems) -> Mode {
    let Some(text) = object.annotations().get(objects::MODE) else { return Mode::Enforce };
    let mode = Mode::ALL.into_iter().find(|mode| mode.name() == text);
    problems.check(objects::MODE, mode.ok_or_else(|| "it is neither audit nor enforce".into())).unwrap_or_default()
}

/// What the annotation that asks for an audit does on a NetworkPolicy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AuditAnnotation {
    Obeyed,
    Ignored,
}

pub fn policy(object: objects::NetworkPolicy, audit: AuditAnnotation, problems: &mut Problems) -> Option<Policy> {
    let mut mode = mode(&object, problems);
    if mode == Mode::Audit && audit == AuditAnnotation::Ignored {
        let problem = format!(
            "{}: audit needs --allow-network-policy-audit (the chart's networkPolicy.allowAudit), so the \
             policy is enforced",
            objects::MODE
        );
        problems.0.push(problem);
        mode = Mode::Enforce;
    }
    let created = created(&object);
    let namespace = object.metadata.namespace?;
    let spec = object.spec;
    let types = spec.policy_types.unwrap_or_default();
    let has_egress_rules = spec.egress.as_ref().is_some_and(|rules| !rules.is_empty());
    let has_type = |name: &str| types.iter().any(|it| it == name);
    let isolates_ingress = types.is_empty() || has_type("Ingress");
    let isolates_egress = if types.is_empty() { has_egress_rules } else { has_type("Egress") };

    let mut convert = |rules: Option<Vec<objects::PolicyRule>>| -> Vec<_> {
        rules.unwrap_or_default().into_iter().map(|it| rule(it, &namespace, problems)).collect()
    };
    let ingress = isolates_ingress.then(|| convert(spec.ingress));
    let egress = isolates_egress.then(|| convert(spec.egress));
    let Some(pods) = selector(spec.pod_selector, problems) else {
        // We cannot tell which pods it is for, so it isolates all in its namespace and allows nothing.
        let rules = [isolates_ingress.then(Vec::new), isolates_egress.then(Vec::new)];
        return Some(Policy { created, mode, pods: Selector::default(), rules });
    };
    Some(Policy { created, mode, pods, rules: [ingress, egress] })
}

fn rule(
    objects::PolicyRule { peers, ports }: objects::PolicyRule,
    namespace: &str,
    problems: &mut Problems,
) -> NetworkPolicyRule {
    let peers = peers.filter(|list| !list.is_empty());
    let ports = ports.filter(|list| !list.is_empty());
    NetworkPolicyRule {
        peers: peers.map(|list| list.into_iter().filter_map(|it| peer(it, namespace, problems)).collect()),
        ports: ports.map(|list| list.into_iter().filter_map(|it| port(it, problems)).collect()),
    }
}

fn peer(peer: objects::PolicyPeer, namespace: &str, problems: &mut Problems) -> Option<Peer> {
    match (peer.ip_block, peer.namespace_selector, peer.pod_selector) {
        (Some(block), ..) => {
            let mut range = |text: &String| problems.check("ipBlock", parse_range(text));
            let except = block.except.iter().flatten().map(&mut range).collect::<Option<_>>()?;
            Some(Peer::Block { range: range(&block.cidr)?, except })
        }
        (None, Some(namespaces), pods) => Some(Peer::Pods(PodPeer::Anywhere {
            namespaces: selector(namespaces, problems)?,
            pods: selector(pods.unwrap_or_default(), problems)?,
        })),
        (None, None, Some(pods)) => {
            Some(Peer::Pods(PodPeer::Neighbours { namespace: namespace.into(), pods: selector(pods, problems)? }))
        }
        (None, None, None) => problems.check("peers", Err("a peer has no field that this version knows".into())),
    }
}

fn port(port: objects::PolicyPort, problems: &mut Problems) -> Option<Port> {
    use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString::{Int, String};
    let protocol = problems.check("ports", port.protocol.as_deref().unwrap_or("TCP").parse())?;
    Some(match port.port {
        None => Port::Range { protocol, first: 0, last: u16::MAX },
        Some(String(name)) => Port::Named { protocol, name: name.into() },
        Some(Int(first)) => {
            let last = port.end_port.unwrap_or(first.into());
            Port::Range {
                protocol,
                first: problems.port("ports", Some(first.into()))?,
                last: problems.port("endPort", Some(last))?,
            }
        }
    })
}
