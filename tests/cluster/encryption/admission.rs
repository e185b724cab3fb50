//! The chart keeps an agent from publishing another node's key, where the cluster can.

use nodeweir_lab::*;

use super::{KEY, annotations};
use crate::drop_in::chart_with;

#[test]
fn an_agent_changes_only_its_own_node_from_kubernetes_1_30() {
    let cluster = Cluster::start();
    let version = cluster.api.get("/version")["minor"].as_str().unwrap().trim_end_matches('+').parse::<u32>().unwrap();
    let values = json!({"podNetwork": {"encryption": "wireguard"}});
    let chart = chart_with(&values, &[&format!("--kube-version=1.{version}.0-vendor.1")]).unwrap();
    chart.iter().for_each(|object| drop(cluster.api.apply(object)));
    let [mut a, b] = ["a", "b"].map(|name| cluster.idle_node(name, Subnet::Near));

    // The token that the kubelet would give the agent's pod.
    let pod = merge(pod_object(&a, "kube-system/agent"), json!({"spec": {"serviceAccountName": "nodeweir"}}));
    let bound = json!({"kind": "Pod", "name": "agent", "uid": cluster.api.apply(&pod)["metadata"]["uid"]});
    let (path, request) =
        ("/api/v1/namespaces/kube-system/serviceaccounts/nodeweir/token", json!({"spec": {"boundObjectRef": bound}}));
    let issued = cluster.api.send("POST", path, "application/json", &request.to_string()).unwrap();
    let token = issued["status"]["token"].as_str().unwrap();
    let publishes = |token: &str, node: &Node| {
        let (url, patch) = (
            format!("{}{}/status", Api::URL, Api::path(&node.object())),
            json!({"metadata": {"annotations": {KEY: fastrand::u64(..).to_string()}}}),
        );
        let headers = format!("-H 'Authorization: Bearer {token}' -H 'Content-Type: application/merge-patch+json'");
        cluster.router.sh(&format!(
            "curl -sk --noproxy '*' -o /dev/null -w '%{{http_code}}' -X PATCH {headers} -d '{patch}' {url}"
        ))
    };

    let on_another = if version < 30 { "200" } else { "403" };
    eventually_eq(|| publishes(token, &b), on_another);
    // The lab's own token for the account names no node.
    assert_eq!([publishes(token, &a), publishes("nodeweir", &a), publishes("admin", &b)], ["200", on_another, "200"]);

    std::fs::write(a.kubeconfig.with_extension("token"), token).unwrap();
    a.start(Proxy::Nodeweir, &[]);
    eventually("the agent publishes", || annotations(&cluster, &a).get("nodeweir.io/settings").is_some());
}
