//! A flow that the kernel has told of, with what the features know about it.

use std::fmt;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::Digest;
use nodeweir_model::drops::FlowEvent;
use nodeweir_model::policy::DomainName;
use nodeweir_model::services::Name;
use serde::{Deserialize, Serialize};

#[derive(Debug)]
pub struct Flow {
    pub time: Timestamp,
    pub event: FlowEvent,
    /// The pod of this node whose link the packet came in on.
    pub sender: Option<Name>,
    /// The pods at the two ends.
    pub client: Option<Name>,
    pub server: Option<Name>,
    /// The object that owns what the client has addressed.
    pub frontend_owner: Option<Name>,
    /// The names for which the client has got the address, the latest first.
    pub domain_names: Vec<DomainName>,
    /// Why the flow was allowed or stopped, if a feature knows more than the cause.
    pub reason: Option<String>,
    /// The objects whose rules have decided, and the id of the rule if there is one.
    pub deciders: Vec<Name>,
    pub rule: Option<Digest>,
    pub egress: Option<Departure>,
    /// The claimed NIC that the packet has used, by its name in the pod.
    pub interface: Option<String>,
}

/// What tables inside pods have stopped.
#[derive(Default)]
pub struct FlowsInPods {
    pub flows: Vec<Flow>,
    /// How many have had no record, since they came too fast.
    pub lost: u64,
}

/// How a connection leaves the cluster under an EgressAddress.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Departure {
    /// The object's.
    pub name: String,
    pub address: Option<IpAddr>,
    /// The Node's name.
    pub gateway: Option<String>,
}

impl fmt::Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let (Some(address), Some(gateway)) = (self.address, &self.gateway) {
            write!(f, "leaves as {address} through Node {gateway}, ")?;
        }
        write!(f, "under EgressAddress {}", self.name)
    }
}

impl Flow {
    pub const UNEXPLAINED_DENIAL: &str =
        "the packet belongs to no connection that the policies allow, or they have just changed";

    pub fn new(time: Timestamp, event: FlowEvent) -> Self {
        Self {
            time,
            event,
            sender: None,
            client: None,
            server: None,
            frontend_owner: None,
            domain_names: Vec::new(),
            reason: None,
            deciders: Vec::new(),
            rule: None,
            egress: None,
            interface: None,
        }
    }
}
