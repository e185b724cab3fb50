//! The connection to the API server, which must notice within seconds that the other end has gone silent.

use std::time::Duration;

use anyhow::Result;
use hyper::header::{AUTHORIZATION, HeaderValue, RETRY_AFTER, USER_AGENT};
use hyper::{Request, Response};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use rustls::ClientConfig;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_http::decompression::DecompressionLayer;

use super::proxy::Proxy;

const PING_PERIOD: Duration = Duration::from_secs(3);
/// For a connection to open, and for the answer to a ping.
const TIMEOUT: Duration = Duration::from_secs(4);
/// A little over the API server's own limit on a request.
const LONGEST_SILENCE: Duration = Duration::from_secs(70);
const OUR_USER_AGENT: &str = concat!("nodeweir/", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConnectionMode {
    /// All requests share one HTTP/2 connection, whose pings cost the server far less than short watches would. The
    /// server compresses long answers.
    Shared,
    /// Each request has an HTTP/1 connection, over which a long answer costs the server a quarter less. Nothing is
    /// compressed.
    OnePerRequest,
}

pub fn client(
    mut config: kube::Config,
    tls: ClientConfig,
    proxy: Option<Proxy>,
    mode: ConnectionMode,
) -> Result<kube::Client> {
    let is_shared = mode == ConnectionMode::Shared;
    let tcp = tcp_connector();
    let dial = tower::service_fn(move |server| {
        let tcp = tcp.clone();
        let proxy = proxy.clone();
        async move {
            match proxy {
                Some(proxy) => proxy.connect(tcp, server).await,
                None => Ok(tcp.oneshot(server).await?),
            }
        }
    });
    let mut tls = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let mut connector = TimeoutConnector::new(match mode {
        ConnectionMode::Shared => tls.enable_all_versions().wrap_connector(dial),
        ConnectionMode::OnePerRequest => tls.enable_http1().wrap_connector(dial),
    });
    connector.set_connect_timeout(Some(TIMEOUT));
    connector.set_read_timeout((!is_shared).then_some(LONGEST_SILENCE));
    let connections = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_PERIOD)
        .http2_keep_alive_timeout(TIMEOUT)
        .http2_keep_alive_while_idle(true)
        .http2_initial_stream_window_size(512 << 10)
        .http1_max_buf_size(128 << 10)
        // Open watches do not count as use, so each new one would get a connection of its own.
        .pool_idle_timeout(None)
        .pool_max_idle_per_host(if is_shared { usize::MAX } else { 0 })
        .build(connector);

    // We read the token file ourselves, since kube would go on with a replaced token for a minute.
    let token_file = if config.auth_info.token.is_none() { config.auth_info.token_file.take() } else { None };
    let identify = move |mut request: Request<Body>| {
        if let Some(value) = token_file.as_deref().and_then(bearer_token) {
            request.headers_mut().insert(AUTHORIZATION, value);
        }
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(OUR_USER_AGENT));
        request
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(is_shared))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_request(identify)
        .and_then(obey_retry_after)
        .map_err(BoxError::from)
        .service(connections);
    Ok(kube::Client::new(service, config.default_namespace))
}

fn tcp_connector() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // HTTP/1 has no pings.
    tcp.set_keepalive(Some(PING_PERIOD));
    tcp.set_keepalive_interval(Some(TIMEOUT / 4));
    tcp.set_keepalive_retries(Some(4));
    tcp
}

fn bearer_token(path: &str) -> Option<HeaderValue> {
    let token = std::fs::read_to_string(path).ok()?;
    let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim())).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// Delays a response by its `Retry-After`, and so delays the retry. Callers never see the response's headers.
async fn obey_retry_after<B>(response: Response<B>) -> Result<Response<B>, BoxError> {
    if let Some(header) = response.headers().get(RETRY_AFTER)
        && let Ok(text) = header.to_str()
        && let Ok(seconds) = text.parse::<u64>()
    {
        tokio::time::sleep(Duration::from_secs(seconds.min(60))).await;
    }
    Ok(response)
}
