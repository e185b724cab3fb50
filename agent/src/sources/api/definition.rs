//! Why the API server does not serve a custom kind. A 404 alone does not say that its objects are gone.

use kube::Error;
use serde::Deserialize;
use tokio::time::timeout;

use super::client::Api;
use super::kind::ResourceKind;
use super::request::REQUEST_TIMEOUT;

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
