//! The controller's metrics, and its listener.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use hyper::StatusCode;
use nodeweir_model::Family;
use nodeweir_model::load_balancer::{Cluster, Condition, Usage};

use super::leadership::Leadership;
use super::view::View;
use crate::runtime::fair_limit::FairLimit;
use crate::runtime::metrics::{Metrics, Sample};
use crate::runtime::{http, net};

const MAX_CONNECTIONS: usize = 64;

pub fn serve(address: SocketAddr, view: View, leadership: Leadership) -> Result<()> {
    let listener = net::listen_dual(address).with_context(|| format!("cannot listen on {address}"))?;
    let metrics = Metrics::new();
    metrics.on_scrape(move || {
        let is_working = leadership.leads() && view.is_current();
        let help = "Whether this controller leads, and its watches work";
        let mut all = samples(&view.cluster());
        all.push(Sample::gauge("controller_leading", help, is_working.into()));
        all
    });
    tokio::spawn(http::serve(listener, FairLimit::new(MAX_CONNECTIONS), move |path| {
        std::future::ready(match &*path {
            "/metrics" => http::typed(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics.encode()),
            "/livez" => http::text(StatusCode::OK, "ok"),
            _ => http::text(StatusCode::NOT_FOUND, "not found"),
        })
    }));
    Ok(())
}

fn samples(cluster: &Cluster) -> Vec<Sample> {
    let mut all = Vec::new();
    for (name, pool) in &cluster.pools {
        let is_ready = pool.condition.as_ref().is_some_and(|condition| condition.is_met);
        all.push(
            Sample::gauge("address_pool_ready", "Whether the pool gives out addresses", is_ready.into())
                .by("pool", name.name()),
        );
        for family in Family::ALL.into_iter().filter(|&family| pool.in_force().has_family(family)) {
            let Usage { used, free } = pool.usage[family];
            for (state, count) in [("used", used), ("free", free)] {
                let sample = Sample::gauge("address_pool_addresses", "The pool's addresses", count.unsigned_abs());
                all.push(sample.by("pool", name.name()).by("ip_family", family.name()).by("state", state));
            }
        }
    }
    let floats = |address| cluster.pools.values().any(|pool| pool.floats && pool.in_force().contains(address));
    for address in cluster.leases.keys().filter(|&&address| floats(address)) {
        let sample = Sample::gauge("load_balancer_address", "An address that some node should answer for", 1);
        all.push(sample.by("address", &address.to_string()));
    }
    let unmet = cluster.services.values().filter(|it| matches!(it.condition, Some(Condition { is_met: false, .. })));
    all.push(Sample::gauge(
        "load_balancer_pending_services",
        "Services that lack what they ask for",
        unmet.count() as u64,
    ));
    all
}
