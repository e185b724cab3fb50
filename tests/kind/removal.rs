//! The manual's "Remove", run as it is printed.

use nodeweir_lab::*;

use crate::{NODES, bracketed, node_addresses};

/// The commands of each step that has any.
pub fn steps() -> [String; 7] {
    let page = std::fs::read_to_string(project().join("docs/install.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Remove\n")).unwrap();
    let blocks = section.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    // The manual's reader can interrupt a wait, and a test cannot.
    let blocks: Vec<_> = blocks.map(|block| block.replace("rollout status", "rollout status --timeout 3m")).collect();
    blocks.try_into().unwrap()
}

pub fn leaves_a_cluster_that_works_on_kube_proxy_and_another_cni(kind: &Kind) {
    let [uninstall, start_kube_proxy, clean, unplug_pods, replace_pods, _with_helm, free_addresses] = steps();
    // A pod with a limit has a second link to remove.
    let limit = json!({"metadata": {"annotations": {"kubernetes.io/egress-bandwidth": "2M"}}});
    kind.pod("limited", "kind-worker", limit, json!({}));
    kind.addresses("limited");
    load_kube_proxys_image(kind);

    kind.sh(&uninstall);
    // The size of the conntrack table belongs to the whole machine, so kind too keeps kube-proxy away from it.
    let in_kind = "---\\napiVersion: kubeproxy.config.k8s.io/v1alpha1\\nkind: KubeProxyConfiguration\\n\
        conntrack: {maxPerCore: 0}\\n";
    let script =
        start_kube_proxy.replace("kubeadm init", &format!("printf -- '{in_kind}' >>kubeadm.yaml; kubeadm init"));
    kind.sh(&format!("docker exec -i kind-control-plane bash -e <<'END'\n{script}\nEND"));
    kind.sh(&clean);
    kind.sh(&unplug_pods);
    // If an old pod still held an address, ptp would give it to a new pod, add no route, and report success.
    assert_no_traces(kind);
    install_reference_plugins(kind);
    kind.sh(&replace_pods);
    kind.sh(&free_addresses);

    kind.wait_for_network();
    kind.pod("web", "kind-worker", json!({}), json!({}));
    kind.pod("client", "kind-control-plane", json!({}), json!({}));
    let client = kind.addresses("client");
    for (family, client) in client.iter().enumerate() {
        let service = kind.sh(&format!("kubectl get service web -o 'jsonpath={{.spec.clusterIPs[{family}]}}'"));
        kind.fetches("client", &bracketed(&service), &format!("web {client}"));
    }
    kind.fetches("client", "web.default.svc.cluster.local", &format!("web {}", client[1]));
    assert_no_traces(kind);
}

#[track_caller]
fn assert_no_traces(kind: &Kind) {
    for node in NODES {
        assert_eq!(traces(kind, node), "", "on {node}");
    }
}

/// What is left of nodeweir on a node.
pub fn traces(kind: &Kind, node: &str) -> String {
    let all = "nft list ruleset; ip address; cut -d' ' -f1 /proc/mounts; ls /etc/cni/net.d /opt/cni/bin";
    kind.sh(&format!(
        "docker exec -i {node} sh <<'END'
         ({all}) | grep -i -e nodeweir -e ' nw[pbv]' -e 169.254
         ip -4 route show proto 119; ip -6 route show proto 119; find /var/lib/nodeweir /run/nodeweir -type f\nEND"
    ))
}

/// The lab has no registry, so the image is made of the real program and a node's iptables.
fn load_kube_proxys_image(kind: &Kind) {
    let files = r#"cd /; ls -d usr/sbin/ip*tables usr/sbin/ip*tables-save usr/sbin/ip*tables-restore usr/lib/*/xtables
        ldd usr/sbin/iptables usr/lib/*/xtables/*.so | grep -o '[[:space:]]/[^ ]*' | cut -c3- | sort -u"#;
    kind.sh(&format!(
        "docker exec -i kind-worker sh >/run/files <<'END'\n{files}\nEND
         docker exec -i kind-worker tar -C / -ch -T - </run/files >/run/kube-proxy.tar
         tar -C {:?} -rhf /run/kube-proxy.tar --transform 's|^|usr/local/bin/|' kube-proxy
         image=$(docker exec kind-worker sh -c 'echo registry.k8s.io/kube-proxy:$(cat /kind/version)')
         docker import -c 'ENV PATH=/usr/sbin' /run/kube-proxy.tar $image
         kind load docker-image $image; docker rmi $image",
        cache("kind/k8s/bin")
    ));
}

/// What a routed CNI such as kindnet does: ptp and host-local on each node, and routes between the nodes.
fn install_reference_plugins(kind: &Kind) {
    for [node, other] in [NODES, [NODES[1], NODES[0]]] {
        let ranges = kind.sh(&format!("kubectl get node {node} -o 'jsonpath={{.spec.podCIDRs[*]}}'"));
        let subnets: Vec<_> = ranges.split(' ').map(|range| json!([{"subnet": range}])).collect();
        let ipam = json!({"type": "host-local", "ranges": subnets, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]});
        kind.install_ptp(node, ipam);
        for (range, address) in ranges.split(' ').zip(node_addresses(kind, node)) {
            kind.sh(&format!("docker exec {other} ip route add {range} via {address}"));
        }
    }
}
