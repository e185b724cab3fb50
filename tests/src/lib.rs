//! The lab: network namespaces as nodes and pods, around a real API server.
//!
//! ```no_run
//! use nodeweir_lab::*;
//!
//! let cluster = Cluster::start();
//! let node = cluster.node("a", Proxy::Nodeweir);
//! let (client, web) = (node.pod("client"), node.pod("web"));
//! let service = cluster.service("web", json!({}), &[&web]);
//! client.reaches(Tcp, service.cluster_ip(V4), &["web"]);
//! ```
//!
//! Everything here panics on failure, with what it knows.

mod api;
mod api_relay;
mod background;
pub mod bgp;
mod busy;
mod cluster;
mod cni;
pub mod dns;
pub mod egress;
mod flood;
mod host;
mod kind;
mod lab;
pub mod load_balancer;
pub mod nics;
mod node;
mod pods;
pub mod policy;
mod probe;
mod process;
mod ruleset;
mod sctp;
mod server;
mod service;
mod stages;
mod trace;
mod traffic;
mod tripwire;
mod wait;

pub use api::{Api, Usage};
pub use api_relay::ApiRelay;
pub use background::Background;
pub use busy::BusyFlow;
pub use cluster::{Cluster, Proxy};
pub use cni::{Call, Failure};
pub use flood::{Flood, Sink};
pub use host::Host;
pub use kind::Kind;
pub use lab::{Lab, Subnet, binary, cache, project};
pub use node::{Node, Pod};
pub use nodeweir_model::Family::{self, V4, V6};
pub use nodeweir_model::Protocol::{self, Sctp, Tcp, Udp};
pub use pods::{pod_object, pod_status};
pub use probe::{Answer, Flow, Outcome, Reply};
pub use process::{Process, allow_many_files, output, run};
pub use serde_json::{Value, json};
pub use server::{PORT, Server};
pub use service::{Service, merge};
pub use stages::Stages;
pub use trace::explain_across;
pub use traffic::{Tally, Traffic};
pub use wait::{eventually, eventually_eq, throughout, when_free, within};

pub const PROTOCOLS: [Protocol; 3] = [Tcp, Udp, Sctp];
