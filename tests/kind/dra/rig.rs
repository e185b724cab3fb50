//! The kind cluster, with what the tests of secondary NICs ask of it.

use nodeweir_lab::*;

pub struct Rig(pub Kind);

impl std::ops::Deref for Rig {
    type Target = Kind;

    fn deref(&self) -> &Kind {
        &self.0
    }
}

impl Rig {
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("kubectl get {arguments} -o json"))).unwrap()
    }

    /// Prints what must be the same when a NIC is back.
    pub fn nics(&self) -> String {
        "for node in kind-control-plane kind-worker; do docker exec $node ip -json address show eth1 |
           jq -c '.[0] | [.ifname, .address, .mtu, .operstate, .ifalias, [.addr_info[] | select(.scope == \"global\") | .local]]'; done".into()
    }

    pub fn offers(&self, expected: &str) {
        self.prints("echo $(kubectl get resourceslices -o 'jsonpath={.items[*].spec.devices[*].name}')", expected);
    }

    /// The running pods of a Deployment by node, each with its claim's `networkData`.
    pub fn pods(&self, app: &str) -> Vec<(String, Value)> {
        self.sh(&format!("kubectl rollout status deployment/{app} --timeout 75s"));
        let mut pods = self.json(&format!("pods -l app={app}"))["items"].as_array().unwrap().clone();
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        let with_data = |pod: &Value| {
            let claim = format!(
                "resourceclaim/{}",
                pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"].as_str().unwrap()
            );
            self.prints(
                &format!("kubectl get {claim} -o 'jsonpath={{.status.devices[0].conditions[0].status}}'"),
                "True",
            );
            (
                pod["metadata"]["name"].as_str().unwrap().into(),
                self.json(&claim)["status"]["devices"][0]["networkData"].take(),
            )
        };
        pods.iter().map(with_data).collect()
    }

    pub fn talks(&self, pod: &str, to: &Value) {
        for address in to["ips"].as_array().unwrap() {
            let address = crate::bracketed(address.as_str().unwrap().split('/').next().unwrap());
            self.prints(&format!("kubectl exec {pod} -- timeout 3 wget -qO- http://{address}:8080/etc/hostname >/dev/null && echo yes"), "yes");
        }
    }

    pub fn metric(&self, node: &str, name: &str) -> f64 {
        let metrics = self.sh(&format!("docker exec {node} curl -s 127.0.0.1:10249/metrics"));
        metrics
            .lines()
            .filter(|line| line.starts_with(name))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub fn class(&self, name: &str, parameters: Value) {
        self.apply(&json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": name},
            "spec": {"config": [{"opaque": {"driver": "dra.nodeweir.io", "parameters": parameters}}]},
        }));
    }

    pub fn claim(&self, name: &str, class: &str, parameters: Value) {
        self.apply(&json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
            "spec": {"devices": {
                "requests": [{"name": "nic", "exactly": {"deviceClassName": class}}],
                "config": [{"opaque": {"driver": "dra.nodeweir.io", "parameters": parameters}}],
            }},
        }));
    }

    /// A claim that leaves room on the NIC for others.
    pub fn claim_share(&self, name: &str, class: &str) {
        let exactly = json!({"deviceClassName": class, "capacity": {"requests": {"bandwidth": "1M"}}});
        self.apply(&json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
            "spec": {"devices": {"requests": [{"name": "nic", "exactly": exactly}]}},
        }));
    }

    /// Applies the page's first YAML, after `edit`.
    pub fn apply_example(&self, page: &str, edit: impl FnOnce(&str) -> String) {
        let page = std::fs::read_to_string(project().join(page)).unwrap();
        let example = page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
        self.sh(&format!("kubectl apply -f - <<'END'\n{}\nEND", edit(example)));
    }

    /// A pod that the scheduler must place on the worker.
    pub fn user(&self, name: &str, claim: &str) {
        self.user_with(name, claim, json!({}));
    }

    /// `more` is merged into its spec.
    pub fn user_with(&self, name: &str, claim: &str, more: Value) {
        let spec = json!({
            "nodeName": null, "nodeSelector": {"kubernetes.io/hostname": "kind-worker"},
            "resourceClaims": [{"name": "nic", "resourceClaimName": claim}],
        });
        let container = json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}, "resources": {"claims": [{"name": "nic"}]}});
        self.pod(name, "", json!({"spec": merge(spec, more)}), container);
    }

    pub fn has_event(&self, pod: &str, text: &str) {
        self.prints(
            &format!("kubectl get events --field-selector involvedObject.name={pod} | grep -qF '{text}' && echo yes"),
            "yes",
        );
    }

    /// Of a pod on the worker.
    pub fn kill_sandbox(&self, pod: &str) {
        let filter = format!(r#"'labels."io.kubernetes.pod.name"=={pod},labels."io.cri-containerd.kind"==sandbox'"#);
        let ctr = "docker exec kind-worker ctr -n k8s.io";
        self.sh(&format!("{ctr} tasks kill -s KILL $({ctr} containers list -q {filter})"));
    }

    /// After a stage has failed: brings the agents back, and frees the NICs for the next stage.
    pub fn report_and_clear(&self) {
        self.report();
        let script = r#"docker exec kind-worker sh -c 'kill -CONT $(pidof nodeweir); rm -f /etc/cni/net.d/00-other.conflist
                mv /var/run/nri/hidden /var/run/nri/nri.sock; ip link set spare-port up; ip link delete extra' || true
            kubectl -n kube-system patch daemonset nodeweir -p '{"spec":{"template":{"spec":{"nodeSelector":{"off":null}}}}}'
            kubectl uncordon kind-control-plane kind-worker
            kubectl delete service web --ignore-not-found
            kubectl delete deployments,pods,resourceclaims --all --timeout 1m"#;
        if let Err(error) = self.try_sh(script) {
            eprintln!("later stages may fail, since the cluster is not clear: {error}");
        }
    }

    pub fn without_agents(&self, meanwhile: impl FnOnce()) {
        let select = |value| {
            self.sh(&format!(r#"kubectl -n kube-system patch daemonset nodeweir -p '{{"spec":{{"template":{{"spec":{{"nodeSelector":{{"off":{value}}}}}}}}}}}'"#))
        };
        select("\"yes\"");
        self.prints("kubectl -n kube-system get pods -l app.kubernetes.io/name=nodeweir -o name", "");
        meanwhile();
        select("null");
        self.sh("kubectl -n kube-system rollout status daemonset/nodeweir --timeout 2m");
    }
}
