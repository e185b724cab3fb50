//! Why the API server does not serve a custom kind, and when that changes. A 404 alone does not say that its objects are gone.

use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::{Error, ResourceExt};
use nodeweir_objects::CustomResourceDefinition;
use serde::Deserialize;
use tokio::time::timeout;
use tracing::debug;

use super::answer::Detail;
use super::client::Api;
use super::kind::ResourceKind;
use super::request::REQUEST_TIMEOUT;
use super::selectors::Selectors;
use super::stream::{self, StreamItem, WatchRequest};
use crate::runtime::Backoff;

pub enum Absence {
    /// The cluster has no object of the kind.
    Proven,
    /// We may not read the CustomResourceDefinition.
    Unproven,
    /// There may be objects that we cannot read. The text says why.
    Doubtful(String),
}

#[derive(Deserialize)]
struct Definition {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    name: String,
    served: bool,
}

/// Call when the kind [is absent](ResourceKind::is_absent).
pub async fn absence(kind: &ResourceKind, api: &Api) -> Absence {
    let name = kind.definition_name();
    let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}");
    let read = async {
        let request = hyper::Request::get(path).body(Vec::new()).map_err(Error::HttpError)?;
        api.client.request::<Definition>(request).await
    };
    let doubt = |why: &str| Absence::Doubtful(format!("the API server does not serve {kind}, and {why}"));
    match timeout(REQUEST_TIMEOUT, read).await {
        // A proxy's own 404 names no object.
        Ok(Err(Error::Api(it))) if it.code == 404 && it.details.as_ref().is_some_and(|it| it.name == name) => {
            Absence::Proven
        }
        Ok(Err(Error::Api(status))) if status.code == 403 => Absence::Unproven,
        Ok(Ok(definition)) => {
            let mut served = definition.spec.versions.iter().filter(|version| version.served);
            // Any served version lists all the objects. If ours is one, the server is about to serve it.
            if served.clone().all(|version| version.name != kind.version())
                && let Some(served) = served.next()
                && let Ok(has_objects) = api.has_any(&kind.path_in(&served.name)).await
                && !has_objects
            {
                return Absence::Proven;
            }
            doubt(&format!("the CustomResourceDefinition {name} may still have objects"))
        }
        Ok(Err(_)) | Err(_) => doubt("does not say whether its CustomResourceDefinition is gone"),
    }
}

/// Why a kind is worth another try.
pub enum Waited {
    Change,
    /// We may not watch its definition, and so can only try now and then.
    Refusal,
}

/// Watches the kind's CustomResourceDefinition. `seen` is its resource version at the last try, if it existed.
pub async fn wait_for_change(kind: &ResourceKind, api: &Api, seen: &mut Option<String>) -> Waited {
    let mut backoff = Backoff::of_api_server();
    loop {
        let length = stream::random_length();
        match timeout(length + REQUEST_TIMEOUT, next_version(kind, api, seen, length)).await {
            Ok(Ok(Some(version))) => {
                *seen = version;
                return Waited::Change;
            }
            Ok(Err(Error::Api(status))) if status.code == 403 => return Waited::Refusal,
            // A definition that serves only other versions may have got objects meanwhile.
            Ok(Ok(None)) | Err(_) if seen.is_some() => return Waited::Change,
            Ok(Ok(None)) | Err(_) => backoff.restart(),
            Ok(Err(error)) => debug!(%kind, %error, "cannot watch a CustomResourceDefinition"),
        }
        backoff.wait().await;
    }
}

/// The definition's resource version once that differs from `seen`, or `None` if the watch ends first.
async fn next_version(
    kind: &ResourceKind,
    api: &Api,
    seen: &Option<String>,
    length: Duration,
) -> kube::Result<Option<Option<String>>> {
    let selectors = Selectors::named(&kind.definition_name());
    let request = WatchRequest { selectors: &selectors, version: "0", decoder: None, detail: Detail::Whole, length };
    let mut events = pin!(request.open(&api.client).await?);
    while let Some(item) = events.try_next().await? {
        let version = match item {
            StreamItem::<CustomResourceDefinition>::Applied(definition) => definition.resource_version(),
            StreamItem::Deleted(_) => None,
            StreamItem::Bookmark(_) => continue,
        };
        if version != *seen {
            return Ok(Some(version));
        }
    }
    Ok(None)
}
