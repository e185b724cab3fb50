//! Lists and watches one kind, and tracks its resource version. kube's own watcher cannot stream a list.

use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use kube::api::{WatchEvent, WatchParams};
use kube::{Error, Result};
use nodeweir_objects::Object;
use tokio::time::{sleep, timeout};

use super::client::Api;
use super::listing::{ListItem, Listing};
use super::protobuf::Decoder;

/// The server ends a watch a little sooner.
const LONGEST_WATCH: Duration = Duration::from_mins(5);
/// A watch that takes longer to open is reported as delayed.
const OPENING_DEADLINE: Duration = Duration::from_secs(3);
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
        let outcome = self.list_and_watch(&mut each).await;
        // List again if the kind is gone (404), or our version is too old (410) or, after a restore, too new (504).
        if matches!(&outcome, Err(Error::Api(status)) if matches!(status.code, 404 | 410 | 504)) {
            // If the list itself failed, its version is of no use either.
            if !self.listed {
                self.version = None;
            }
            self.listed = false;
        }
        outcome
    }

    async fn list_and_watch(&mut self, each: &mut impl FnMut(Event<K>)) -> Result<End> {
        if !self.listed {
            self.list(each).await?;
        }
        let restart = self.api.restart_watches.clone();
        tokio::select! {
            outcome = self.watch(each) => outcome.map(|()| End::HungUp),
            () = sleep(LONGEST_WATCH) => Ok(End::HungUp),
            () = restart.notified() => Ok(End::Restarted),
        }
    }

    async fn list(&mut self, each: &mut impl FnMut(Event<K>)) -> Result<()> {
        let deliver = |item| match item {
            ListItem::Beginning => each(Event::ListBegins),
            ListItem::Object(object) => each(Event::InList(object)),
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
        let events = match timeout(OPENING_DEADLINE, &mut opening).await {
            Ok(events) => events?,
            Err(_) => {
                each(Event::Delayed);
                opening.await?
            }
        };
        let mut events = pin!(events.peekable());
        let first = timeout(FIRST_ERROR_WAIT, events.as_mut().peek()).await;
        let has_failed = matches!(first, Ok(None | Some(Err(_) | Ok(WatchEvent::Error(_)))));
        if !has_failed {
            each(Event::Watching);
        }
        while let Some(event) = events.try_next().await? {
            match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    update_version(&mut self.version, &object);
                    each(Event::Applied(object));
                }
                WatchEvent::Deleted(object) => {
                    update_version(&mut self.version, &object);
                    each(Event::Deleted(object));
                }
                WatchEvent::Bookmark(bookmark) => self.version = Some(bookmark.metadata.resource_version),
                WatchEvent::Error(status) => return Err(Error::Api(status)),
            }
        }
        Ok(())
    }
}

fn update_version(version: &mut Option<String>, object: &impl Object) {
    if let Some(latest) = &object.meta().resource_version {
        *version = Some(latest.clone());
    }
}
