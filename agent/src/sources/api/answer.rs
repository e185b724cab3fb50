//! Sends the request of a list or a watch, and hands over the answer's body as it arrives.

use std::io::{self, ErrorKind};

use futures_util::{AsyncBufRead, TryStreamExt};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use kube::client::Body;
use kube::core::Status;
use kube::{Client, Error, Result};

use super::list;
use super::protobuf::{self, Decoder};

/// How much of each object the server sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Whole,
    Metadata,
}

pub struct Answer<K> {
    pub body: Box<dyn AsyncBufRead + Send + Unpin>,
    /// `None` if the body is in JSON.
    pub decoder: Option<Decoder<K>>,
}

/// With a `decoder` it asks for protobuf. `detail` counts only then, and only for a watch.
pub async fn send<K>(
    client: &Client,
    mut request: Request<Vec<u8>>,
    decoder: Option<Decoder<K>>,
    detail: Detail,
) -> Result<Answer<K>> {
    if decoder.is_some() {
        let accepted = match detail {
            Detail::Whole => "application/vnd.kubernetes.protobuf,application/json",
            Detail::Metadata => {
                "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
            }
        };
        request.headers_mut().insert(ACCEPT, HeaderValue::from_static(accepted));
    }
    let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
    let body = Box::new(body.into_data_stream().map_err(io::Error::other).into_async_read());
    let media_type = head.headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    let decoder = decoder.filter(|_| media_type.starts_with(protobuf::MEDIA_TYPE.as_bytes()));
    if head.status.is_success() {
        return Ok(Answer { body, decoder });
    }
    let status = if decoder.is_some() { protobuf::read_status(body).await } else { list::read_status(body).await };
    let status = status.unwrap_or_else(|_| Status::failure(head.status.canonical_reason().unwrap_or_default(), ""));
    Err(Error::Api(status.with_code(head.status.as_u16()).boxed()))
}

/// [`Error::ReadEvents`] stands for an answer that is cut short.
pub fn read_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidData => Error::Service(error.into()),
        _ => Error::ReadEvents(error),
    }
}
