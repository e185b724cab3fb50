//! A kind of object, which a cluster may lack.

use std::fmt;

use nodeweir_objects::Object;

use super::client::Api;
use super::request::{call, code};

#[derive(Clone, PartialEq, Eq)]
pub struct ResourceKind {
    name: String,
    api_version: String,
    plural: String,
    /// Where its objects in all namespaces are listed.
    pub path: String,
}

impl ResourceKind {
    pub fn of<K: Object>() -> Self {
        Self {
            name: K::kind(&()).into(),
            api_version: K::api_version(&()).into(),
            plural: K::plural(&()).into(),
            path: K::url_path(&(), None),
        }
    }

    fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _version)| group)
    }

    pub(super) fn version(&self) -> &str {
        self.api_version.rsplit('/').next().unwrap_or_default()
    }

    pub(super) fn definition_name(&self) -> String {
        format!("{}.{}", self.plural, self.group())
    }

    /// Where its objects are listed in another version.
    pub(super) fn path_in(&self, version: &str) -> String {
        format!("/apis/{}/{version}/{}", self.group(), self.plural)
    }

    /// Whether a request for this kind failed with the HTTP status `failure` because the cluster lacks the kind.
    pub async fn is_absent(&self, api: &Api, failure: Option<u16>) -> bool {
        match failure {
            Some(404) => true,
            // The server authorises first, and a cluster's roles may not cover a kind that it lacks. So ask discovery.
            Some(403) => {
                let served = call(api.client.list_api_group_resources(&self.api_version)).await;
                code(&served) == Some(404)
                    || served.is_ok_and(|all| all.resources.iter().all(|it| it.name != self.plural))
            }
            _ => false,
        }
    }
}

impl fmt::Display for ResourceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.name, self.api_version)
    }
}
