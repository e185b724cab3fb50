//! Chooses endpoints as the kernel does for other clients.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeweir_model::Frontend;
use nodeweir_model::services::{HashInput, HashTable, PortPlan, Scheduler};
use tokio::sync::watch;

/// Bounds the affinity records, since a local client can use any source address in 127.0.0.0/8.
const MAX_CLIENTS: usize = 1024;

pub fn endpoints(plan: &PortPlan) -> &[SocketAddr] {
    plan.endpoints(plan.external_policy)
}

pub struct Balancer {
    frontend: Frontend,
    plan: watch::Receiver<Arc<PortPlan>>,
    /// Each client's endpoint, and when that affinity expires.
    affinity: HashMap<IpAddr, (SocketAddr, Instant)>,
    turns: usize,
    /// With the plan that it was made for.
    table: Option<(Arc<PortPlan>, HashTable)>,
}

impl Balancer {
    pub fn new(frontend: Frontend, plan: watch::Receiver<Arc<PortPlan>>) -> Self {
        Self { frontend, plan, affinity: HashMap::new(), turns: 0, table: None }
    }

    pub fn choose(&mut self, client: SocketAddr) -> Option<SocketAddr> {
        let plan = self.plan.borrow().clone();
        let now = Instant::now();
        let Some(seconds) = plan.affinity_seconds else { return self.schedule(&plan, client) };
        self.affinity.retain(|_, (endpoint, until)| *until > now && endpoints(&plan).binary_search(endpoint).is_ok());
        let known = self.affinity.get(&client.ip()).map(|&(endpoint, _)| endpoint);
        let endpoint = known.or_else(|| self.schedule(&plan, client))?;
        if known.is_some() || self.affinity.len() < MAX_CLIENTS {
            self.affinity.insert(client.ip(), (endpoint, now + Duration::from_secs(seconds.into())));
        }
        Some(endpoint)
    }

    fn schedule(&mut self, plan: &Arc<PortPlan>, client: SocketAddr) -> Option<SocketAddr> {
        let endpoints = endpoints(plan);
        if let Some(hash) = plan.scheduler.hash(HashInput { client, frontend: self.frontend }) {
            self.table.take_if(|(made_for, _)| !Arc::ptr_eq(made_for, plan));
            let (_, table) = self.table.get_or_insert_with(|| (plan.clone(), HashTable::of(endpoints)));
            return table.owner_of(hash).map(|owner| endpoints[owner]);
        }
        if plan.scheduler == Scheduler::RoundRobin {
            self.turns = (self.turns + 1).checked_rem(endpoints.len())?;
            return Some(endpoints[self.turns]);
        }
        fastrand::choice(endpoints).copied()
    }

    /// Whether a UDP session may stay with `endpoint`.
    pub fn serves(&self, endpoint: SocketAddr) -> bool {
        self.plan.borrow().selection.serving.binary_search(&endpoint).is_ok()
    }
}
