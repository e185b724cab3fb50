//! `healthCheckNodePort`: tells a load balancer whether this node has endpoints.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use nodeweir_model::firewall::{Hook, JumpPosition, Opening, OpeningChain};
use nodeweir_model::services::{HealthCheck, Name};
use nodeweir_model::{Family, Protocol};
use serde_json::json;
use tokio::sync::watch;

use super::listeners::Listeners;
use super::view::ClusterView;
use crate::runtime::fair_limit::FairLimit;
use crate::runtime::firewall::ProbedOpening;
use crate::runtime::proxy_health::ProxyHealth;
use crate::runtime::{Firewall, http, net};

pub const OPENINGS: OpeningChain =
    OpeningChain { name: "NODEWEIR-HEALTH-CHECKS", hook: Hook::Input, place: JumpPosition::First };

/// Over all Services.
const MAX_CONNECTIONS: usize = 512;

/// A Service and its number of ready endpoints on this node.
type Answer = (Name, usize);

pub struct HealthChecks {
    health: ProxyHealth,
    firewall: Firewall,
    checks: BTreeMap<Name, Vec<HealthCheck>>,
    /// `None` before the first update.
    addresses: Option<Vec<IpAddr>>,
    listeners: Listeners<SocketAddr, Answer>,
    limit: FairLimit<IpAddr>,
}

impl HealthChecks {
    pub fn new(health: ProxyHealth, firewall: Firewall) -> Self {
        let listeners = Listeners::new();
        let limit = FairLimit::new(MAX_CONNECTIONS);
        Self { health, firewall, checks: BTreeMap::new(), addresses: None, listeners, limit }
    }

    pub fn update(&mut self, changes: Vec<(Name, Vec<HealthCheck>)>, families: &[Family], view: &ClusterView) {
        let addresses: Vec<_> = families.iter().flat_map(|&family| Self::addresses(family, view)).collect();
        if changes.is_empty() && self.addresses.as_ref() == Some(&addresses) {
            return;
        }
        let addresses = self.addresses.insert(addresses);
        self.checks.extend(changes);
        self.checks.retain(|_, checks| !checks.is_empty());
        let mut families_by_port = BTreeMap::<u16, BTreeSet<Family>>::new();
        for check in self.checks.values().flatten() {
            families_by_port.entry(check.port).or_default().insert(check.family);
        }
        self.firewall
            .open(OPENINGS, families_by_port.into_iter().map(|(port, families)| opening(port, families)).collect());

        let mut wanted = HashMap::new();
        for (service, checks) in &self.checks {
            for check in checks {
                let addresses = addresses.iter().filter(|&&ip| check.family.has(ip));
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
                .set(address, answer, |answer| serve(self.health.clone(), self.limit.clone(), address, answer));
        }
    }

    fn addresses(family: Family, view: &ClusterView) -> Vec<IpAddr> {
        if view.settings(family).node_port_ranges.contains(&family.everything()) {
            return vec![family.unspecified()];
        }
        let on_links = view.planner.node().node_port_addresses.iter().copied().filter(|&ip| family.has(ip));
        on_links.chain(view.options.node_port_addresses.localhost(family)).collect()
    }
}

fn opening(port: u16, families: BTreeSet<Family>) -> ProbedOpening {
    ProbedOpening::new(Opening::Port(Protocol::Tcp, port), "load balancers' health checks", move |node| {
        Ok(families.contains(&node.family).then(|| node.inbound_to_node(Protocol::Tcp, port)))
    })
}

async fn serve(health: ProxyHealth, limit: FairLimit<IpAddr>, address: SocketAddr, answer: watch::Receiver<Answer>) {
    let purpose = format!("health checks of Service {}", answer.borrow().0);
    let listener = net::bind_when_free(&purpose, address, net::listen, || ()).await;
    let respond = move |_| {
        let (service, count) = answer.borrow().clone();
        let healthy = health.liveness().healthy;
        let body = json!({
            "service": { "namespace": service.namespace(), "name": service.name() },
            "localEndpoints": count,
            "serviceProxyHealthy": healthy,
        });
        let mut response = http::json(http::status(count > 0 && healthy), &body);
        response.headers_mut().insert("x-load-balancing-endpoint-weight", count.into());
        std::future::ready(response)
    };
    http::serve(listener, limit, respond).await;
}
