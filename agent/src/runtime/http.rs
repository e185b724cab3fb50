//! A small HTTP server for health checks and metrics.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::{JoinSet, yield_now};

use super::fair_limit::FairLimit;
use super::net;

pub type Response = hyper::Response<Full<Bytes>>;

/// The maximum size of the request line and headers.
const MAX_HEAD: usize = 16 * 1024;

/// Answers by path. Dropping the future closes its connections too.
///
/// `limit` is shared out by client address, so a flooding client evicts its own connections and a probe gets in.
pub async fn serve<F: Future<Output = Response> + Send>(
    listener: TcpListener,
    limit: FairLimit<IpAddr>,
    answer: impl Fn(String) -> F + Send + Sync + 'static,
) {
    let mut connections = JoinSet::new();
    let answer = Arc::new(answer);
    loop {
        let (stream, client) = tokio::select! {
            accepted = net::accept(&listener) => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let permit = limit.take(client.ip());
        let answer = answer.clone();
        connections.spawn(async move {
            let permit = &permit;
            let answer = &answer;
            let respond = |request: Request<Incoming>| async move {
                permit.touch();
                // A client that sends many requests at once must not keep the thread.
                yield_now().await;
                Ok::<_, Infallible>(answer(request.uri().path().into()).await)
            };
            // The timer ends connections that send no request.
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).title_case_headers(true).half_close(true).max_buf_size(MAX_HEAD);
            permit.hold(server.serve_connection(TokioIo::new(stream), service_fn(respond))).await;
        });
        // Yield before the next accept, so that an evicted connection can close and this one can be read.
        yield_now().await;
    }
}

pub fn status(healthy: bool) -> StatusCode {
    if healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    typed(status, "text/plain; charset=utf-8", body)
}

pub fn json(status: StatusCode, body: &impl serde::Serialize) -> Response {
    typed(status, "application/json", serde_json::to_vec(body).unwrap_or_default())
}

pub fn typed(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
