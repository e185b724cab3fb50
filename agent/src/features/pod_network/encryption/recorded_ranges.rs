//! What the cluster says of its own address ranges. Kubernetes has no object for the pod range, but installers record it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use nodeweir_model::pod_network::ClusterRange;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::options::parse_range;
use crate::runtime::files::{self, Existing};
use crate::sources::api::{call, code};

pub const FILE: &str = "cluster-ranges.json";
const NAMESPACE: &str = "kube-system";

/// A ConfigMap, the key of its YAML document, and where that has the pod ranges.
const CONFIG_MAPS: [(&str, &str, &str); 2] = [
    ("kubeadm-config", "ClusterConfiguration", "/networking/podSubnet"),
    ("kube-proxy", "config.conf", "/clusterCIDR"),
];

/// By the ConfigMap's name.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct RecordedRanges(BTreeMap<String, ConfigMapRanges>);

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
struct ConfigMapRanges {
    pods: Vec<IpNet>,
    services: Vec<IpNet>,
}

impl RecordedRanges {
    /// A file that is missing or damaged says nothing.
    pub fn load(state_dir: &Path) -> Self {
        let bytes: Vec<u8> = std::fs::read(state_dir.join(FILE)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    pub fn save(&self, state_dir: &Path) -> Result<()> {
        files::write(state_dir, FILE, 0o600, &serde_json::to_vec(self)?[..], Existing::Replace)
    }

    /// Returns the reads that have failed. What a ConfigMap has said stands until it names another range, since
    /// kube-proxy's is often deleted with kube-proxy.
    pub async fn refresh(&mut self, client: kube::Client) -> Vec<String> {
        let config_maps: kube::Api<ConfigMap> = kube::Api::namespaced(client, NAMESPACE);
        let mut failures: Vec<String> = Vec::new();
        for (name, key, pointer) in CONFIG_MAPS {
            let outcome: Result<ConfigMap> = call(config_maps.get(name)).await;
            match &outcome {
                Ok(found) => {
                    let document: Option<&String> = found.data.as_ref().and_then(|data| data.get(key));
                    self.0
                        .extend(document.and_then(|it| ConfigMapRanges::read(it, pointer)).map(|it| (name.into(), it)));
                }
                Err(_) if code(&outcome) == Some(404) => {}
                Err(error) => failures.push(format!("cannot read ConfigMap {NAMESPACE}/{name}: {error:#}")),
            }
        }
        failures
    }

    /// The most trusted first.
    pub fn pod_ranges(&self) -> Vec<ClusterRange> {
        let mut ranges: Vec<ClusterRange> = Vec::new();
        for (name, ..) in CONFIG_MAPS {
            let pods = self.0.get(name).into_iter().flat_map(|ranges| &ranges.pods);
            ranges.extend(pods.map(|&range| ClusterRange { range, source: format!("ConfigMap {NAMESPACE}/{name}") }));
        }
        ranges
    }

    pub fn service_ranges(&self) -> Vec<IpNet> {
        self.0.values().flat_map(|ranges| ranges.services.iter().copied()).collect()
    }
}

impl ConfigMapRanges {
    /// `None` unless the document names a pod range.
    fn read(document: &str, pointer: &str) -> Option<Self> {
        let document: Value = serde_saphyr::from_str(document).ok()?;
        let ranges = |pointer: &str| -> Vec<IpNet> {
            let text: &str = document.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
            text.split(',').filter_map(|part| parse_range(part).ok()).collect()
        };
        let this = Self { pods: ranges(pointer), services: ranges("/networking/serviceSubnet") };
        (!this.pods.is_empty()).then_some(this)
    }
}

#[test]
fn kube_proxys_own_file_names_the_range_and_nonsense_names_none() {
    let read = |document: &str| ConfigMapRanges::read(document, "/clusterCIDR").map(|ranges| ranges.pods);
    assert_eq!(read(include_str!("../../../options/kubeadm.yaml")), Some(vec!["10.244.0.0/16".parse().unwrap()]));
    for document in ["", "[", "- 1", "clusterCIDR: 7", "clusterCIDR: ''", "clusterCIDR: 10.0.0.0/33"] {
        assert_eq!(read(document), None, "{document}");
    }
}
