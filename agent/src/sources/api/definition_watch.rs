//! Watches the CustomResourceDefinition of a kind that the API server does not serve.

use kube::{Error, ResourceExt};
use nodeweir_objects::CustomResourceDefinition;
use tokio::sync::Notify;
use tracing::debug;

use super::client::Api;
use super::cursor::{Cursor, End, Event};
use super::kind::ResourceKind;
use super::query::Wire;
use super::selectors::Selectors;
use super::version::NewestVersion;
use crate::runtime::Backoff;

pub struct DefinitionWatch {
    cursor: Cursor<CustomResourceDefinition>,
    /// The definition's resource version, or `None` while there is no definition.
    version: Option<String>,
}

/// Why the kind is worth another try.
pub enum Waited {
    Change,
    /// We may not watch the definition, and so can only try now and then.
    Refusal,
}

impl DefinitionWatch {
    pub fn new(kind: &ResourceKind, api: Api) -> Self {
        Self {
            cursor: Cursor::new(api, Selectors::named(&kind.definition_name()), Wire::JSON, NewestVersion::default()),
            version: None,
        }
    }

    pub async fn wait(&mut self) -> Waited {
        let mut backoff = Backoff::of_api_server();
        let changed = Notify::new();
        loop {
            let mut listed = None;
            let note = |event: Event<CustomResourceDefinition>| {
                let version = match event {
                    Event::InList(definition) => return listed = definition.resource_version(),
                    Event::ListEnds => listed.take(),
                    Event::Applied(definition) => definition.resource_version(),
                    Event::Deleted(_) => None,
                    Event::Watching => return backoff.restart(),
                    Event::ListBegins | Event::Delayed => return,
                };
                if std::mem::replace(&mut self.version, version) != self.version {
                    changed.notify_one();
                }
            };
            let outcome = tokio::select! {
                biased;
                () = changed.notified() => return Waited::Change,
                outcome = self.cursor.advance(note) => outcome,
            };
            match outcome {
                // A definition that serves only other versions may have got objects meanwhile.
                Ok(End::Expired) if self.version.is_some() => return Waited::Change,
                Ok(End::Expired | End::Restarted) => continue,
                Ok(End::HungUp) => {}
                Err(Error::Api(status)) if status.code == 403 => return Waited::Refusal,
                Err(error) => debug!(%error, "cannot watch a CustomResourceDefinition"),
            }
            backoff.wait().await;
        }
    }
}
