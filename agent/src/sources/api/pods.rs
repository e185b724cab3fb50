//! Pods, Namespaces and label selectors to model types.

use std::collections::{HashMap, HashSet};

use kube::ResourceExt;
use nodeweir_model::Protocol;
use nodeweir_model::directory::{Namespace, Pod, Requirement, Selector};
use nodeweir_objects as objects;

use super::convert::{Problems, created, labels};
use crate::options::parse_ip;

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
        node: spec.node_name.unwrap_or_default().into(),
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

pub fn selector(selector: objects::LabelSelector, problems: &mut Problems) -> Option<Selector> {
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
