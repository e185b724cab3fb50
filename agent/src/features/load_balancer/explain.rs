//! Says why a Service is pending. The reason is in its status, which no agent keeps, so this asks the API server.

use std::time::Duration;

use kube::api::ListParams;
use nodeweir_model::load_balancer::Condition;
use nodeweir_model::services::Name;
use nodeweir_objects::Service;
use tokio::time::timeout;

use super::pools::{KnownPools, START_CONTROLLER};
use crate::declaration::explanation::{Journey, Target};
use crate::options::parse_ip;
use crate::sources::api::{Api, load_balancers};

const DEADLINE: Duration = Duration::from_secs(2);

pub async fn add(journey: &mut Journey, pools: &KnownPools, api: &Api) {
    if let Target::Service(name) = &journey.question.target
        && let Some(service) = read(name, api).await.filter(load_balancers::is_ours_to_serve)
        && let Some(last) = journey.frontends.last_mut()
    {
        last.notes.extend(note(&service, pools));
    }
}

/// It lists, since the agent's role lacks the verb `get`.
async fn read(name: &Name, api: &Api) -> Option<Service> {
    let services = kube::Api::<Service>::namespaced_with(api.client.clone(), name.namespace(), &());
    let by_name = ListParams::default().fields(&format!("metadata.name={}", name.name())).match_any();
    timeout(DEADLINE, services.list(&by_name)).await.ok()?.ok()?.items.pop()
}

fn note(service: &Service, pools: &KnownPools) -> Option<String> {
    let ingress = service.status.load_balancer.ingress.as_deref().unwrap_or_default();
    let pools = pools.lock();
    let mut addresses = ingress.iter().filter_map(|entry| parse_ip(&entry.ip).ok());
    let stray = addresses.find(|&address| pools.values().all(|pool| !pool.in_force().contains(address)));
    Some(match (load_balancers::assigned(service), stray) {
        (_, Some(address)) => format!("No AddressPool has {address}, so nodeweir does not announce it."),
        _ if ingress.is_empty() && pools.is_empty() => {
            "The Service is pending, as the cluster has no AddressPool.".into()
        }
        (Some(Condition { is_met: false, message }), _) if ingress.is_empty() => {
            format!("The Service is pending, as {message}.")
        }
        (Some(Condition { is_met: false, message }), _) => format!("The Service lacks what it asks for, as {message}."),
        _ if ingress.is_empty() => {
            format!("The Service is pending, as no controller has looked at it; {START_CONTROLLER}.")
        }
        _ => return None,
    })
}
