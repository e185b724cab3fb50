//! Our place in the history of one kind of object. The library's watcher cannot stream a list.

use std::fmt::Debug;
use std::pin::pin;

use futures_util::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::core::Request;
use kube::{Error, Resource, Result};
use serde::de::DeserializeOwned;

use super::list;

pub enum Event<K> {
    ListBegins,
    InList(K),
    ListEnds,
    Applied(K),
    Deleted(K),
    Bookmark,
}

pub struct Cursor {
    client: kube::Client,
    selectors: WatchParams,
    /// Nothing older will do. With a version the server answers from its cache; `None` asks for the very latest.
    version: Option<String>,
    listed: bool,
}

impl Cursor {
    pub fn new(client: kube::Client, selectors: WatchParams) -> Self {
        Self { client, selectors, version: Some("0".into()), listed: false }
    }

    /// Lists if need be, and then watches until the server hangs up.
    pub async fn advance<K>(&mut self, mut each: impl FnMut(Event<K>)) -> Result<()>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let outcome = async {
            if !self.listed {
                self.list(&mut each).await?;
            }
            self.watch(&mut each).await
        };
        let outcome = outcome.await;
        // The server has forgotten our version, or has not reached it, as after a restore.
        if matches!(&outcome, Err(Error::Api(status)) if matches!(status.code, 410 | 504)) {
            self.version.take_if(|_| !self.listed);
            self.listed = false;
        }
        outcome
    }

    async fn list<K>(&mut self, each: &mut impl FnMut(Event<K>)) -> Result<()>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let WatchParams { label_selector, field_selector, .. } = self.selectors.clone();
        let resource_version = self.version.clone();
        let parameters = ListParams { label_selector, field_selector, resource_version, ..ListParams::default() };
        let request = Request::new(K::url_path(&(), None)).list(&parameters).map_err(Error::BuildRequest)?;
        let body = pin!(self.client.request_stream(request).await?);
        each(Event::ListBegins);
        let version = list::read(body, |object| each(Event::InList(object))).await;
        (self.version, self.listed) = (Some(version.map_err(|error| Error::Service(error.into()))?), true);
        each(Event::ListEnds);
        Ok(())
    }

    async fn watch<K>(&mut self, each: &mut impl FnMut(Event<K>)) -> Result<()>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let api = kube::Api::<K>::all(self.client.clone());
        let mut events = pin!(api.watch(&self.selectors, self.version.as_deref().unwrap_or_default()).await?);
        while let Some(event) = events.try_next().await? {
            let (version, event) = match event {
                WatchEvent::Added(it) | WatchEvent::Modified(it) => {
                    (it.meta().resource_version.clone(), Event::Applied(it))
                }
                WatchEvent::Deleted(it) => (it.meta().resource_version.clone(), Event::Deleted(it)),
                WatchEvent::Bookmark(bookmark) => (Some(bookmark.metadata.resource_version), Event::Bookmark),
                WatchEvent::Error(status) => return Err(Error::Api(status)),
            };
            self.version = version.or(self.version.take());
            each(event);
        }
        Ok(())
    }
}
