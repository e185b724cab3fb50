//! Services, leases and Nodes, as the allocator sees them.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use kube::ResourceExt;
use nodeweir_model::directory::Labels;
use nodeweir_model::load_balancer::{Applicant, Asked, Holder, Lease, NodeAddresses, Request};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, excerpt};
use nodeweir_objects::AddressLease;
use nodeweir_objects::custom::LeaseHolder;

use crate::options::parse_ip;
use crate::sources::api::convert::{created, labels};
use crate::sources::api::queries::version;
use crate::sources::api::{Node, load_balancers};

/// Of each three, the first that the Service has counts.
const ADDRESSES: [&str; 3] =
    ["nodeweir.io/addresses", "metallb.io/loadBalancerIPs", "metallb.universe.tf/loadBalancerIPs"];
const POOL: [&str; 3] = ["nodeweir.io/address-pool", "metallb.io/address-pool", "metallb.universe.tf/address-pool"];
const SHARE: [&str; 3] = ["nodeweir.io/share", "metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"];

const LONGEST_NAME: usize = 253;

/// `None` for a Service that has nothing to do with load balancers.
pub fn applicant(service: &Service) -> Option<Applicant> {
    let spec = service.spec.as_ref()?;
    let condition = load_balancers::assigned(service);
    if spec.type_.as_deref() != Some("LoadBalancer") && condition.is_none() {
        return None;
    }
    let ingress = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_deref());
    let ingress = ingress.unwrap_or_default();
    let addresses = Vec::from_iter(ingress.iter().filter_map(|entry| parse_ip(entry.ip.as_deref()?).ok()));
    // An entry without an address is a cloud's load balancer.
    let is_ours = load_balancers::is_ours_to_serve(service) && addresses.len() == ingress.len();
    Some(Applicant {
        uid: service.uid()?,
        version: version(service),
        created: created(service),
        labels: labels(service),
        addresses,
        condition,
        request: is_ours.then(|| request(service, spec)),
    })
}

fn annotation<'a>(service: &'a Service, names: [&'static str; 3]) -> Option<(&'static str, &'a str)> {
    let value = |name| Some((name, service.annotations().get(name)?.trim()));
    names.into_iter().filter_map(value).find(|(_, value)| !value.is_empty())
}

fn request(service: &Service, spec: &ServiceSpec) -> Request {
    let family = |name: &String| Family::ALL.into_iter().find(|family| family.name() == name);
    let ports = spec.ports.iter().flatten();
    let pods = spec.selector.iter().flatten().map(|(key, value)| (&**key, &**value));
    Request {
        families: spec.ip_families.iter().flatten().filter_map(family).collect(),
        needs_all_families: spec.ip_family_policy.as_deref() != Some("PreferDualStack"),
        asked: asked(service, spec),
        sharing_key: annotation(service, SHARE).map(|(_, key)| key.into()),
        ports: ports
            .filter_map(|it| Some((it.protocol.as_deref().unwrap_or("TCP").parse().ok()?, it.port.try_into().ok()?)))
            .collect(),
        local_pods: (spec.external_traffic_policy.as_deref() == Some("Local")).then(|| Labels::new(pods)),
    }
}

fn asked(service: &Service, spec: &ServiceSpec) -> Result<Asked, String> {
    let mut asked = Asked::default();
    let in_spec = spec.load_balancer_ip.as_deref().map(|text| ("spec.loadBalancerIP", text));
    if let Some((field, text)) = annotation(service, ADDRESSES).or(in_spec) {
        for part in text.split([',', ' ', '\n', '\r', '\t']).filter(|part| !part.is_empty()) {
            let address =
                parse_ip(part).map_err(|_| format!("{field} has {:?}, which is no address", excerpt(part)))?;
            if asked.addresses.iter().any(|&other| Family::of(other).has(address)) {
                return Err(format!("{field} has more than one {} address", Family::of(address)));
            }
            asked.addresses.push(address);
        }
    }
    if let Some((field, name)) = annotation(service, POOL) {
        if name.len() > LONGEST_NAME || !name.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it)) {
            return Err(format!("{field} has {:?}, which is no name of an AddressPool", excerpt(name)));
        }
        asked.pool = Some(Name::new("", name));
    }
    Ok(asked)
}

/// A name cannot have colons, nor begin or end with a dash.
pub fn lease_name(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => address.segments().map(|segment| format!("{segment:x}")).join("-"),
    }
}

/// The inverse of [`lease_name`].
pub fn leased_address(name: &str) -> Option<IpAddr> {
    name.replace('-', ":").parse().ok().filter(|&address| lease_name(address) == name)
}

pub fn lease(object: AddressLease) -> Lease {
    let holder = |LeaseHolder { namespace, name, uid, resource_version }| Holder {
        service: Name::new(&namespace, &name),
        uid,
        service_version: resource_version.parse().unwrap_or_default(),
    };
    Lease { version: version(&object), holders: object.spec.services.into_iter().map(holder).collect() }
}

pub fn node_addresses(node: Node) -> NodeAddresses {
    NodeAddresses {
        own: node.addresses,
        pod_ranges: node.peer.pod_ranges,
        subnets: node.peer.on_link.unwrap_or_default(),
    }
}

#[test]
fn each_address_has_one_name_for_its_lease() {
    for (address, name) in [("192.0.2.1", "192.0.2.1"), ("fd00:10::", "fd00-10-0-0-0-0-0-0")] {
        assert_eq!(lease_name(address.parse().unwrap()), name);
        assert_eq!(leased_address(name), address.parse().ok());
    }
    assert_eq!(leased_address("fd00-10--1"), None);
}
