//! Which objects of a kind a request is for.

use hyper::Request;
use kube::api::ListParams;
use kube::{Error, Result};
use nodeweir_objects::Object;

#[derive(Clone, Default)]
pub struct Selectors {
    /// It goes into the path, since the server would scan all namespaces for a field.
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

impl Selectors {
    pub fn named(name: &str) -> Self {
        Self { fields: Some(format!("metadata.name={name}")), ..Self::default() }
    }

    pub fn request<K: Object>(&self, parameters: ListParams) -> Result<Request<Vec<u8>>> {
        let path = K::url_path(&(), self.namespace.as_deref());
        let parameters =
            ListParams { label_selector: self.labels.clone(), field_selector: self.fields.clone(), ..parameters };
        kube::core::Request::new(path).list(&parameters).map_err(Error::BuildRequest)
    }
}
