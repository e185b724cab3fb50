//! NodePorts on loopback, proxied in user space.
//!
//! The kernel could do it only for IPv4, and only with `route_localnet`, which opens the node's
//! loopback services to its neighbours.

mod balancer;
mod port;
mod tcp;
mod udp;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nodeweir_model::services::{PortPlan, ServiceRoute};
use nodeweir_model::{Family, Frontend, PerFamily, Protocol};

use self::balancer::Balancer;
use self::port::Port;
use super::listeners::Listeners;
use super::metrics::ServiceMetrics;
use crate::options::ProxyOptions;
use crate::runtime::fair_limit::FairLimit;

/// The limit for each protocol, which all ports share fairly.
const MAX_SESSIONS: usize = 4096;

pub struct Localhost {
    metrics: Arc<ServiceMetrics>,
    addresses: PerFamily<Option<IpAddr>>,
    listeners: Listeners<Frontend, Arc<PortPlan>>,
    tcp_sessions: FairLimit<SocketAddr>,
    udp_sessions: FairLimit<SocketAddr>,
}

impl Localhost {
    pub fn new(options: &ProxyOptions, families: &[Family], metrics: Arc<ServiceMetrics>) -> Self {
        let mut addresses = PerFamily::default();
        families.iter().for_each(|&family| addresses[family] = options.node_port_addresses.localhost(family));
        let tcp_sessions = FairLimit::new(MAX_SESSIONS);
        let udp_sessions = FairLimit::new(MAX_SESSIONS);
        Self { metrics, addresses, listeners: Listeners::new(), tcp_sessions, udp_sessions }
    }

    pub fn update(&mut self, changes: &[(Frontend, Option<ServiceRoute>)]) {
        for (frontend, route) in changes {
            let Frontend::NodePort { protocol, port, .. } = *frontend else { continue };
            let Some(ip) = self.addresses[frontend.family()] else { continue };
            let sessions = match protocol {
                Protocol::Tcp => &self.tcp_sessions,
                Protocol::Udp => &self.udp_sessions,
                Protocol::Sctp => continue,
            };
            // With no listener the kernel refuses clients, as it does on the other addresses.
            match route.as_ref().filter(|route| !balancer::endpoints(&route.plan).is_empty()) {
                None => self.listeners.stop(*frontend),
                Some(route) => self.listeners.set(*frontend, route.plan.clone(), |plan| {
                    let service = route.plan.service.clone();
                    let address = SocketAddr::new(ip, port);
                    let port =
                        Port { service, protocol, address, sessions: sessions.clone(), metrics: self.metrics.clone() };
                    let balancer = Balancer::new(*frontend, plan);
                    async move {
                        if protocol == Protocol::Tcp {
                            tcp::serve(&port, balancer).await
                        } else {
                            udp::serve(&port, balancer).await
                        }
                    }
                }),
            }
        }
    }
}
