//! Lists and watches one kind, and tracks its resource version. kube's own watcher cannot stream a list.

use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use kube::api::{WatchEvent, WatchParams};
use kube::{Error, Result};
use nodeweir_objects::Object;
use tokio::time::{sleep, timeout};

use super::client::Api;
use super::listing::{Listing, Part};
use super::protobuf::Decoder;

/// The server ends a watch a little sooner.
const LONGEST_WATCH: Duration = Duration::from_mins(5);
/// A watch that takes longer to open is reported as delayed.
const OPENING: Duration = Duration::from_secs(3);
/// How long we wait before we trust a new watch. The server first accepts it, and only then sends 410 Gone.
const FIRST_ERROR_WAIT: Duration = Duration::from_millis(250);

pub enum Event<K> {
    ListBegins,
    InList(K),
    ListEnds,
    /// The server has not accepted the watch yet.
    Delayed,
    /// The watch is open, and works.
    Watching,
    Applied(K),
    Deleted(K),
}

/// Why a watch has ended without an error.
pub enum End {
    HungUp,
    Restarted,
}

pub struct Cursor<K> {
    api: Api,
    selectors: WatchParams,
    decoder: Option<Decoder<K>>,
    /// The oldest resource version that we accept. With one the server answers from its cache; `None` asks for the
    /// latest.
    version: Option<String>,
    listing: Listing,
    listed: bool,
}

impl<K: Object> Cursor<K> {
    pub fn new(api: Api, selectors: WatchParams, decoder: Option<Decoder<K>>) -> Self {
        Self { api, selectors, decoder, version: Some("0".into()), listing: Listing::default(), listed: false }
    }

    /// Lists if need be, and then watches until the server hangs up or the watches are restarted.
    pub async fn advance(&mut self, mut each: impl FnMut(Event<K>)) -> Result<End> {
        let outcome = async {
            if !self.listed {
                self.list(&mut each).await?;
            }
            let restart = self.api.restart_watches.clone();
            tokio::select! {
                outcome = self.watch(&mut each) => outcome.map(|()| End::HungUp),
                () = sleep(LONGEST_WATCH) => Ok(End::HungUp),
                () = restart.notified() => Ok(End::Restarted),
            }
        };
        let outcome = outcome.await;
        // List again if the kind is gone (404), or our version is too old (410) or, after a restore, too new (504).
        if matches!(&outcome, Err(Error::Api(status)) if matches!(status.code, 404 | 410 | 504)) {
            self.version.take_if(|_| !self.listed);
            self.listed = false;
        }
        outcome
    }

    async fn list(&mut self, each: &mut impl FnMut(Event<K>)) -> Result<()> {
        let deliver = |part| match part {
            Part::Beginning => each(Event::ListBegins),
            Part::Object(object) => each(Event::InList(object)),
        };
        let client = if self.decoder.is_some() { &self.api.bulk_client } else { &self.api.client };
        let version =
            self.listing.finish(client, &self.selectors, self.decoder, self.version.as_deref(), deliver).await?;
        self.version = Some(version);
        self.listed = true;
        each(Event::ListEnds);
        Ok(())
    }

    async fn watch(&mut self, each: &mut impl FnMut(Event<K>)) -> Result<()> {
        let api = kube::Api::<K>::all(self.api.client.clone());
        let from = self.version.clone().unwrap_or_default();
        let mut opening = pin!(api.watch(&self.selectors, &from));
        let events = match timeout(OPENING, &mut opening).await {
            Ok(events) => events?,
            Err(_) => {
                each(Event::Delayed);
                opening.await?
            }
        };
        let mut events = pin!(events.peekable());
        let first = timeout(FIRST_ERROR_WAIT, events.as_mut().peek()).await;
        if !matches!(first, Ok(None | Some(Err(_) | Ok(WatchEvent::Error(_))))) {
            each(Event::Watching);
        }
        while let Some(event) = events.try_next().await? {
            let (version, event) = match event {
                WatchEvent::Added(it) | WatchEvent::Modified(it) => {
                    (it.meta().resource_version.clone(), Some(Event::Applied(it)))
                }
                WatchEvent::Deleted(it) => (it.meta().resource_version.clone(), Some(Event::Deleted(it))),
                WatchEvent::Bookmark(bookmark) => (Some(bookmark.metadata.resource_version), None),
                WatchEvent::Error(status) => return Err(Error::Api(status)),
            };
            self.version = version.or(self.version.take());
            event.into_iter().for_each(&mut *each);
        }
        Ok(())
    }
}
