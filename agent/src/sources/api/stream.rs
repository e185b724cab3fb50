//! The request of one watch, and its events.

use std::io;
use std::time::Duration;

use futures_util::{AsyncBufReadExt, AsyncReadExt, Stream};
use kube::api::{ListParams, WatchEvent};
use kube::core::Status;
use kube::{Client, Error, Result};
use nodeweir_objects::Object;

use super::answer::{self, Answer, Detail};
use super::list::{MAX_OBJECT, invalid};
use super::protobuf::{self, Decoder};
use super::selectors::Selectors;

/// As in client-go, a watch lasts between this and twice as long, so that a cluster's watches do not end together.
const SHORTEST_WATCH: Duration = Duration::from_mins(5);

pub struct WatchRequest<'a, K> {
    pub selectors: &'a Selectors,
    /// The events after this resource version are wanted.
    pub version: &'a str,
    pub decoder: Option<Decoder<K>>,
    pub detail: Detail,
    /// The server ends the watch after this.
    pub length: Duration,
}

pub enum StreamItem<K> {
    Applied(K),
    Deleted(K),
    /// A resource version up to which nothing else has happened.
    Bookmark(String),
}

pub fn random_length() -> Duration {
    SHORTEST_WATCH.mul_f64(1.0 + fastrand::f64())
}

impl<K: Object> WatchRequest<'_, K> {
    /// Ends once the server has accepted the watch.
    pub async fn open(self, client: &Client) -> Result<impl Stream<Item = Result<StreamItem<K>>> + use<K>> {
        let Self { selectors, version, decoder, detail, length } = self;
        // kube's request for a watch refuses a length of five minutes or more.
        let parameters = ListParams { resource_version: Some(version.into()), ..ListParams::default() };
        let mut request = selectors.request::<K>(parameters)?;
        let uri = format!("{}&watch=true&allowWatchBookmarks=true&timeoutSeconds={}", request.uri(), length.as_secs());
        *request.uri_mut() = uri.try_into().map_err(|error| Error::HttpError(hyper::http::Error::from(error)))?;
        let answer = answer::send(client, request, decoder, detail).await?;
        Ok(futures_util::stream::try_unfold(answer, |mut answer| async move {
            match next_event(&mut answer).await.map_err(answer::read_error)? {
                Some(Ok(item)) => Ok(Some((item, answer))),
                Some(Err(status)) => Err(Error::Api(status)),
                None => Ok(None),
            }
        }))
    }
}

/// The server may end a watch with an error.
type Event<K> = std::result::Result<StreamItem<K>, Box<Status>>;

async fn next_event<K: Object>(Answer { body, decoder }: &mut Answer<K>) -> io::Result<Option<Event<K>>> {
    let Some(decode) = decoder else {
        let mut line = Vec::new();
        body.take(MAX_OBJECT as u64).read_until(b'\n', &mut line).await?;
        return if line.is_empty() { Ok(None) } else { from_json(&line).map(Some) };
    };
    let Some((kind, object)) = protobuf::read_event(body).await? else { return Ok(None) };
    Ok(Some(match &*kind {
        "ADDED" | "MODIFIED" => Ok(StreamItem::Applied(decode(object)?)),
        "DELETED" => Ok(StreamItem::Deleted(decode(object)?)),
        "BOOKMARK" => {
            let version = decode(object)?.meta_mut().resource_version.take();
            Ok(StreamItem::Bookmark(version.ok_or_else(|| invalid("a bookmark has no resourceVersion"))?))
        }
        "ERROR" => Err(nodeweir_objects::protobuf::status(object)?.boxed()),
        _ => return Err(invalid("the watch has an event of an unknown type")),
    }))
}

fn from_json<K: Object>(line: &[u8]) -> io::Result<Event<K>> {
    Ok(match serde_json::from_slice(line)? {
        WatchEvent::Added(object) | WatchEvent::Modified(object) => Ok(StreamItem::Applied(object)),
        WatchEvent::Deleted(object) => Ok(StreamItem::Deleted(object)),
        WatchEvent::Bookmark(bookmark) => Ok(StreamItem::Bookmark(bookmark.metadata.resource_version)),
        WatchEvent::Error(status) => Err(status),
    })
}
