//! Kubernetes Events.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use nodeweir_model::services::Name;
use tokio::sync::mpsc;

use super::request::call;

/// In bytes. The API server refuses an Event with a longer one.
const LONGEST_NOTE: usize = 1024;

/// Sends in the background, and drops the Events that pile up. `Events::default()` drops all.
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
        let regarding = reference(("v1", "Node", &Name::new("", node)), Some(node));
        self.send(event(EventType::Normal, "Starting", "StartKubeProxy", "Starting nodeweir"), regarding);
    }

    pub fn warning(&self, object: (&str, &str, &Name), reason: &str, action: &str, note: String) {
        self.send(event(EventType::Warning, reason, action, &note), reference(object, None));
    }

    /// Needs no right to list pods.
    pub fn warn_pod(&self, pod: &Name, uid: &str, reason: &str, action: &str, note: String) {
        self.send(event(EventType::Warning, reason, action, &note), reference(("v1", "Pod", pod), Some(uid)));
    }

    fn send(&self, event: Event, regarding: ObjectReference) {
        if let Some(queue) = &self.0 {
            let _ = queue.try_send((event, regarding));
        }
    }
}

/// Returns when the controller's Event is sent, so that a burst loses none.
pub async fn report_failed_allocation(client: &kube::Client, service: &Name, uid: &str, note: &str) -> Result<()> {
    let event = event(EventType::Warning, "AllocationFailed", "AssignAddress", note);
    // A recorder that we kept would count a new cause as a repeat of the last.
    let recorder = Recorder::new(client.clone(), "nodeweir-controller".into());
    let sent = call(recorder.publish(&event, &reference(("v1", "Service", service), Some(uid)))).await;
    sent.with_context(|| format!("cannot send an Event about Service {service}"))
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

fn event(type_: EventType, reason: &str, action: &str, note: &str) -> Event {
    let note = note[..note.floor_char_boundary(LONGEST_NOTE)].into();
    Event { type_, reason: reason.into(), note: Some(note), action: action.into(), secondary: None }
}

fn reference((api_version, kind, object): (&str, &str, &Name), uid: Option<&str>) -> ObjectReference {
    ObjectReference {
        api_version: Some(api_version.into()),
        kind: Some(kind.into()),
        namespace: (!object.namespace().is_empty()).then(|| object.namespace().into()),
        name: Some(object.name().into()),
        uid: uid.map(Into::into),
        ..ObjectReference::default()
    }
}
