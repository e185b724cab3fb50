//! What the token of an agent, or of the clean-up, may do to Nodes. `make test-matrix` runs this against each version.

use nodeweir_lab::*;

use crate::drop_in::chart_with;

const POLICIES: &str = "--api-versions=admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy";
const OWN_NODE: &str = "an agent may change only its own node";
const OWN_FIELDS: &str = "an agent may change only its annotations and condition";

/// The token that the kubelet would give a pod of this account on the node.
pub fn token(cluster: &Cluster, node: &Node, account: &str) -> String {
    let pod: Value = pod_object(node, &format!("kube-system/{account}"));
    let pod: Value = cluster.api.apply(&merge(pod, json!({"spec": {"serviceAccountName": account}})));
    issue(cluster, account, json!({"boundObjectRef": {"kind": "Pod", "name": account, "uid": pod["metadata"]["uid"]}}))
}

fn issue(cluster: &Cluster, account: &str, spec: Value) -> String {
    let path = format!("/api/v1/namespaces/kube-system/serviceaccounts/{account}/token");
    let issued: Value =
        cluster.api.send("POST", &path, "application/json", &json!({"spec": spec}).to_string()).unwrap();
    issued["status"]["token"].as_str().unwrap().into()
}

/// `allowed`, the rule that refuses the patch, or else the server's answer. It checks what the server has stored.
fn patch(cluster: &Cluster, token: &str, node: &Node, patch: &Value) -> String {
    let path: String = Api::path(&node.object());
    let before: Value = cluster.api.get(&path);
    let headers =
        format!("-H 'Authorization: Bearer {token}' -H 'Content-Type: application/strategic-merge-patch+json'");
    let url = format!("{}{path}/status", Api::URL);
    let answer: String = cluster.router.sh(&format!("curl -sk --noproxy '*' -X PATCH {headers} -d '{patch}' {url}"));
    let answer: Value = serde_json::from_str(&answer).unwrap();
    if answer["kind"] == "Node" {
        return "allowed".into();
    }
    assert_eq!(cluster.api.get(&path), before);
    let message: String = answer["message"].as_str().unwrap().replace('-', " ");
    // An expression that fails refuses the request too, but must not be what does.
    let rule = [OWN_NODE, OWN_FIELDS]
        .into_iter()
        .find(|rule| message.contains(rule) && !message.contains("resulted in error"));
    rule.map_or(answer.to_string(), Into::into)
}

fn annotation(name: &str, value: Value) -> Value {
    json!({"metadata": {"annotations": {name: value}}})
}

fn new_key() -> Value {
    annotation("nodeweir.io/wireguard-key", fastrand::u64(..).to_string().into())
}

fn condition(kind: &str, status: &str) -> Value {
    json!({"status": {"conditions": [{"type": kind, "status": status}]}})
}

