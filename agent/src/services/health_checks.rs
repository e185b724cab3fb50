//! `healthCheckNodePort`: tells a load balancer whether this node has endpoints.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nodeweir_model::Family;
use nodeweir_model::services::{HealthCheck, Name};
use serde_json::json;
use tokio::sync::watch;

use super::facts::Facts;
use super::listeners::Listeners;
use crate::agent::Agent;
use crate::net;
use crate::observe::http;
use crate::seats::Seats;

/// Over all Services.
const MAX_CONNECTIONS: usize = 512;

/// A Service and its number of ready endpoints on this node.
type Answer = (Name, usize);

pub struct HealthChecks {
    agent: Arc<Agent>,
    families: Vec<Family>,
    checks: BTreeMap<Name, Vec<HealthCheck>>,
    addresses: Vec<IpAddr>,
    listeners: Listeners<SocketAddr, Answer>,
    seats: Seats<IpAddr>,
}

impl HealthChecks {
    pub fn new(agent: &Arc<Agent>, families: &[Family]) -> Self {
        let listeners = Listeners::new(agent.runtime.clone());
        Self {
            agent: agent.clone(),
            families: families.into(),
            checks: BTreeMap::new(),
            addresses: Vec::new(),
            listeners,
            seats: Seats::new(MAX_CONNECTIONS),
        }
    }

    pub fn update(&mut self, changes: Vec<(Name, Vec<HealthCheck>)>, facts: &Facts) {
        let addresses: Vec<_> = self.families.iter().flat_map(|&family| self.addresses(family, facts)).collect();
        if changes.is_empty() && addresses == self.addresses {
            return;
        }
        self.addresses = addresses;
        self.checks.extend(changes);
        self.checks.retain(|_, checks| !checks.is_empty());

        let mut wanted = HashMap::new();
        for (service, checks) in &self.checks {
            for check in checks {
                let addresses = self.addresses.iter().filter(|&&ip| check.family.has(ip));
                wanted.extend(
                    addresses.map(|&ip| (SocketAddr::new(ip, check.port), (service.clone(), check.local_endpoints))),
                );
            }
        }
        self.listeners
            .keys()
            .into_iter()
            .filter(|key| !wanted.contains_key(key))
            .for_each(|key| self.listeners.stop(key));
        for (address, answer) in wanted {
            self.listeners
                .set(address, answer, |answer| serve(self.agent.clone(), self.seats.clone(), address, answer));
        }
    }

    fn addresses(&self, family: Family, facts: &Facts) -> Vec<IpAddr> {
        let options = &self.agent.options;
        if facts.settings(options, family).node_port_ranges.contains(&family.everything()) {
            return vec![family.unspecified()];
        }
        let on_links = facts.planner.node().node_port_addresses.iter().copied().filter(|&ip| family.has(ip));
        on_links.chain(options.node_port_addresses.localhost(family)).collect()
    }
}

async fn serve(agent: Arc<Agent>, seats: Seats<IpAddr>, address: SocketAddr, answer: watch::Receiver<Answer>) {
    let purpose = format!("health checks of Service {}", answer.borrow().0);
    let listener = net::patiently(&purpose, address, net::listen, || ()).await;
    let respond = move |_: &str| {
        let ((service, count), healthy) = (answer.borrow().clone(), agent.health.report(false).healthy);
        let body = json!({
            "service": { "namespace": service.namespace(), "name": service.name() },
            "localEndpoints": count,
            "serviceProxyHealthy": healthy,
        });
        let mut response = http::json(http::status(count > 0 && healthy), &body);
        response.headers_mut().insert("x-load-balancing-endpoint-weight", count.into());
        response
    };
    http::serve(listener, seats, respond).await;
}
