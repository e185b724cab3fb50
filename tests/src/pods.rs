//! Pods that the API server knows too. No kubelet runs in the lab, so tests write their status.

use serde_json::{Value, json};

use crate::{Api, Cluster, Host, Node, Pod, merge};

/// `name` is `namespace/name`, and the second part is also its `app` label.
pub fn pod_object(node: &Node, name: &str) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name, "labels": {"app": name}},
        "spec": {"nodeName": node.name, "containers": [{"name": "main", "image": "none"}]},
    })
}

pub fn pod_status(host: &Host) -> Value {
    let addresses: Vec<_> = host.addresses.iter().map(|ip| json!({"ip": ip})).collect();
    json!({"status": {"phase": "Running", "podIP": host.addresses[0], "podIPs": addresses}})
}

impl Cluster {
    pub fn namespace(&self, name: &str, labels: Value) {
        self.api.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}));
    }

    /// `more` is merged into the object.
    pub fn pod(&self, node: &Node, name: &str, more: Value) -> Pod {
        self.pod_with(node, name, more, json!({}))
    }

    pub fn pod_with(&self, node: &Node, name: &str, more: Value, runtime_config: Value) -> Pod {
        let pod = self.attach(node, name, more, runtime_config);
        self.api.patch(&(Api::path(&pod_object(node, name)) + "/status"), pod_status(&pod));
        pod
    }

    /// As it is between the runtime's ADD and the kubelet's report.
    pub fn pod_without_status(&self, node: &Node, name: &str, more: Value) -> Pod {
        self.attach(node, name, more, json!({}))
    }

    fn attach(&self, node: &Node, name: &str, more: Value, runtime_config: Value) -> Pod {
        let metadata = self.api.apply(&merge(pod_object(node, name), more))["metadata"].take();
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|key| metadata[key].as_str().unwrap());
        let arguments = format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}");
        node.attach(name, |host| {
            node.cni(host).variable("CNI_ARGS", &arguments).with(json!({"runtimeConfig": runtime_config}))
        })
    }
}
