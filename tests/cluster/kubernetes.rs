//! What differs between versions of Kubernetes. `make test-matrix` runs these against each version.

use nodeweir_lab::*;

#[test]
fn services_are_proxied_unless_they_are_headless() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let (client, pod) = (node.pod("client"), node.pod("web"));
    let label = |value: Value| json!({"metadata": {"labels": {"service.kubernetes.io/headless": value}}});
    cluster.service("no-address", json!({"spec": {"clusterIP": "None"}}), &[&pod]);
    let [labelled, plain] =
        [("labelled", label(json!(""))), ("plain", json!({}))].map(|(name, more)| cluster.service(name, more, &[&pod]));
    client.reaches(Tcp, plain.cluster_ip(V6), &["web"]);
    let is_blocked = || client.becomes_blocked(Tcp, labelled.cluster_ip(V4), (&client, plain.cluster_ip(V4)));
    is_blocked();
    labelled.patch(label(Value::Null));
    client.reaches(Tcp, labelled.cluster_ip(V4), &["web"]);
    labelled.patch(label(json!("")));
    is_blocked();
    assert_eq!(node.agent().lines_with("malformed"), [""; 0]);
}
