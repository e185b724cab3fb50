//! Kubernetes Events, sent in the background and dropped when they pile up.

use anyhow::Result;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use nodeweir_model::services::Name;
use tokio::sync::mpsc;

use super::request::call;

/// `Events::default()` discards every Event.
#[derive(Clone, Default)]
pub struct Events(Option<mpsc::Sender<(Event, ObjectReference)>>);

impl Events {
    pub(super) fn start(client: kube::Client, node: &str) -> Self {
        let reporter = Reporter { controller: "nodeweir".into(), instance: Some(node.into()) };
        let recorder = Recorder::new(client.clone(), reporter);
        let (sender, mut queue) = mpsc::channel::<(Event, ObjectReference)>(32);
        tokio::spawn(async move {
            while let Some((event, mut regarding)) = queue.recv().await {
                if regarding.uid.is_none() {
                    match uid(&client, &regarding).await {
                        Ok(uid) => regarding.uid = uid,
                        Err(error) => tracing::debug!(%error, "no UID for an Event"),
                    }
                }
                if let Err(error) = recorder.publish(&event, &regarding).await {
                    tracing::debug!(%error, "cannot send an Event");
                }
            }
        });
        Self(Some(sender))
    }

    pub fn starting(&self, node: &str) {
        // `kubectl describe node` finds Events by a UID that equals the name.
        let regarding = ObjectReference { uid: Some(node.into()), ..reference("v1", "Node", node) };
        self.send(EventType::Normal, "Starting", "StartKubeProxy", "Starting nodeweir".into(), regarding);
    }

    pub fn warning(&self, (api_version, kind, object): (&str, &str, &Name), reason: &str, action: &str, note: String) {
        let regarding = ObjectReference {
            namespace: (!object.namespace().is_empty()).then(|| object.namespace().into()),
            ..reference(api_version, kind, object.name())
        };
        self.send(EventType::Warning, reason, action, note, regarding);
    }

    /// Needs no right to list pods.
    pub fn warn_pod(&self, pod: &Name, uid: &str, reason: &str, action: &str, note: String) {
        let namespace = Some(pod.namespace().into());
        let uid = Some(uid.into());
        let regarding = ObjectReference { namespace, uid, ..reference("v1", "Pod", pod.name()) };
        self.send(EventType::Warning, reason, action, note, regarding);
    }

    fn send(&self, type_: EventType, reason: &str, action: &str, note: String, regarding: ObjectReference) {
        let event = Event { type_, reason: reason.into(), note: Some(note), action: action.into(), secondary: None };
        if let Some(queue) = &self.0 {
            let _ = queue.try_send((event, regarding));
        }
    }
}

/// `kubectl describe` finds an object's Events by its UID. We list, since kube-proxy's role lacks the verb `get`.
async fn uid(client: &kube::Client, object: &ObjectReference) -> Result<Option<String>> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::from(object.clone()));
    let objects: kube::Api<DynamicObject> = match &object.namespace {
        Some(namespace) => kube::Api::namespaced_with(client.clone(), namespace, &resource),
        None => kube::Api::all_with(client.clone(), &resource),
    };
    let name = object.name.as_deref().unwrap_or_default();
    let by_name = ListParams::default().fields(&format!("metadata.name={name}")).match_any();
    let mut list = call(objects.list_metadata(&by_name)).await?;
    Ok(list.items.pop().and_then(|found| found.metadata.uid))
}

fn reference(api_version: &str, kind: &str, name: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some(api_version.into()),
        kind: Some(kind.into()),
        name: Some(name.into()),
        ..ObjectReference::default()
    }
}
