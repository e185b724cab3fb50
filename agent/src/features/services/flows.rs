//! Names the Service of each flow that has one.

use nodeweir_model::drops::Cause;
use nodeweir_model::services::Planner;

use crate::declaration::Flow;

pub fn describe(mut flows: Vec<Flow>, planner: &Planner) -> Vec<Flow> {
    let unknown = flows.iter().map(|flow| flow.sighting).filter(|it| it.cause == Some(Cause::UnknownPort));
    let owners = planner.owners(&unknown.map(|it| it.addressed_to.ip()).collect());
    for Flow { sighting, service, .. } in &mut flows {
        let owner = match sighting.cause {
            Some(Cause::UnknownPort) => owners.get(&sighting.addressed_to.ip()).copied(),
            // A Service may have got the address since.
            Some(Cause::UnallocatedAddress) => None,
            _ => sighting.frontend().and_then(|at| planner.route_to(at)).map(|(_, route)| &route.plan.service),
        };
        *service = owner.cloned();
    }
    flows
}
