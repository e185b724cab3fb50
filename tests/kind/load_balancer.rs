//! The start of the manual's "Load balancers", run as it is printed but for the addresses.

use nodeweir_lab::*;

use crate::{bracketed, node_addresses};

/// The cluster has the pod `client` on the control plane.
pub fn serves_both_families(kind: &Kind) {
    let own = node_addresses(kind, "kind-worker");
    let addresses = own.iter().map(|address| format!("{}200", address.trim_end_matches(char::is_alphanumeric)));
    let addresses = Vec::from_iter(addresses);
    let page = std::fs::read_to_string(project().join("docs/load-balancer.md")).unwrap();
    let start = page.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    kind.sh(&start.replace("192.168.1.240-192.168.1.250", &addresses.join(",")));
    kind.apply(&json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "public"},
        "spec": {
            "type": "LoadBalancer", "externalTrafficPolicy": "Local", "ipFamilyPolicy": "RequireDualStack",
            "selector": {"app": "client"}, "ports": [{"port": 80, "targetPort": 8080}],
        },
    }));
    kind.prints("kubectl get addresspools --no-headers | xargs | cut -d' ' -f1-6", "default True 1 0 1 0");
    kind.sh("tar -C /bin -c busybox --transform 's|^|bin/|' | docker import - busybox:outside");
    for address in &addresses {
        let fetch = "docker run --rm --network kind busybox:outside /bin/busybox timeout 3 /bin/busybox wget -qO-";
        kind.prints(&format!("{fetch} http://{}/ | cut -d' ' -f1", bracketed(address)), "client");
    }
    let explained = kind.sh("kubectl -n kube-system exec daemonset/nodeweir -- nodeweir explain default/public");
    assert!(explained.contains("Node kind-control-plane"), "{explained}");
    kind.sh("kubectl delete service public");
    kind.prints("kubectl get addressleases -o name", "");
}
