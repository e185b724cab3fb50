//! What the agent and the controller both read about load balancers.

use nodeweir_model::bgp::{Attributes, Community, Preference};
use nodeweir_model::directory::Selector;
use nodeweir_model::load_balancer::{Addresses, Condition, Pool, Usage};
use nodeweir_model::{Family, PerFamily, excerpt};
use nodeweir_objects::custom::{AddressCounts, AddressPoolStatus, Announcement};
use nodeweir_objects::{self as objects, LOAD_BALANCER_CLASS, Service};

use super::convert::{Problems, created};
use super::pods::selector;
use super::queries::version;
use super::query::Query;
use crate::options::{parse_ip, parse_range};

/// The type of the condition in which the controller says whether a Service has what it asks for.
pub const ASSIGNED: &str = "nodeweir.io/AddressAssigned";

pub fn pools() -> Query<objects::AddressPool, Pool> {
    Query::new("addresspools", |object, _| Some(pool(object))).custom(Vec::new())
}

/// The pool's status reports what is malformed.
pub fn pool(object: objects::AddressPool) -> Pool {
    let version = version(&object);
    let created = created(&object);
    let objects::AddressPool { metadata, spec, status } = object;
    let mut problems = Problems::default();
    let mut select = |labels| -> Selector { selector(labels, &mut problems).unwrap_or_default() };
    let namespaces = select(spec.namespace_selector);
    let services = select(spec.service_selector);
    let nodes = select(spec.node_selector);
    let addresses = addresses_of(&spec.addresses, &mut problems);
    let attributes = problems.check("communities", attributes(&spec.communities, spec.local_pref));
    let accepted = status.as_ref().map(|status| addresses_of(&status.addresses, &mut Problems::default()));
    let AddressPoolStatus { ipv4, ipv6, conditions, .. } = status.unwrap_or_default();
    let current = conditions.into_iter().find(|condition| condition.observed_generation == metadata.generation);
    let usage = |&AddressCounts { used, free }| Usage { used, free };
    Pool {
        version,
        generation: metadata.generation.unwrap_or_default(),
        created,
        addresses,
        flaw: problems.0.into_iter().next(),
        auto_assign: spec.auto_assign,
        namespaces,
        services,
        nodes,
        floats: spec.announce.contains(&Announcement::L2),
        bgp: attributes.filter(|_| spec.announce.contains(&Announcement::Bgp)),
        accepted,
        condition: current.map(|it| Condition { is_met: it.status == "True", message: it.message }),
        usage: PerFamily::from_fn(|family| usage(if family == Family::V4 { &ipv4 } else { &ipv6 })),
    }
}

/// A route must not go out without a community, which may be what keeps it from the internet.
fn attributes(communities: &[String], local_pref: Option<i64>) -> Result<Attributes, String> {
    if communities.len() > Community::LIMIT {
        return Err(format!("there are more than {}", Community::LIMIT));
    }
    Ok(Attributes {
        communities: communities.iter().map(|text| text.parse()).collect::<Result<_, _>>()?,
        local_pref: local_pref.map(|number| number.clamp(0, u32::MAX.into()) as u32),
        preference: Preference::Usual,
    })
}

fn addresses_of(entries: &[String], problems: &mut Problems) -> Addresses {
    let mut addresses = Addresses::default();
    for entry in entries {
        let mut add = || {
            if entry.contains('/') {
                return parse_range(entry).map(|net| addresses.add_net(net));
            }
            let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
            addresses
                .add_range(parse_ip(first)?, parse_ip(last)?)
                .map_err(|cause| format!("{:?} {cause}", excerpt(entry)))
        };
        problems.check("addresses", add());
    }
    addresses
}

/// Whether it is of type LoadBalancer, and of our class or of none.
pub fn is_ours_to_serve(service: &Service) -> bool {
    let class = service.spec.load_balancer_class.as_deref();
    service.spec.kind == "LoadBalancer" && class.is_none_or(|class| class == LOAD_BALANCER_CLASS)
}

pub fn assigned(service: &Service) -> Option<Condition> {
    let found = service.status.conditions.iter().flatten().find(|condition| condition.kind == ASSIGNED)?;
    Some(Condition { is_met: found.status == "True", message: found.message.clone() })
}
