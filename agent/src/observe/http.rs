//! A small HTTP server for answers that are ready at once.

use std::convert::Infallible;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub type Response = hyper::Response<Full<Bytes>>;

/// Answers by path. Dropping the future closes its connections too.
pub async fn serve(listener: TcpListener, answer: impl Fn(&str) -> Response + Clone + Send + 'static) {
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = crate::net::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        let answer = answer.clone();
        let service = move |request: Request<_>| std::future::ready(Ok::<_, Infallible>(answer(request.uri().path())));
        // The timer ends connections that send no request.
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).title_case_headers(true).half_close(true);
        connections.spawn(server.serve_connection(TokioIo::new(stream), hyper::service::service_fn(service)));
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
