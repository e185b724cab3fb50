//! Services that the table cannot take.

use std::collections::BTreeMap;

use nodeweir_model::Frontend;
use nodeweir_model::services::{Name, Policy, Route};

use crate::Error;

pub const MAX_FRONTENDS: usize = 1_000_000;
const MAX_ENDPOINTS: usize = 50_000;
/// Each is two rules, which a new connection walks.
const MAX_STICKY_ENDPOINTS: usize = 5000;

/// The Service keeps the rules that it had, if any.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub service: Name,
    pub cause: String,
}

pub fn beyond_limits(route: &Route) -> Option<String> {
    let count = route.plan.endpoints(Policy::Cluster).len();
    let (most, kind) = if route.plan.affinity_seconds.is_some() {
        (MAX_STICKY_ENDPOINTS, " with affinity")
    } else {
        (MAX_ENDPOINTS, "")
    };
    (count > most).then(|| format!("port {} has {count} endpoints, and the limit{kind} is {most}", route.plan.port))
}

type Routes<'a> = Vec<(Frontend, &'a Route)>;

/// Finds by halving the Services whose routes fail `check` on their own.
pub fn culprits<'a>(
    routes: impl Iterator<Item = (Frontend, &'a Route)>,
    check: impl Fn(Routes<'a>) -> Result<(), Error>,
) -> Vec<Refusal> {
    let mut services = BTreeMap::<_, Routes>::new();
    routes.for_each(|(frontend, route)| services.entry(&route.plan.service).or_default().push((frontend, route)));
    let services: Vec<_> = services.into_iter().collect();
    // If the kernel refuses an empty table, no Service is to blame.
    let (mut suspects, mut refusals) = (Vec::from_iter(check(Vec::new()).is_ok().then_some(&services[..])), Vec::new());
    while let Some(some) = suspects.pop() {
        match (check(some.iter().flat_map(|(_, routes)| routes).copied().collect()), some) {
            (Ok(()), _) | (_, []) => {}
            (Err(error), [(service, _)]) => {
                refusals.push(Refusal { service: (*service).clone(), cause: error.to_string() })
            }
            (Err(_), _) => suspects.extend(<[_; 2]>::from(some.split_at(some.len() / 2))),
        }
    }
    refusals
}
