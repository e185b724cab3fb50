//! Pods, Namespaces and NetworkPolicies. What is malformed in a policy allows nothing.

pub mod cluster;

use std::collections::{HashMap, HashSet};

use kube::ResourceExt;
use nodeweir_model::Protocol;
use nodeweir_model::directory::{Namespace, Pod, Requirement, Selector};
use nodeweir_model::policy::{Mode, NetworkPolicyRule, Peer, PodPeer, Policy, Port};
use nodeweir_objects as objects;

use super::convert::{Problems, created, labels};
use crate::options::{parse_ip, parse_range};

/// Containers may repeat a port's name. Without a bound, one pod could swell the sets of other tenants' policies.
const MAX_PORTS_OF_A_NAME: usize = 16;

pub fn namespace(object: objects::Namespace, _: &mut Problems) -> Option<Namespace> {
    let uid = object.uid().unwrap_or_default().into();
    Some(Namespace { uid, labels: labels(&object), terminating: object.metadata.deletion_timestamp.is_some() })
}

pub fn pod(object: objects::Pod, own_node: &str, problems: &mut Problems) -> Option<Pod> {
    let created = created(&object);
    let labels = labels(&object);
    let objects::Pod { metadata, spec, status } = object;
    if spec.host_network {
        return None;
    }
    // The runtime knows a static pod by another UID, which the mirror pod has in an annotation.
    let mirrored = metadata.annotations.and_then(|mut known| known.remove(objects::MIRROR));
    let containers = spec.containers.into_iter().flatten().chain(spec.init_containers.into_iter().flatten());
    let named_ports = named_ports(containers, problems);
    let addresses = status.pod_ips.into_iter().flatten().map(|entry| entry.ip);
    Some(Pod {
        uid: mirrored.or(metadata.uid).unwrap_or_default().into(),
        created,
        is_local: spec.node_name.as_deref() == Some(own_node),
        addresses: problems.parse_all("podIPs", addresses, parse_ip).into(),
        labels,
        named_ports: named_ports.into(),
    })
}

fn named_ports(
    containers: impl Iterator<Item = objects::Container>,
    problems: &mut Problems,
) -> Vec<(Box<str>, Protocol, u16)> {
    let mut ports = Vec::new();
    let mut seen = HashSet::new();
    let mut counts: HashMap<Box<str>, usize> = HashMap::new();
    for port in containers.flat_map(|container| container.ports.unwrap_or_default()) {
        let Some(name) = port.name.as_deref().map(Box::<str>::from) else { continue };
        let Some(protocol) = problems.protocol(&port) else { continue };
        let Some(number) = problems.port("ports", port.container_port) else { continue };
        if !seen.insert((name.clone(), protocol, number)) {
            continue;
        }
        let count = counts.entry(name.clone()).or_default();
        *count += 1;
        if *count <= MAX_PORTS_OF_A_NAME {
            ports.push((name, protocol, number));
        }
    }
    if let Some((name, _)) = counts.iter().find(|(_, count)| **count > MAX_PORTS_OF_A_NAME) {
        problems.0.push(format!("ports: only the first {MAX_PORTS_OF_A_NAME} that are named {name:?} count"));
    }
    ports
}

/// A policy with an unknown mode is enforced.
fn mode(object: &impl ResourceExt, problems: &mut Problems) -> Mode {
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
        let problem = format!("{}: audit needs --allow-network-policy-audit, so the policy is enforced", objects::MODE);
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

fn selector(selector: objects::LabelSelector, problems: &mut Problems) -> Option<Selector> {
    let mut requirements = Vec::new();
    for (key, value) in selector.match_labels.unwrap_or_default() {
        requirements.push(Requirement { key: key.into(), values: vec![value.into()], wanted: true });
    }
    for expression in selector.match_expressions.unwrap_or_default() {
        requirements.push(problems.check("matchExpressions", requirement(expression))?);
    }
    Some(Selector(requirements))
}

fn requirement(objects::Expression { key, operator, values }: objects::Expression) -> Result<Requirement, String> {
    let values: Vec<_> = values.into_iter().flatten().map(String::into_boxed_str).collect();
    let wanted = match &*operator {
        "In" if !values.is_empty() => true,
        "NotIn" if !values.is_empty() => false,
        "Exists" if values.is_empty() => true,
        "DoesNotExist" if values.is_empty() => false,
        _ => return Err(format!("operator {operator:?} with {} values is not valid", values.len())),
    };
    Ok(Requirement { key: key.into(), values, wanted })
}

#[cfg(test)]
mod tests;
