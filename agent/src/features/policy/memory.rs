//! What the next agent must know, and the API server may no longer tell it: who the pods that hold leases are, and the
//! cluster policies.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use nodeweir_model::policy::{Identity, Labels, Planner, Pod};
use nodeweir_model::services::Name;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::runtime::files::{self, Existing};
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime, Worker};
use crate::sources::api::objects::ClusterNetworkPolicy;

pub const FILE: &str = "policy-v1.json";

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    pods: BTreeMap<IpAddr, StoredPod>,
    /// As the API server has shown them.
    cluster_policies: Vec<Value>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct StoredPod {
    namespace: String,
    name: String,
    uid: String,
    labels: BTreeMap<String, String>,
    /// The name, the protocol and the number of each.
    named_ports: Vec<(String, String, u16)>,
}

impl Stored {
    pub fn read(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        let read = || match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => anyhow::Ok(serde_json::from_slice(&bytes?)?),
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn identities(&self) -> impl Iterator<Item = (IpAddr, Identity)> {
        self.pods.iter().map(|(&ip, pod)| (ip, pod.identity()))
    }

    pub fn cluster_policies(&self) -> Vec<ClusterNetworkPolicy> {
        self.cluster_policies.iter().filter_map(|object| ClusterNetworkPolicy::deserialize(object).ok()).collect()
    }
}

impl StoredPod {
    fn new(Identity { name, pod }: &Identity) -> Self {
        let port = |(name, protocol, number): &(Box<str>, nodeweir_model::Protocol, u16)| {
            (name.to_string(), protocol.name().into(), *number)
        };
        Self {
            namespace: name.namespace().into(),
            name: name.name().into(),
            uid: pod.uid.to_string(),
            labels: pod.labels.pairs().map(|(key, value)| (key.into(), value.into())).collect(),
            named_ports: pod.named_ports.iter().map(port).collect(),
        }
    }

    fn identity(&self) -> Identity {
        let port = |(name, protocol, number): &(String, String, u16)| {
            Some((name.as_str().into(), protocol.parse().ok()?, *number))
        };
        let pod = Pod {
            uid: self.uid.as_str().into(),
            is_local: true,
            labels: Labels::new(self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()))),
            named_ports: self.named_ports.iter().filter_map(port).collect(),
            ..Pod::default()
        };
        Identity { name: Name::new(&self.namespace, &self.name), pod: pod.into() }
    }
}

#[derive(Clone, Default, PartialEq)]
struct Content {
    identities: BTreeMap<IpAddr, Identity>,
    cluster_policies: BTreeMap<Name, Arc<Value>>,
}

/// The enforcer's end.
pub struct Memory {
    content: Content,
    is_told: bool,
    writer: Worker<Writer>,
}

impl Memory {
    pub fn start(state_dir: &Path, runtime: &Runtime) -> Result<Self> {
        let (writer, pending) = runtime.worker("policy-memory");
        pending.start(Writer { state_dir: state_dir.into(), unwritten: None })?;
        Ok(Self { content: Content::default(), is_told: false, writer })
    }

    pub fn set_cluster_policy(&mut self, name: Name, object: Option<Arc<Value>>) {
        self.is_told &= self.content.cluster_policies.remove(&name) == object;
        self.content.cluster_policies.extend(object.map(|object| (name, object)));
    }

    /// Call after each plan.
    pub fn update(&mut self, planner: &Planner) {
        let identities = planner.identities();
        if self.is_told && identities == self.content.identities {
            return;
        }
        self.content.identities = identities;
        self.is_told = true;
        let content = self.content.clone();
        self.writer.tell(|writer| {
            writer.unwritten = Some(content);
            Due::NOW
        });
    }
}

/// It has a thread of its own, so that no policy waits for the disk.
struct Writer {
    state_dir: PathBuf,
    unwritten: Option<Content>,
}

impl Writer {
    fn write(&mut self) -> Result<()> {
        let Some(content) = &self.unwritten else { return Ok(()) };
        // kube-proxy's manifests give the agent no state directory, and most agents there have nothing to keep.
        if *content != Content::default() || self.state_dir.join(FILE).exists() {
            let stored = Stored {
                pods: content.identities.iter().map(|(&ip, identity)| (ip, StoredPod::new(identity))).collect(),
                cluster_policies: content.cluster_policies.values().map(|object| Value::clone(object)).collect(),
            };
            files::write(&self.state_dir, FILE, 0o600, &serde_json::to_vec(&stored)?[..], Existing::Replace)?;
        }
        self.unwritten = None;
        Ok(())
    }
}

impl Reconciler for Writer {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        Ok(Progress::of([self.write()]))
    }
}

#[test]
fn the_first_format_opens_whole() {
    let text = r#"{"pods":{"10.244.1.2":{"namespace":"shop","name":"db","uid":"u1","labels":{"app":"db"},"namedPorts":[["sql","TCP",5432]]}},"clusterPolicies":[{"metadata":{"annotations":{"nodeweir.io/mode":"audit"},"name":"deny"},"spec":{"tier":"Admin"}}]}"#;
    let stored: Stored = serde_json::from_str(text).unwrap();
    let [(ip, identity)] = &Vec::from_iter(stored.identities())[..] else { panic!() };
    assert_eq!((ip.to_string(), identity.name.as_str()), ("10.244.1.2".into(), "shop/db"));
    assert_eq!(*identity.pod.named_ports, [("sql".into(), nodeweir_model::Protocol::Tcp, 5432)]);
    let [policy] = &stored.cluster_policies()[..] else { panic!() };
    assert_eq!(policy.metadata.annotations.as_ref().unwrap()["nodeweir.io/mode"], "audit");
    let again = Stored { pods: [(*ip, StoredPod::new(identity))].into(), ..stored };
    assert_eq!(serde_json::to_string(&again).unwrap(), text);
}
