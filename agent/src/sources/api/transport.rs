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

use super::proxy::Proxy;

const PING_PERIOD: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(4);
/// A little over the API server's own limit on a request.
const LONGEST_SILENCE: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Connection {
    /// All requests share one HTTP/2 connection, whose pings cost the server far less than short watches would.
    Shared,
    /// Each request has an HTTP/1 connection, over which a long answer costs the server a quarter less.
    OnePerRequest,
}

pub fn client(
    mut config: kube::Config,
    tls: ClientConfig,
    proxy: Option<Proxy>,
    connection: Connection,
) -> Result<kube::Client> {
    let is_shared = connection == Connection::Shared;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // HTTP/1 has no pings.
    tcp.set_keepalive(Some(PING_PERIOD));
    tcp.set_keepalive_interval(Some(PATIENCE / 4));
    tcp.set_keepalive_retries(Some(4));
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
    let mut connector = TimeoutConnector::new(match connection {
        Connection::Shared => tls.enable_all_versions().wrap_connector(dial),
        Connection::OnePerRequest => tls.enable_http1().wrap_connector(dial),
    });
    connector.set_connect_timeout(Some(PATIENCE));
    connector.set_read_timeout((!is_shared).then_some(LONGEST_SILENCE));
    let connections = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_PERIOD)
        .http2_keep_alive_timeout(PATIENCE)
        .http2_keep_alive_while_idle(true)
        .http2_initial_stream_window_size(512 << 10)
        .http1_max_buf_size(128 << 10)
        .pool_max_idle_per_host(if is_shared { usize::MAX } else { 0 })
        .build(connector);

    // Read for each request, since the library would go on with a replaced token for a minute.
    let token_file = config.auth_info.token_file.take_if(|_| config.auth_info.token.is_none());
    let identify = move |mut request: Request<Body>| {
        let token = token_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        if let Some(mut value) = token.and_then(|token| HeaderValue::try_from(format!("Bearer {}", token.trim())).ok())
        {
            value.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, value);
        }
        request
            .headers_mut()
            .insert(USER_AGENT, HeaderValue::from_static(concat!("nodeweir/", env!("CARGO_PKG_VERSION"))));
        request
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_request(identify)
        .and_then(obey_retry_after)
        .map_err(BoxError::from)
        .service(connections);
    Ok(kube::Client::new(service, config.default_namespace))
}

/// Delays a response by its `Retry-After`, and so delays the retry. Callers never see the response's headers.
async fn obey_retry_after<B>(response: Response<B>) -> Result<Response<B>, BoxError> {
    if let Some(seconds) =
        response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u64>().ok())
    {
        tokio::time::sleep(Duration::from_secs(seconds.min(60))).await;
    }
    Ok(response)
}
