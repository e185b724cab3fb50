//! Kubernetes Events, sent in the background and dropped when they pile up.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use nodeweir_model::Refusal;
use nodeweir_model::services::Conflict;
use tokio::sync::mpsc;

/// The kinds of object whose rules can be refused.
#[derive(Clone, Copy)]
pub enum Kind {
    Service,
    NetworkPolicy,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::NetworkPolicy => "NetworkPolicy",
        }
    }
}

pub struct Events(mpsc::Sender<(Event, ObjectReference)>);

impl Events {
    pub fn start(client: kube::Client, node: &str) -> Self {
        let recorder = Recorder::new(client, Reporter { controller: "nodeweir".into(), instance: Some(node.into()) });
        let (sender, mut queue) = mpsc::channel::<(Event, ObjectReference)>(32);
        tokio::spawn(async move {
            while let Some((event, regarding)) = queue.recv().await {
                if let Err(error) = recorder.publish(&event, &regarding).await {
                    tracing::debug!(%error, "cannot send an Event");
                }
            }
        });
        Self(sender)
    }

    pub fn starting(&self, node: &str) {
        // `kubectl describe node` finds Events by a UID that equals the name.
        let regarding = ObjectReference { uid: Some(node.into()), ..reference("Node", None, node) };
        self.send(EventType::Normal, "Starting", "StartKubeProxy", "Starting nodeweir".into(), regarding);
    }

    pub fn conflict(&self, Conflict { frontend, owner, loser }: &Conflict) {
        let note = format!("{frontend} belongs to Service {owner}; this Service's other addresses are unaffected");
        self.send(
            EventType::Warning,
            "AddressConflict",
            "ProgramService",
            note,
            reference("Service", Some(loser.namespace()), loser.name()),
        );
    }

    pub fn refusal(&self, kind: Kind, Refusal { object, cause }: &Refusal) {
        let (version, action, effect) = match kind {
            Kind::Service => ("v1", "ProgramService", "keeps its last good rules"),
            Kind::NetworkPolicy => ("networking.k8s.io/v1", "ProgramPolicy", "isolates its pods and allows nothing"),
        };
        let regarding = reference(kind.name(), Some(object.namespace()), object.name());
        let regarding = ObjectReference { api_version: Some(version.into()), ..regarding };
        self.send(
            EventType::Warning,
            "RulesRefused",
            action,
            format!("{cause}; the {} {effect}", kind.name()),
            regarding,
        );
    }

    fn send(&self, type_: EventType, reason: &str, action: &str, note: String, regarding: ObjectReference) {
        let event = Event { type_, reason: reason.into(), note: Some(note), action: action.into(), secondary: None };
        let _ = self.0.try_send((event, regarding));
    }
}

fn reference(kind: &str, namespace: Option<&str>, name: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: namespace.map(Into::into),
        name: Some(name.into()),
        ..ObjectReference::default()
    }
}
