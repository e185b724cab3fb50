//! A flow that the kernel has told of, with what the features know about it.

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::Digest;
use nodeweir_model::drops::FlowEvent;
use nodeweir_model::services::Name;

#[derive(Debug)]
pub struct Flow {
    pub time: Timestamp,
    pub event: FlowEvent,
    /// The pod of this node whose link the packet came in on.
    pub sender: Option<Name>,
    /// The pods at the two ends.
    pub client: Option<Name>,
    pub server: Option<Name>,
    pub service: Option<Name>,
    /// The policies' reason, if they have one.
    pub reason: Option<String>,
    /// The policies that have decided, and the id of the rule if there is one.
    pub policies: Vec<Name>,
    pub rule: Option<Digest>,
}

impl Flow {
    pub fn new(time: Timestamp, event: FlowEvent) -> Self {
        Self {
            time,
            event,
            sender: None,
            client: None,
            server: None,
            service: None,
            reason: None,
            policies: Vec::new(),
            rule: None,
        }
    }
}
