//! Finds the Services that the kernel refuses.

use std::collections::BTreeMap;

use nodeweir_model::services::ServiceRoute;
use nodeweir_model::{Frontend, Refusal};

use crate::Error;

type Routes<'a> = Vec<(Frontend, &'a ServiceRoute)>;

/// Bisects the Services to find those whose routes fail `check` on their own.
pub fn find_refused<'a>(
    routes: impl Iterator<Item = (Frontend, &'a ServiceRoute)>,
    check: impl Fn(Routes<'a>) -> Result<(), Error>,
) -> Vec<Refusal> {
    let mut services = BTreeMap::<_, Routes>::new();
    for (frontend, route) in routes {
        services.entry(&route.plan.service).or_default().push((frontend, route));
    }
    let services: Vec<_> = services.into_iter().collect();
    // If the kernel refuses an empty table, no Service is to blame.
    if check(Vec::new()).is_err() {
        return Vec::new();
    }
    let mut suspects = vec![&services[..]];
    let mut refusals = Vec::new();
    while let Some(some) = suspects.pop() {
        match (check(some.iter().flat_map(|(_, routes)| routes).copied().collect()), some) {
            (Ok(()), _) | (_, []) => {}
            (Err(error), [(service, _)]) => {
                refusals.push(Refusal { object: (*service).clone(), cause: error.to_string() })
            }
            (Err(_), _) => suspects.extend(<[_; 2]>::from(some.split_at(some.len() / 2))),
        }
    }
    refusals
}
