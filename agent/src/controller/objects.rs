//! Services, leases and Nodes, as the allocator sees them.

use std::net::IpAddr;

use kube::ResourceExt;
use nodeweir_model::directory::Labels;
use nodeweir_model::load_balancer::{Applicant, Asked, Holder, Lease, NodeAddresses, Request};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, excerpt};
use nodeweir_objects::custom::LeaseHolder;
use nodeweir_objects::{ADDRESS_POOL, ADDRESSES, AddressLease, SHARE, Service};

use crate::options::parse_ip;
use crate::sources::api::convert::{created, labels};
use crate::sources::api::queries::version;
use crate::sources::api::{Node, load_balancers};

const LONGEST_NAME: usize = 253;

/// `None` for a Service that has nothing to do with load balancers.
pub fn applicant(service: &Service) -> Option<Applicant> {
    let condition = load_balancers::assigned(service);
    if service.spec.kind != "LoadBalancer" && condition.is_none() {
        return None;
    }
    let ingress = service.status.load_balancer.ingress.as_deref().unwrap_or_default();
    let addresses = Vec::from_iter(ingress.iter().filter_map(|entry| parse_ip(&entry.ip).ok()));
    // An entry without an address is a cloud's load balancer.
    let is_ours = load_balancers::is_ours_to_serve(service) && addresses.len() == ingress.len();
    Some(Applicant {
        uid: service.uid()?,
        version: version(service),
        created: created(service),
        labels: labels(service),
        addresses,
        condition,
        request: is_ours.then(|| request(service)),
    })
}

fn annotation<'a>(service: &'a Service, name: &str) -> Option<&'a str> {
    service.annotations().get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
}

fn request(service: &Service) -> Request {
    let spec = &service.spec;
    let family = |name: &String| Family::ALL.into_iter().find(|family| family.name() == name);
    let ports = spec.ports.iter().flatten();
    let pods = spec.selector.iter().flatten().map(|(key, value)| (&**key, &**value));
    Request {
        families: spec.ip_families.iter().flatten().filter_map(family).collect(),
        needs_all_families: spec.ip_family_policy.as_deref() != Some("PreferDualStack"),
        asked: asked(service),
        sharing_key: annotation(service, SHARE).map(Into::into),
        ports: ports
            .filter_map(|it| Some((it.protocol.as_deref().unwrap_or("TCP").parse().ok()?, it.port?.try_into().ok()?)))
            .collect(),
        local_pods: (spec.external_traffic_policy.as_deref() == Some("Local")).then(|| Labels::new(pods)),
    }
}

fn asked(service: &Service) -> Result<Asked, String> {
    let mut asked = Asked::default();
    if let Some(text) = annotation(service, ADDRESSES).or(service.spec.load_balancer_ip.as_deref()) {
        for part in text.split([',', ' ', '\n', '\r', '\t']).filter(|part| !part.is_empty()) {
            let address =
                parse_ip(part).map_err(|_| format!("it asks for {:?}, which is no address", excerpt(part)))?;
            if asked.addresses.iter().any(|&other| Family::of(other).has(address)) {
                return Err(format!("it asks for more than one {} address", Family::of(address)));
            }
            asked.addresses.push(address);
        }
    }
    if let Some(name) = annotation(service, ADDRESS_POOL) {
        if name.len() > LONGEST_NAME || !name.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it)) {
            return Err(format!("it asks for {:?}, which is no name of an AddressPool", excerpt(name)));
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
    let holder = |LeaseHolder { namespace, name, uid, resource_version, terms }| Holder {
        service: Name::new(&namespace, &name),
        uid,
        service_version: resource_version.parse().unwrap_or_default(),
        terms: terms as u32,
    };
    Lease {
        version: version(&object),
        pool: object.spec.pool,
        holders: object.spec.services.into_iter().map(holder).collect(),
    }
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
