//! What a user of Multus has: DHCP, the default route, source routing, a kept address, and children of the uplink.

use nodeweir_lab::*;

use super::rig::Rig;

/// Runs the script on a router at the spare switch, which has 203.0.113.9 behind it.
fn on_router(script: &str) -> String {
    format!("docker exec kind-control-plane ip netns exec router sh -ec '{script}'")
}

pub fn examples(rig: &Rig) {
    rig.sh("docker exec kind-control-plane sh -ec '
        ip netns add router; ip link add veth-router master spare up type veth peer name eth0 netns router'");
    rig.sh(&on_router(
        "ip link set lo up; ip link set eth0 mtu 1450 up; ip address add 203.0.113.9 dev lo; ip address add 192.168.81.1/24 dev eth0",
    ));
    rig.sh("kubectl apply -f deploy/examples/dhcp-nic.yaml -f deploy/examples/kept-address.yaml");
    dhcp_gives_the_default_route_and_the_cluster_stays(rig);
    an_address_follows_its_claim_and_answers_by_its_nic(rig);
    rig.sh("kubectl delete -f deploy/examples/dhcp-nic.yaml -f deploy/examples/kept-address.yaml
            docker exec kind-control-plane ip netns delete router");
}

fn dhcp_gives_the_default_route_and_the_cluster_stays(rig: &Rig) {
    rig.addresses("dhcp-client");
    let client = |script: &str| format!("kubectl exec dhcp-client -- sh -c '{script}'");
    let seen = rig.sh(&client("ip address show net1; ip route"));
    assert!(["mtu 1400", "inet 192.168.80.1", "default via 192.168.80.1"].iter().all(|it| seen.contains(it)), "{seen}");
    rig.prints(&client("timeout 3 wget -qO- 192.168.80.1:8080/etc/hostname"), "dhcp-server");

    // The gateway forwards nothing, so the name and the Service can only be reached through eth0.
    rig.pod("web", "kind-control-plane", json!({}), json!({}));
    rig.sh("kubectl expose pod web --port 80 --target-port 8080");
    rig.fetches("dhcp-client", "web.default.svc.cluster.local", &format!("web {}", rig.addresses("dhcp-client")[0]));
    rig.sh("kubectl delete service/web pod/web");
}

fn an_address_follows_its_claim_and_answers_by_its_nic(rig: &Rig) {
    let answers = || {
        rig.sh("kubectl rollout status deployment/kept-address --timeout 2m");
        let pod = rig.json("pods -l app=kept-address")["items"][0].take();
        // The default route is eth0's, so only the rule brings the reply back.
        let fetch = "curl -s --max-time 3 --interface 203.0.113.9 192.168.81.104:8080/etc/hostname";
        rig.prints(&on_router(fetch), pod["metadata"]["name"].as_str().unwrap());
        pod["spec"]["nodeName"].as_str().unwrap().to_owned()
    };
    let first = answers();
    rig.sh(&format!("kubectl cordon {first}; kubectl scale deployment kept-address --replicas 0"));
    rig.prints("kubectl get resourceclaim kept-address -o 'jsonpath={.status.allocation}'", "");
    rig.sh("kubectl get ipaddress 192.168.81.104; kubectl scale deployment kept-address --replicas 1");
    assert_ne!(answers(), first);
    rig.sh(&format!("kubectl uncordon {first}"));
}

/// The manual's class for a macvlan, but on the uplink, where claims need not ask for bandwidth to share it.
pub fn on_the_uplink(rig: &Rig) {
    rig.apply_example("docs/multus.md", |example| example.replace("eth1", "eth0"));
    rig.sh(
        "helm template nodeweir deploy/helm/nodeweir --namespace kube-system --set dra.uplink=true | kubectl apply -f -
            kubectl -n kube-system rollout status daemonset/nodeweir --timeout 2m",
    );
    rig.offers("eth0 eth1 eth0 eth1");
    for name in ["left", "right"] {
        rig.claim(name, "storage", json!({}));
        rig.user(name, name);
        rig.addresses(name);
    }
    rig.fetches("right", "10.1.0.100:8080", "left 10.1.0.101");
    rig.sh("kubectl delete pod left right; kubectl delete resourceclaim left right");
}
