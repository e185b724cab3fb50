//! The health port and the metrics port.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use hyper::StatusCode;
use serde_json::json;

use super::Sample;
use super::health::{Condition, FeatureState, Refused};
use super::http::{self, Response};
use crate::agent::Agent;
use crate::net;
use crate::seats::Seats;

/// For each of the two ports.
const MAX_CONNECTIONS: usize = 128;

pub fn serve(agent: &Arc<Agent>) -> Result<()> {
    let own = Arc::downgrade(agent);
    agent.metrics.add_source(move || {
        let ready = |(name, it): (_, FeatureState)| {
            Sample::gauge(
                "feature_ready",
                "Whether the feature's last sync had no problem",
                (it.state == Condition::Ready).into(),
            )
            .by("feature", name)
        };
        let refused = |(kind, it): (_, Refused)| {
            Sample::gauge("refused_objects", "Objects whose rules are refused now", it.count as u64).by("kind", kind)
        };
        let Some(agent) = own.upgrade() else { return Vec::new() };
        agent.health.features().into_iter().map(ready).chain(agent.health.refused().into_iter().map(refused)).collect()
    });
    listen(agent, "health checks", agent.options.health_address, health)?;
    listen(agent, "metrics", agent.options.metrics_address, metrics)
}

fn listen(
    agent: &Arc<Agent>,
    purpose: &'static str,
    address: Option<SocketAddr>,
    answer: fn(&Agent, &str) -> Response,
) -> Result<()> {
    let Some(address) = address else { return Ok(()) };
    let at_once = agent.options.configuration.bind_address_hard_fail.then(|| net::listen_dual(address));
    let at_once = at_once.transpose().with_context(|| format!("cannot listen for {purpose} on {address}"))?;
    let agent = agent.clone();
    tokio::spawn(async move {
        let listener = match at_once {
            Some(listener) => listener,
            None => net::patiently(purpose, address, net::listen_dual, || ()).await,
        };
        http::serve(listener, Seats::new(MAX_CONNECTIONS), move |path| answer(&agent, path)).await;
    });
    Ok(())
}

fn health(agent: &Agent, path: &str) -> Response {
    match path {
        "/healthz" | "/livez" => {
            let report = agent.health.report(path == "/healthz");
            let status = http::status(report.passes());
            agent.metrics.probed(path == "/healthz", status);
            http::json(status, &report)
        }
        "/readyz" => match &agent.health.starting()[..] {
            [] => http::text(StatusCode::OK, "ok"),
            starting => http::text(http::status(false), format!("waiting for {}", starting.join(", "))),
        },
        _ => not_found(),
    }
}

fn metrics(agent: &Agent, path: &str) -> Response {
    const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";
    let ok = StatusCode::OK;
    match path {
        "/metrics" => http::typed(ok, EXPOSITION, agent.metrics.encode()),
        "/metrics/slis" => http::typed(ok, EXPOSITION, ""),
        "/healthz" => http::text(ok, "ok"),
        // Tools read this to learn which rules to expect.
        "/proxyMode" => http::text(ok, "nftables"),
        "/configz" => http::json(ok, &json!({ "kubeproxy.config.k8s.io": agent.options.configuration })),
        "/flagz" => {
            http::text(ok, std::env::args_os().skip(1).map(|flag| format!("{}\n", flag.display())).collect::<String>())
        }
        "/statusz" => {
            http::text(ok, format!("nodeweir {}\nNode: {}\n", env!("CARGO_PKG_VERSION"), agent.options.node_name))
        }
        _ => not_found(),
    }
}

fn not_found() -> Response {
    http::text(StatusCode::NOT_FOUND, "404 page not found\n")
}
