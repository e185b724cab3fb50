//! One localhost NodePort, as its TCP or UDP server sees it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use prometheus_client::metrics::gauge::Gauge;

use crate::features::services::metrics::ServiceMetrics;
use crate::runtime::fair_limit::FairLimit;
use crate::runtime::metrics::by_family;
use crate::runtime::net;

pub struct Port {
    pub service: Name,
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub sessions: FairLimit<SocketAddr>,
    pub metrics: Arc<ServiceMetrics>,
}

impl Port {
    /// Waits until the port is free. The listener counts as open until the second value is dropped.
    pub async fn bind<T>(&self, bind: fn(SocketAddr) -> io::Result<T>) -> (T, Open) {
        let label = by_family(Family::of(self.address.ip()));
        let purpose = format!("the localhost {} NodePort of Service {}", self.protocol, self.service);
        let failed = || _ = self.metrics.listener_failures.get_or_create(&label).inc();
        let socket = net::bind_when_free(&purpose, self.address, bind, failed).await;
        let listeners = self.metrics.listeners.get_or_create_owned(&label);
        listeners.inc();
        (socket, Open(listeners))
    }

    pub fn count_rejection(&self) {
        let [family] = by_family(Family::of(self.address.ip()));
        self.metrics.rejected_sessions.get_or_create(&[family, ("protocol", self.protocol.name())]).inc();
    }
}

pub struct Open(Gauge);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.dec();
    }
}
