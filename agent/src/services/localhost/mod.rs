//! NodePorts on loopback, proxied in user space.
//!
//! The kernel could do it only for IPv4, and only with `route_localnet`, which opens the node's
//! loopback services to its neighbours.

mod balancer;
mod tcp;
mod udp;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nodeweir_model::services::{PortPlan, Route};
use nodeweir_model::{Family, Frontend, PerFamily, Protocol};
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;

use self::balancer::Balancer;
use super::listeners::Listeners;
use crate::agent::Agent;
use crate::net;
use crate::seats::Seats;

/// For each protocol. The ports share them fairly.
const MAX_SESSIONS: usize = 4096;

pub struct Localhost {
    agent: Arc<Agent>,
    addresses: PerFamily<Option<IpAddr>>,
    listeners: Listeners<Frontend, Arc<PortPlan>>,
    tcp_sessions: Seats<SocketAddr>,
    udp_sessions: Seats<SocketAddr>,
}

impl Localhost {
    pub fn new(agent: &Arc<Agent>, families: &[Family]) -> Self {
        let mut addresses = PerFamily::default();
        families.iter().for_each(|&family| addresses[family] = agent.options.node_port_addresses.localhost(family));
        let [tcp_sessions, udp_sessions] = [(); 2].map(|()| Seats::new(MAX_SESSIONS));
        Self {
            agent: agent.clone(),
            addresses,
            listeners: Listeners::new(agent.runtime.clone()),
            tcp_sessions,
            udp_sessions,
        }
    }

    pub fn update(&mut self, changes: &[(Frontend, Option<Route>)]) {
        for (frontend, route) in changes {
            let (Frontend::NodePort { family, protocol, port }, Some(ip)) =
                (*frontend, self.addresses[frontend.family()])
            else {
                continue;
            };
            let sessions = match protocol {
                Protocol::Tcp => &self.tcp_sessions,
                Protocol::Udp => &self.udp_sessions,
                Protocol::Sctp => continue,
            };
            // With no listener the kernel refuses clients, as it does on the other addresses.
            match route.as_ref().filter(|route| !balancer::endpoints(&route.plan).is_empty()) {
                None => self.listeners.stop(*frontend),
                Some(route) => self.listeners.set(*frontend, route.plan.clone(), |plan| {
                    let port = Port {
                        agent: self.agent.clone(),
                        family,
                        protocol,
                        address: SocketAddr::new(ip, port),
                        sessions: sessions.clone(),
                    };
                    port.serve(plan)
                }),
            }
        }
    }
}

struct Port {
    agent: Arc<Agent>,
    family: Family,
    protocol: Protocol,
    address: SocketAddr,
    sessions: Seats<SocketAddr>,
}

impl Port {
    async fn serve(self, plan: watch::Receiver<Arc<PortPlan>>) {
        let purpose = format!("the localhost {} NodePort of Service {}", self.protocol, plan.borrow().service);
        let failed = || self.agent.metrics.listener_failed(self.family);
        let open = || Open::new(self.agent.metrics.listeners(self.family));
        if self.protocol == Protocol::Tcp {
            let (listener, _open) = (net::patiently(&purpose, self.address, net::listen, failed).await, open());
            tcp::serve(&self, listener, Balancer::new(plan)).await;
        } else {
            let (socket, _open) = (net::patiently(&purpose, self.address, net::bind_udp, failed).await, open());
            udp::serve(&self, socket, Balancer::new(plan)).await;
        }
    }

    fn reject(&self) {
        self.agent.metrics.session_rejected(self.family, self.protocol);
    }
}

/// Counts a listener until its task is aborted.
struct Open(Gauge);

impl Open {
    fn new(listeners: Gauge) -> Self {
        listeners.inc();
        Self(listeners)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.dec();
    }
}
