//! The health port and the metrics port.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use hyper::StatusCode;
use prometheus_client::metrics::counter::Counter;
use serde_json::json;
use tokio::sync::Mutex;

use super::fair_limit::FairLimit;
use super::health::Health;
use super::http::{self, Response};
use super::metrics::{By, Metrics};
use super::proxy_health::{ProxyHealth, Report};
use super::{net, threads};
use crate::options::Options;

/// For each of the two ports.
const MAX_CONNECTIONS: usize = 128;
const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Routes {
    options: Arc<Options>,
    health: Health,
    proxy_health: ProxyHealth,
    /// Scrapes take turns, so that a flood of them occupies one thread.
    metrics: Arc<Mutex<Metrics>>,
    healthz_answers: By<1, Counter>,
    livez_answers: By<1, Counter>,
}

impl Routes {
    pub fn new(options: Arc<Options>, health: Health, proxy_health: ProxyHealth, metrics: Metrics) -> Arc<Self> {
        let healthz_answers = metrics.add("kubeproxy_proxy_healthz", "Answers of /healthz");
        let livez_answers = metrics.add("kubeproxy_proxy_livez", "Answers of /livez");
        Arc::new(Self {
            options,
            health,
            proxy_health,
            metrics: Arc::new(metrics.into()),
            healthz_answers,
            livez_answers,
        })
    }

    pub fn serve(self: Arc<Self>) -> Result<()> {
        self.clone().listen("health checks", self.options.proxy.health_address, Self::on_health_port)?;
        self.clone().listen("metrics", self.options.metrics_address, Self::on_metrics_port)
    }

    fn listen<F: Future<Output = Response> + Send + 'static>(
        self: Arc<Self>,
        purpose: &'static str,
        address: Option<SocketAddr>,
        answer: fn(Arc<Self>, String) -> F,
    ) -> Result<()> {
        let Some(address) = address else { return Ok(()) };
        let at_once = self.options.configuration.bind_address_hard_fail.then(|| net::listen_dual(address));
        let at_once = at_once.transpose().with_context(|| format!("cannot listen for {purpose} on {address}"))?;
        tokio::spawn(async move {
            let listener = match at_once {
                Some(listener) => listener,
                None => net::bind_when_free(purpose, address, net::listen_dual, || ()).await,
            };
            http::serve(listener, FairLimit::new(MAX_CONNECTIONS), move |path| answer(self.clone(), path)).await;
        });
        Ok(())
    }

    async fn on_health_port(self: Arc<Self>, path: String) -> Response {
        let probe = |report: Report, answers: &By<1, Counter>| {
            answers.get_or_create(&[("code", if report.passes() { "200" } else { "503" })]).inc();
            http::json(http::status(report.passes()), &report)
        };
        match &*path {
            "/healthz" => probe(self.proxy_health.liveness_and_eligibility(), &self.healthz_answers),
            "/livez" => probe(self.proxy_health.liveness(), &self.livez_answers),
            "/readyz" => match &self.health.starting()[..] {
                [] => http::text(StatusCode::OK, "ok"),
                starting => http::text(StatusCode::SERVICE_UNAVAILABLE, format!("waiting for {}", starting.join(", "))),
            },
            _ => not_found(),
        }
    }

    async fn on_metrics_port(self: Arc<Self>, path: String) -> Response {
        let ok = StatusCode::OK;
        let options = &self.options;
        match &*path {
            "/metrics" => {
                let metrics = self.metrics.clone().lock_owned().await;
                http::typed(ok, EXPOSITION, threads::blocking(move || Ok(metrics.encode())).await.unwrap_or_default())
            }
            "/metrics/slis" => http::typed(ok, EXPOSITION, ""),
            "/healthz" => http::text(ok, "ok"),
            // Tools read this to learn which rules to expect.
            "/proxyMode" => http::text(ok, "nftables"),
            "/configz" => http::json(ok, &json!({ "kubeproxy.config.k8s.io": options.configuration })),
            "/flagz" => http::text(
                ok,
                std::env::args_os().skip(1).map(|flag| format!("{}\n", flag.display())).collect::<String>(),
            ),
            "/statusz" => {
                http::text(ok, format!("nodeweir {}\nNode: {}\n", env!("CARGO_PKG_VERSION"), options.node_name))
            }
            _ => not_found(),
        }
    }
}

fn not_found() -> Response {
    http::text(StatusCode::NOT_FOUND, "404 page not found\n")
}

#[tokio::test]
async fn livez_answers_in_the_middle_of_a_scrape() {
    use std::time::Duration;

    let metrics = Metrics::new();
    let (begin, mut begun) = tokio::sync::mpsc::unbounded_channel();
    metrics.on_scrape(move || {
        let (finish, finished) = std::sync::mpsc::channel();
        begin.send(finish).unwrap();
        finished.recv_timeout(Duration::from_secs(40)).expect("the scrape holds the async thread")
    });
    let options = Options::from_flags("").unwrap().into();
    let routes = Routes::new(options, Health::default(), ProxyHealth::new(Duration::MAX), metrics);
    let scrape = tokio::spawn(routes.clone().on_metrics_port("/metrics".into()));
    let finish = begun.recv().await.unwrap();
    assert_eq!(routes.on_health_port("/livez".into()).await.status(), 200);
    finish.send(Vec::new()).unwrap();
    assert_eq!(scrape.await.unwrap().status(), 200);
}
