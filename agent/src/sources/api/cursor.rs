//! Lists and watches one kind, and tracks its resource version. kube's own watcher cannot stream a list.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use kube::core::Status;
use kube::{Error, Result};
use nodeweir_objects::Object;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::answer::Detail;
use super::client::Api;
use super::listing::{ListItem, Listing, is_too_new};
use super::query::Wire;
use super::selectors::Selectors;
use super::stream::{self, StreamItem, WatchRequest};
use super::version::NewestVersion;

/// How long past its length we wait for the server to end a watch.
const GRACE: Duration = Duration::from_secs(10);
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
    /// Its time was up.
    Expired,
    /// The server has ended it early.
    HungUp,
    Restarted,
}

pub struct Cursor<K> {
    api: Api,
    selectors: Selectors,
    wire: Wire<K>,
    /// The oldest resource version that we accept. With one the server answers from its cache; `None` asks for the
    /// latest.
    version: Option<String>,
    newest: NewestVersion,
    listing: Listing,
    listed: bool,
}

impl<K: Object> Cursor<K> {
    pub fn new(api: Api, selectors: Selectors, wire: Wire<K>, newest: NewestVersion) -> Self {
        Self { api, selectors, wire, version: Some(newest.get()), newest, listing: Listing::default(), listed: false }
    }

    /// Lists if need be, and then watches until the server hangs up or the watches are restarted.
    pub async fn advance(&mut self, mut each: impl FnMut(Event<K>)) -> Result<End> {
        let outcome = self.list_and_watch(&mut each).await;
        if matches!(&outcome, Err(Error::Api(status)) if needs_list(status)) {
            // If the list itself failed, its version is of no use either.
            if !self.listed {
                self.version = None;
                self.newest.forget();
            }
            self.listed = false;
        }
        outcome
    }

    async fn list_and_watch(&mut self, each: &mut impl FnMut(Event<K>)) -> Result<End> {
        // Objects may have changed in ways that their metadata did not show.
        self.listed &= !self.wire.detail.as_ref().is_some_and(|it| it.has_changed().unwrap_or(false));
        let detail = self.wire.detail.as_mut().map_or(Detail::Whole, |it| *it.borrow_and_update());
        if !self.listed {
            self.list(each).await?;
        }
        let restart = self.api.restart_watches.clone();
        let other_detail = change_of(self.wire.detail.clone());
        let length = stream::random_length();
        let started = Instant::now();
        tokio::select! {
            outcome = self.watch(detail, length, each) => {
                outcome.map(|()| if started.elapsed() + GRACE < length { End::HungUp } else { End::Expired })
            }
            () = sleep(length + GRACE) => Ok(End::Expired),
            () = restart.notified() => Ok(End::Restarted),
            () = other_detail => Ok(End::Restarted),
        }
    }

    async fn list(&mut self, each: &mut impl FnMut(Event<K>)) -> Result<()> {
        let deliver = |item| match item {
            ListItem::Beginning => each(Event::ListBegins),
            ListItem::Object(object) => each(Event::InList(object)),
        };
        let client = if self.wire.is_bulk { &self.api.bulk_client } else { &self.api.client };
        let oldest = self.version.as_deref();
        let version = self.listing.finish(client, &self.selectors, self.wire.decoder, oldest, deliver).await?;
        self.move_to(Some(&version));
        self.listed = true;
        each(Event::ListEnds);
        Ok(())
    }

    async fn watch(&mut self, detail: Detail, length: Duration, each: &mut impl FnMut(Event<K>)) -> Result<()> {
        let from = self.version.clone().unwrap_or_default();
        let selectors = self.selectors.clone();
        let decoder = self.wire.decoder;
        let request = WatchRequest { selectors: &selectors, version: &from, decoder, detail, length };
        let client = self.api.client.clone();
        let mut opening = pin!(request.open(&client));
        let events = match timeout(OPENING_DEADLINE, &mut opening).await {
            Ok(events) => events?,
            Err(_) => {
                each(Event::Delayed);
                opening.await?
            }
        };
        self.api.note_answer();
        let mut events = pin!(events.peekable());
        let first = timeout(FIRST_ERROR_WAIT, events.as_mut().peek()).await;
        if !matches!(first, Ok(None | Some(Err(_)))) {
            each(Event::Watching);
        }
        while let Some(item) = events.try_next().await? {
            self.api.note_answer();
            match item {
                StreamItem::Applied(object) => {
                    self.move_to(object.meta().resource_version.as_deref());
                    each(Event::Applied(object));
                }
                StreamItem::Deleted(object) => {
                    self.move_to(object.meta().resource_version.as_deref());
                    each(Event::Deleted(object));
                }
                StreamItem::Bookmark(version) => self.move_to(Some(&version)),
            }
        }
        Ok(())
    }

    fn move_to(&mut self, version: Option<&str>) {
        if let Some(version) = version {
            self.newest.note(version);
            self.version = Some(version.into());
        }
    }
}

/// Whether the kind is gone, or our version is too old or too new. After any other error, such as a
/// load balancer's 504, the watch resumes where it was.
fn needs_list(status: &Status) -> bool {
    matches!(status.code, 404 | 410) || is_too_new(status)
}

async fn change_of(detail: Option<watch::Receiver<Detail>>) {
    if let Some(mut detail) = detail
        && detail.changed().await.is_ok()
    {
        return;
    }
    std::future::pending().await
}
