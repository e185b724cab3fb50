//! What the next agent must know, and the API server may no longer tell it: who the pods that hold leases are, which
//! pods are isolated, and the cluster policies.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use nodeweir_model::directory::{Identity, Labels, Pod};
use nodeweir_model::policy::{Direction, Planner};
use nodeweir_model::services::Name;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::runtime::Runtime;
use crate::runtime::files::{self, Existing};
use crate::runtime::state_file::{self, StateWriter};
use crate::sources::api::objects::ClusterNetworkPolicy;

pub const FILE: &str = "policy-v1.json";

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    /// [`Encoder`] writes these itself.
    #[serde(skip_serializing)]
    pods: BTreeMap<IpAddr, StoredPod>,
    ingress_isolated: Vec<IpAddr>,
    egress_isolated: Vec<IpAddr>,
    /// The last version of each that could be read, as the API server has shown it.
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
    pub fn read(state_dir: &Path) -> Self {
        state_file::read(&state_dir.join(FILE))
    }

    pub fn identities(&self) -> impl Iterator<Item = (IpAddr, Identity)> {
        self.pods.iter().map(|(&ip, pod)| (ip, pod.identity()))
    }

    pub fn isolated(&self) -> impl Iterator<Item = (Direction, IpAddr)> {
        let ingress = self.ingress_isolated.iter().map(|&ip| (Direction::Ingress, ip));
        ingress.chain(self.egress_isolated.iter().map(|&ip| (Direction::Egress, ip)))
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
    isolated: Vec<(Direction, IpAddr)>,
    cluster_policies: BTreeMap<Name, Arc<Value>>,
}

/// The enforcer's end.
pub struct Memory {
    /// What the last agent has left.
    pub earlier: Stored,
    content: Content,
    is_told: bool,
    /// The planner's, as of the last update.
    revision: u64,
    writer: StateWriter<Content>,
}

impl Memory {
    pub fn start(state_dir: &Path, earlier: Stored, runtime: &Runtime) -> Result<Self> {
        let state_dir = state_dir.to_owned();
        let encoder = RefCell::new(Encoder::default());
        let write = move |content: &Content| write(&state_dir, content, &mut encoder.borrow_mut());
        let writer = StateWriter::start("policy-memory", runtime, write)?;
        Ok(Self { earlier, content: Content::default(), is_told: false, revision: 0, writer })
    }

    /// The last version of this object that could be read.
    pub fn last_readable(&self, name: &Name, object: &Value) -> Option<ClusterNetworkPolicy> {
        let mut known =
            self.content.cluster_policies.get(name).map(|it| &**it).into_iter().chain(&self.earlier.cluster_policies);
        ClusterNetworkPolicy::deserialize(known.find(|it| it["metadata"]["uid"] == object["metadata"]["uid"])?).ok()
    }

    pub fn set_cluster_policy(&mut self, name: Name, object: Option<Arc<Value>>) {
        self.is_told &= self.content.cluster_policies.remove(&name) == object;
        if let Some(object) = object {
            self.content.cluster_policies.insert(name, object);
        }
    }

    /// Call after each plan.
    pub fn update(&mut self, planner: &Planner) {
        if std::mem::replace(&mut self.revision, planner.revision()) == planner.revision() && self.is_told {
            return;
        }
        let identities = planner.identities();
        let isolated: Vec<_> = planner.isolated().collect();
        if self.is_told && identities == self.content.identities && isolated == self.content.isolated {
            return;
        }
        self.content.identities = identities;
        self.content.isolated = isolated;
        self.is_told = true;
        self.writer.set(self.content.clone());
    }
}

fn write(state_dir: &Path, content: &Content, encoder: &mut Encoder) -> Result<()> {
    // kube-proxy's manifests give the agent no state directory, and most agents there have nothing to keep.
    if *content == Content::default() && !state_dir.join(FILE).exists() {
        return Ok(());
    }
    files::write(state_dir, FILE, 0o600, encoder.encode(content)?.as_bytes(), Existing::Replace)
}

/// Keeps the text of each pod, since most are the same from one write to the next.
#[derive(Default)]
struct Encoder(BTreeMap<IpAddr, (Identity, String)>);

impl Encoder {
    fn encode(&mut self, content: &Content) -> Result<String> {
        self.0.retain(|ip, (identity, _)| content.identities.get(ip) == Some(identity));
        for (&ip, identity) in &content.identities {
            if let Entry::Vacant(entry) = self.0.entry(ip) {
                let text = serde_json::to_string(&StoredPod::new(identity))?;
                entry.insert((identity.clone(), format!(r#""{ip}":{text}"#)));
            }
        }
        let pods = Vec::from_iter(self.0.values().map(|(_, text)| text.as_str())).join(",");
        let isolated = |direction| content.isolated.iter().filter(|it| it.0 == direction).map(|it| it.1).collect();
        let others = serde_json::to_string(&Stored {
            pods: BTreeMap::new(),
            ingress_isolated: isolated(Direction::Ingress),
            egress_isolated: isolated(Direction::Egress),
            cluster_policies: content.cluster_policies.values().map(|object| Value::clone(object)).collect(),
        })?;
        Ok(others.replacen('{', &format!(r#"{{"pods":{{{pods}}},"#), 1))
    }
}

#[test]
fn the_first_format_opens_whole() {
    let text = r#"{"pods":{"10.244.1.2":{"namespace":"shop","name":"db","uid":"u1","labels":{"app":"db"},"namedPorts":[["sql","TCP",5432]]}},"ingressIsolated":["10.244.1.2"],"egressIsolated":[],"clusterPolicies":[{"metadata":{"annotations":{"nodeweir.io/mode":"audit"},"name":"deny"},"spec":{"tier":"Admin"}}]}"#;
    let stored: Stored = serde_json::from_str(text).unwrap();
    let [(ip, identity)] = &Vec::from_iter(stored.identities())[..] else { panic!() };
    assert_eq!((ip.to_string(), identity.name.as_str()), ("10.244.1.2".into(), "shop/db"));
    assert_eq!(*identity.pod.named_ports, [("sql".into(), nodeweir_model::Protocol::Tcp, 5432)]);
    assert_eq!(Vec::from_iter(stored.isolated()), [(Direction::Ingress, *ip)]);
    let [policy] = &stored.cluster_policies()[..] else { panic!() };
    assert_eq!(policy.metadata.annotations.as_ref().unwrap()["nodeweir.io/mode"], "audit");
    let content = Content {
        identities: [(*ip, identity.clone())].into(),
        isolated: stored.isolated().collect(),
        cluster_policies: [(Name::new("", "deny"), stored.cluster_policies[0].clone().into())].into(),
    };
    assert_eq!(Encoder::default().encode(&content).unwrap(), text);
}

#[test]
fn an_encoder_forgets_the_pods_that_have_changed_or_gone() {
    let pod = |&(host, name): &(u8, &str)| {
        let pod = Pod { is_local: true, ..Pod::default() };
        (IpAddr::from([10, 0, 0, host]), Identity { name: Name::new("shop", name), pod: pod.into() })
    };
    let mut encoder = Encoder::default();
    for pods in [&[(2, "db"), (3, "web")][..], &[(2, "other"), (4, "web")], &[]] {
        let content = Content { identities: pods.iter().map(pod).collect(), ..Content::default() };
        let stored: Stored = serde_json::from_str(&encoder.encode(&content).unwrap()).unwrap();
        assert_eq!(BTreeMap::from_iter(stored.identities()), content.identities);
    }
}
