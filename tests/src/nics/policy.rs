//! MultiNetworkPolicies, and pods that they can select.

use serde_json::{Value, json};

use super::{Claim, NicNode};
use crate::{Api, Cluster, Pod, eventually, merge, pod_object, pod_status};

pub const POLICY_DEFINITION: &str = "multi-networkpolicies.k8s.cni.cncf.io";

/// It checks nothing, so that tests can also write what is malformed.
pub fn policy_definition() -> Value {
    let plain = crate::policy::definition("MultiNetworkPolicy", "v1beta1");
    let spec = json!({"group": "k8s.cni.cncf.io", "scope": "Namespaced", "names": {"plural": "multi-networkpolicies"}});
    merge(plain, json!({"metadata": {"name": POLICY_DEFINITION}, "spec": spec}))
}

/// In the namespace `default`.
pub fn policy(name: &str, classes: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "k8s.cni.cncf.io/v1beta1", "kind": "MultiNetworkPolicy", "spec": spec,
        "metadata": {"namespace": "default", "name": name, "annotations": {"k8s.v1.cni.cncf.io/policy-for": classes}},
    })
}

impl Cluster {
    pub fn define_nic_policies(&self) {
        self.api.apply(&policy_definition());
        let path = "/apis/k8s.cni.cncf.io/v1beta1/multi-networkpolicies";
        eventually("the kind is served", || self.api.send("GET", path, "", "").is_ok());
    }

    /// Makes the object of the claim's pod, with its name as the label `app`. As a mirror pod, it can have the UID by
    /// which the lab's claims and sandboxes know it.
    pub fn show_pod(&self, node: &NicNode, claim: &Claim) -> String {
        let mirror = json!({"kubernetes.io/config.mirror": format!("uid-{}", claim.pod)});
        let object = pod_object(node, &format!("default/{}", claim.pod));
        Api::path(&self.api.apply(&merge(object, json!({"metadata": {"annotations": mirror}}))))
    }

    /// As [`NicNode::run_pod`], for a pod that the API server shows.
    pub fn run_shown_pod(&self, node: &NicNode, claim: &Claim) -> Pod {
        let path = self.show_pod(node, claim);
        let pod = node.run_pod(claim);
        self.api.patch(&(path + "/status"), pod_status(&pod));
        pod
    }
}
