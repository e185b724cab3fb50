//! Says with which address and through which node a pod's connection leaves, for `explain` and `flows`.

use std::net::IpAddr;

use anyhow::Result;
use nodeweir_kernel::egress::causes;
use nodeweir_model::Family;
use nodeweir_model::egress::{Fate, Selection};

use super::keeper::Keeper;
use super::report::AddressRow;
use crate::declaration::explanation::Journey;
use crate::declaration::{Departure, Flow};

#[derive(serde::Serialize)]
struct EndpointDetails<'a> {
    egress: &'a Departure,
}

/// `None` if the connection goes its usual way. The second part says why it cannot leave.
fn departure(
    keeper: &Keeper,
    client: IpAddr,
    addressed_to: IpAddr,
    server: IpAddr,
) -> Option<(Departure, Option<String>)> {
    let fate = keeper.writer.plan.as_ref()?.fate(client, addressed_to, server).filter(|_| !keeper.own.has(server))?;
    let object = Selection::of(&keeper.residents.at(client)?.subject, &keeper.cluster.ranking).decider(server)?;
    let name = object.name.clone();
    let stopped = |problem| (Departure { name: name.clone(), address: None, gateway: None }, Some(problem));
    Some(match fate {
        Fate::LeavesAs(address) => {
            let AddressRow { gateway, problem, .. } = AddressRow::of(keeper, object, address);
            (Departure { name, address: Some(address), gateway }, problem)
        }
        Fate::NoAddress => {
            stopped(object.flaw.clone().unwrap_or_else(|| format!("it has no {} address", Family::of(client))))
        }
        Fate::Unplaced => stopped(causes::UNPLACED.description.into()),
    })
}

pub fn step(keeper: &Keeper, Journey { question, frontends, .. }: &mut Journey) -> Result<()> {
    for frontend in frontends {
        let addressed_to = frontend.address.ip();
        let Some(client) = question.client(Family::of(addressed_to)) else { continue };
        for endpoint in frontend.chosen_mut() {
            let Some((egress, problem)) = departure(keeper, client, addressed_to, endpoint.address.ip()) else {
                continue;
            };
            endpoint.fixed_source = egress.address;
            endpoint.details.add(&EndpointDetails { egress: &egress });
            let Some(problem) = problem else {
                endpoint.add_row("egress address", egress.to_string());
                continue;
            };
            let denial = format!("EgressAddress {} drops it: {problem}", egress.name);
            endpoint.is_dropped = true;
            endpoint.add_row("egress address", denial.clone());
            endpoint.text.denials.push(denial);
        }
    }
    Ok(())
}

pub fn describe(mut flows: Vec<Flow>, keeper: &Keeper) -> Vec<Flow> {
    for Flow { event, egress, .. } in &mut flows {
        let here = departure(keeper, event.client.ip(), event.addressed_to.ip(), event.server.ip());
        *egress = here.map(|(departure, _)| departure);
    }
    flows
}
