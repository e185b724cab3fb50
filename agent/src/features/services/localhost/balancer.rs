//! Chooses endpoints as the kernel does for other clients.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeweir_model::services::PortPlan;
use tokio::sync::watch;

/// Bounds the affinity records, since a local client can use any source address in 127.0.0.0/8.
const MAX_CLIENTS: usize = 1024;

pub fn endpoints(plan: &PortPlan) -> &[SocketAddr] {
    plan.endpoints(plan.external_policy)
}

pub struct Balancer {
    plan: watch::Receiver<Arc<PortPlan>>,
    /// Each client's endpoint, and when that affinity expires.
    affinity: HashMap<IpAddr, (SocketAddr, Instant)>,
}

impl Balancer {
    pub fn new(plan: watch::Receiver<Arc<PortPlan>>) -> Self {
        Self { plan, affinity: HashMap::new() }
    }

    pub fn choose(&mut self, client: IpAddr) -> Option<SocketAddr> {
        let (plan, now) = (self.plan.borrow(), Instant::now());
        let Some(seconds) = plan.affinity_seconds else { return fastrand::choice(endpoints(&plan)).copied() };
        self.affinity.retain(|_, (endpoint, until)| *until > now && endpoints(&plan).binary_search(endpoint).is_ok());
        let known = self.affinity.get(&client).map(|&(endpoint, _)| endpoint);
        let endpoint = known.or_else(|| fastrand::choice(endpoints(&plan)).copied())?;
        if known.is_some() || self.affinity.len() < MAX_CLIENTS {
            self.affinity.insert(client, (endpoint, now + Duration::from_secs(seconds.into())));
        }
        Some(endpoint)
    }

    /// Whether a UDP session may stay with `endpoint`.
    pub fn serves(&self, endpoint: SocketAddr) -> bool {
        self.plan.borrow().selection.serving.binary_search(&endpoint).is_ok()
    }
}