fn forbidden_patches() -> Vec<Value> {
    let owner: Value = json!({"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "1"});
    vec![
        annotation("nodeweir.io/other", "new".into()),
        annotation("theirs", "changed".into()),
        annotation("theirs", Value::Null),
        json!({"metadata": {"annotations": null}}),
        json!({"metadata": {"labels": {"new": "label"}}}),
        json!({"metadata": {"labels": null}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
        json!({"metadata": {"ownerReferences": [owner]}}),
        json!({"metadata": {"generateName": "other"}}),
        json!({"status": {"addresses": [{"type": "ExternalIP", "address": "192.168.10.99"}]}}),
        json!({"status": {"addresses": null}}),
        json!({"status": {"capacity": {"cpu": "1000"}}}),
        json!({"status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": 1}}}}),
        json!({"status": {"nodeInfo": {"kubeletVersion": "other"}}}),
        json!({"status": {"images": [{"names": ["other"]}]}}),
        json!({"status": {"conditions": null}}),
        condition("Ready", "False"),
        condition("DiskPressure", "True"),
        condition("NetworkUnavailable", "Unknown"),
        json!({"status": {"conditions": [{"type": "NetworkUnavailable", "status": "True", "reason": "Other"}]}}),
        merge(new_key(), condition("Ready", "False")),
    ]
}

fn is_confined(cluster: &Cluster, account: &str, [own, other]: [&Node; 2]) {
    // Before that, tokens do not say where their pod runs.
    let names_nodes = is_1_30_or_later(cluster);
    let token: String = token(cluster, own, account);
    // A change that would do no harm if it came before the rules are in force.
    let probe = || annotation("probe", fastrand::u64(..).to_string().into());
    eventually_eq(|| patch(cluster, &token, own, &probe()), OWN_FIELDS);
    for forbidden in forbidden_patches() {
        assert_eq!(patch(cluster, &token, own, &forbidden), OWN_FIELDS, "{forbidden}");
    }
    let on_another: &str = if names_nodes { OWN_NODE } else { "allowed" };
    assert_eq!(patch(cluster, &token, other, &new_key()), on_another);
    assert_eq!(patch(cluster, &issue(cluster, account, json!({})), own, &new_key()), on_another);
    assert_ne!(patch(cluster, &token, other, &condition("Ready", "False")), "allowed");
    assert_eq!(patch(cluster, &token, own, &new_key()), "allowed");
    assert_eq!(patch(cluster, "admin", other, &probe()), "allowed");
    std::fs::write(own.kubeconfig.with_extension("token"), token).unwrap();
}

#[derive(PartialEq)]
enum Workload {
    Agent,
    Cleanup,
}

/// `install` applies a workload's objects.
fn confines_agent_and_cleanup(cluster: &Cluster, install: impl Fn(Workload)) {
    let [mut own, other] = ["a", "b"].map(|name| cluster.idle_node(name, Subnet::Near));
    let path: String = Api::path(&own.object());
    let conditions: Value = json!([
        {"type": "MemoryPressure", "status": "False"},
        {"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"},
        {"type": "Ready", "status": "True"},
    ]);
    cluster.api.patch(&format!("{path}/status"), json!({"status": {"conditions": conditions}}));
    cluster.api.patch(&path, annotation("theirs", "stays".into()));

    install(Workload::Agent);
    is_confined(cluster, "nodeweir", [&own, &other]);
    own.start(Proxy::Nodeweir, &[]);
    eventually("the agent publishes, and clears the condition", || {
        let node: String = cluster.api.get(&path).to_string();
        node.contains("vxlan-port=") && node.contains("NodeweirIsUp")
    });

    own.agent = None;
    install(Workload::Cleanup);
    is_confined(cluster, "nodeweir-cleanup", [&own, &other]);
    own.run(&format!("cleanup --hostname-override a --kubeconfig {}", own.kubeconfig.display())).unwrap();
    let left: String = cluster.api.get(&path)["metadata"]["annotations"].to_string();
    assert!(left.contains("theirs") && !left.contains("nodeweir.io"), "{left}");
}

fn is_1_30_or_later(cluster: &Cluster) -> bool {
    cluster.api.get("/version")["minor"].as_str().unwrap().trim_end_matches('+').parse::<u32>().unwrap() >= 30
}

#[test]
fn the_stock_manifests_allow_only_what_nodeweir_writes() {
    let cluster = Cluster::start();
    confines_agent_and_cleanup(&cluster, |workload| {
        cluster.apply_file(if workload == Workload::Cleanup { "deploy/cleanup.yaml" } else { "deploy/nodeweir.yaml" });
    });
}

#[test]
fn the_chart_allows_only_what_nodeweir_writes() {
    let cluster = Cluster::start();
    cluster.api.delete("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/nodeweir");
    let has_policies: bool = is_1_30_or_later(&cluster);
    confines_agent_and_cleanup(&cluster, |workload| {
        let flags: &[&str] = if has_policies { &[POLICIES] } else { &[] };
        let objects: Vec<Value> = chart_with(&json!({"cleanup": workload == Workload::Cleanup}), flags).unwrap();
        assert_eq!(objects.iter().any(|it| it["kind"] == "ValidatingAdmissionPolicy"), has_policies);
        objects.iter().for_each(|object| drop(cluster.api.apply(object)));
    });
}
