//! Pods, Namespaces and NetworkPolicies. What is malformed in a policy allows nothing.

pub mod cluster;

use std::collections::{HashMap, HashSet};

use kube::ResourceExt;
use nodeweir_model::policy::{Mode, Namespace, Peer, Pod, PodPeer, Policy, Port, Requirement, Rule, Selector};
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
    let named = |port: objects::Port| {
        Some((port.name.as_deref()?.into(), problems.protocol(&port)?, problems.port("ports", port.container_port)?))
    };
    let mut named_ports: Vec<(Box<str>, _, _)> =
        containers.flat_map(|it| it.ports).flatten().filter_map(named).collect();
    let mut seen = HashSet::new();
    named_ports.retain(|port| seen.insert(port.clone()));
    let mut uses = HashMap::new();
    named_ports
        .retain(|(name, ..)| *uses.entry(name.clone()).and_modify(|it| *it += 1).or_insert(1) <= MAX_PORTS_OF_A_NAME);
    if let Some((name, _)) = uses.iter().find(|(_, uses)| **uses > MAX_PORTS_OF_A_NAME) {
        problems.0.push(format!("ports: only the first {MAX_PORTS_OF_A_NAME} that are named {name:?} count"));
    }
    let addresses = status.pod_ips.into_iter().flatten().map(|entry| entry.ip);
    Some(Pod {
        uid: mirrored.or(metadata.uid).unwrap_or_default().into(),
        created,
        is_local: spec.node_name.as_deref() == Some(own_node),
        addresses: problems.each("podIPs", addresses, parse_ip).into(),
        labels,
        named_ports: named_ports.into(),
    })
}

/// Whatever else the annotation says, the policy is enforced.
fn mode(object: &impl ResourceExt, problems: &mut Problems) -> Mode {
    let Some(text) = object.annotations().get(objects::MODE) else { return Mode::Enforce };
    let mode = Mode::ALL.into_iter().find(|mode| mode.name() == text);
    problems.check(objects::MODE, mode.ok_or_else(|| "it is neither audit nor enforce".into())).unwrap_or_default()
}

pub fn policy(object: objects::NetworkPolicy, allows_audit: bool, problems: &mut Problems) -> Option<Policy> {
    let mut mode = mode(&object, problems);
    if mode == Mode::Audit && !allows_audit {
        problems
            .0
            .push(format!("{}: audit needs --allow-network-policy-audit, so the policy is enforced", objects::MODE));
        mode = Mode::Enforce;
    }
    let created = created(&object);
    let namespace = object.metadata.namespace?;
    let spec = object.spec;
    let types = spec.policy_types.unwrap_or_default();
    let has_egress = spec.egress.as_ref().is_some_and(|rules| !rules.is_empty());
    let rules =
        [("Ingress", true, spec.ingress), ("Egress", has_egress, spec.egress)].map(|(name, by_default, rules)| {
            let applies = if types.is_empty() { by_default } else { types.iter().any(|it| it == name) };
            applies.then(|| rules.into_iter().flatten().map(|it| rule(it, &namespace, problems)).collect())
        });
    Some(match selector(spec.pod_selector, problems) {
        Some(pods) => Policy { created, mode, pods, rules },
        None => {
            Policy { created, mode, pods: Selector::default(), rules: rules.map(|rules| rules.map(|_| Vec::new())) }
        }
    })
}

fn rule(objects::PolicyRule { peers, ports }: objects::PolicyRule, namespace: &str, problems: &mut Problems) -> Rule {
    let peers = peers.filter(|list| !list.is_empty());
    let ports = ports.filter(|list| !list.is_empty());
    Rule {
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
    let equal = |(key, value): (String, String)| {
        Some(Requirement { key: key.into(), values: vec![value.into()], wanted: true })
    };
    let expression = |objects::Expression { key, operator, values }| {
        let values: Vec<_> = values.into_iter().flatten().map(String::into_boxed_str).collect();
        let wanted = match (&*operator, values.is_empty()) {
            ("In", false) | ("Exists", true) => Ok(true),
            ("NotIn", false) | ("DoesNotExist", true) => Ok(false),
            _ => Err(format!("operator {operator:?} with {} values is not valid", values.len())),
        };
        Some(Requirement { key: key.into(), values, wanted: problems.check("matchExpressions", wanted)? })
    };
    let labels = selector.match_labels.into_iter().flatten().map(equal);
    labels.chain(selector.match_expressions.into_iter().flatten().map(expression)).collect::<Option<_>>().map(Selector)
}

#[cfg(test)]
mod tests;
