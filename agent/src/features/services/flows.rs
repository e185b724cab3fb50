//! Names the Service of each flow that has one.

use nodeweir_kernel::services::causes;
use nodeweir_model::services::Planner;

use crate::declaration::Flow;

pub fn describe(mut flows: Vec<Flow>, planner: &Planner) -> Vec<Flow> {
    let unknown = flows.iter().map(|flow| flow.event).filter(|it| it.cause == Some(causes::UNKNOWN_PORT));
    let owners = planner.owners(&unknown.map(|it| it.addressed_to.ip()).collect());
    for Flow { event, frontend_owner, .. } in &mut flows {
        let owner = match event.cause {
            Some(causes::UNKNOWN_PORT) => owners.get(&event.addressed_to.ip()).copied(),
            // A Service may have got the address since.
            Some(causes::UNALLOCATED_ADDRESS) => None,
            _ => event.frontend().and_then(|at| planner.route_to(at)).map(|(_, route)| &route.plan.service),
        };
        *frontend_owner = owner.cloned();
    }
    flows
}
