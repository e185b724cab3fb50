//! Secondary NICs, with containerd 1.7 on the control plane and containerd 2 on the worker.

mod gates;
mod hand_over;
mod networks;
mod policies;
mod rig;

use std::time::Duration;

use nodeweir_lab::*;

use self::rig::Rig;
use crate::NODES;

#[test]
fn pods_talk_over_claimed_nics_that_always_come_back() {
    let newer = ["containerd", "containerd-shim-runc-v2", "ctr"].map(
        |name| json!({"hostPath": cache("kind/containerd2").join(name), "containerPath": format!("/usr/bin/{name}")}),
    );
    let shipped = std::fs::read_to_string(project().join("deploy/kind/nics.yaml")).unwrap();
    let mut configuration: Value = serde_saphyr::from_str(&shipped).unwrap();
    configuration["nodes"][1]["extraMounts"].as_array_mut().unwrap().extend(newer);
    let rig = Rig(Kind::create(configuration));
    rig.sh("docker exec kind-control-plane ip address add 172.30.0.1/16 dev eth1
            docker exec kind-worker ip address add 172.30.0.2/16 dev eth1
            kubectl apply -f deploy/nodeweir.yaml");
    rig.wait_for_network();
    let versions = rig.sh("kubectl get nodes -o 'jsonpath={.items[*].status.nodeInfo.containerRuntimeVersion}'");
    assert!(versions.starts_with("containerd://1.7") && versions.contains(" containerd://2."), "{versions}");
    let untouched = rig.sh(&rig.nics());
    let all_is_back = || {
        rig.prints(&rig.nics(), &untouched);
        rig.prints("kubectl get ipaddresses -l ipaddress.kubernetes.io/managed-by=dra.nodeweir.io -o name", "");
        rig.prints("docker exec kind-worker find /var/lib/nodeweir/netns /var/lib/nodeweir/claimed /var/lib/nodeweir/metadata /run/nodeweir/bpf/dra /run/cdi -mindepth 1", "");
    };

    let mut stages = Stages::default();
    let mut run = |name, stage: fn(&Rig)| {
        let passed = stages.run(name, || {
            stage(&rig);
            if rig.try_sh("docker exec kind-worker test -d /var/lib/nodeweir/netns").is_ok() {
                all_is_back();
            }
        });
        if !passed {
            rig.report_and_clear();
        }
    };
    run("the inventory", inventory);
    run("a whole NIC", whole);
    run("a shared NIC", shared);
    run("DHCP and a kept address", networks::examples);
    run("a hand-over", hand_over::to_another_claim);
    run("policy", policies::from_the_first_container);
    run("the guard", guard);
    run("refusals", refusals);
    run("an extended resource", extended_resource);
    run("under another CNI", gates::under_another_cni);

    if !stages.run("children of the uplink", || networks::on_the_uplink(&rig)) {
        rig.report_and_clear();
    }
    stages.run("an uninstall under a running pod", || {
        rig.claim("last", "whole-nic", json!({}));
        rig.user("last", "last");
        rig.addresses("last");
        rig.sh("kubectl delete -f deploy/nodeweir.yaml; kubectl apply -f deploy/cleanup.yaml");
        rig.prints(&rig.nics(), &untouched);
    });
}

fn inventory(rig: &Rig) {
    rig.offers("eth1 eth1");
    rig.sh("kubectl delete resourceslices --all");
    rig.offers("eth1 eth1");
    rig.sh("docker exec kind-worker sh -ec '
        ip link add extra up type veth peer name enslaved; ip link add bridge type bridge; ip link set enslaved master bridge
        ip link add on-uplink link eth0 type macvlan'");
    rig.offers("eth1 eth1 extra");
    let slices = rig.json("resourceslices --field-selector spec.nodeName=kind-worker");
    let [eth1, extra] = [0, 1].map(|index| &slices["items"][0]["spec"]["devices"][index]);
    assert_eq!(eth1["attributes"]["mac"]["string"], rig.sh("docker exec kind-worker cat /sys/class/net/eth1/address"));
    assert_eq!(
        (&eth1["attributes"]["kind"]["string"], &eth1["capacity"]["bandwidth"]["value"]),
        (&json!("veth"), &json!("10G"))
    );
    assert_eq!((&eth1["taints"], &extra["taints"][0]["effect"]), (&json!(null), &json!("NoSchedule")));
    rig.sh("docker exec kind-worker sh -ec 'ip link delete extra; ip link delete on-uplink'");
    rig.offers("eth1 eth1");
}

fn whole(rig: &Rig) {
    rig.sh("kubectl apply -f deploy/examples/whole-nic.yaml");
    let pods = rig.pods("whole-nic");
    let [(first, _), (second, data)] = &pods[..] else { panic!("{pods:?}") };
    rig.talks(first, data);
    let seen = rig.sh(&format!("kubectl exec {second} -- sh -c 'ip address show data; ip route'"));
    let address = data["ips"][0].as_str().unwrap();
    let mac = data["hardwareAddress"].as_str().unwrap();
    assert!(
        ["mtu 1400", address, mac, "192.168.78.0/24 via 192.168.77.1"].iter().all(|it| seen.contains(it)),
        "{seen}"
    );
    assert!(rig.try_sh("docker exec kind-worker ip link show eth1").is_err());
    assert!(NODES.iter().all(|node| rig.metric(node, "nodeweir_claim_bytes_total{direction=\"received\"") > 0.0));

    // containerd 1.7 has CDI off.
    let file =
        "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/nic/nic/dra.nodeweir.io-metadata.json";
    let device = rig.sh(&format!("kubectl exec {second} -- cat {file} | jq -s '.[0].requests[0].devices[0]'"));
    let device: Value = serde_json::from_str(&device).unwrap();
    assert_eq!((&device["networkData"], &device["attributes"]["ifName"]["string"]), (data, &json!("eth1")));

    monitoring_names_real_metrics(rig);

    // What the kubelet has heard.
    let health = "docker exec kind-worker grep -oE 'Healthy|Unhealthy' /var/lib/kubelet/dra_health_state";
    for (state, expected) in [("down", "Unhealthy"), ("up", "Healthy")] {
        rig.sh(&format!("docker exec kind-worker ip link set spare-port {state}"));
        rig.prints(health, expected);
    }

    // The kubelet deletes the slices when it starts, and the runtime forgets its plugins.
    rig.sh("docker exec kind-worker systemctl restart containerd kubelet");
    rig.offers("eth1 eth1");
    rig.talks(first, data);

    // A sandbox that dies while no agent runs must not take the veth along, and its successor gets it.
    rig.without_agents(|| {
        let primary = format!("kubectl exec {second} -- cat /sys/class/net/eth0/address");
        let before = rig.sh(&primary);
        rig.kill_sandbox(second);
        rig.prints(&format!("{primary} 2>/dev/null | grep -c {before} || true"), "0");
    });
    rig.talks(first, data);

    rig.without_agents(|| drop(rig.sh("kubectl delete deployment whole-nic")));
    rig.prints("kubectl get pods -l app=whole-nic -o name", "");
}

/// Here, since only now does every feature have something to count.
fn monitoring_names_real_metrics(rig: &Rig) {
    let audit = policy::audited(policy::cluster_policy("trial", "Admin", 1, json!({})));
    let definition = policy::definition("ClusterNetworkPolicy", "v1alpha2");
    for (object, created) in [(definition, "apiextensions.k8s.io"), (audit, "policy.networking.k8s.io")] {
        rig.prints(&format!("echo '{object}' | kubectl apply -o name -f - | cut -d/ -f1 | cut -d. -f2-"), created);
    }
    let scrape = "docker exec kind-worker curl -s 127.0.0.1:10249/metrics";
    rig.prints(&format!("{scrape} | grep -c 'name=\"trial\"'"), "2");
    let chart = "helm template nodeweir deploy/helm/nodeweir --set monitoring.enabled=true";
    // A name before `::` is a crate in a code example.
    let pattern = "(kubeproxy|nodeweir|process)_[a-z_]+[a-z](?![a-z_]*::)";
    let names = rig.sh(&format!("({chart}; cat docs/*.md) | grep -oP '{pattern}' | sort -u"));
    assert!(names.lines().count() > 12);
    // The cluster tests read those that need WireGuard, a fault, an address, a router or the controller.
    let elsewhere = [
        "wireguard",
        "peer_probe_failures",
        "floating_address_held",
        "address_pool",
        "load_balancer",
        "controller",
        "bgp",
        "egress_pods",
        "egress_ports",
        "egress_connections",
    ];
    let is_elsewhere = |name: &&str| elsewhere.iter().any(|start| name.starts_with(&format!("nodeweir_{start}")));
    // The first probe and the first check of the firewall come half a minute after the start.
    within(Duration::from_mins(1), || {
        let metrics = rig.sh(scrape);
        let is_shown = |name: &str| metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name));
        names.lines().find(|name| !is_elsewhere(name) && !is_shown(name)).map_or(Ok(()), Err)
    });
}

fn shared(rig: &Rig) {
    rig.sh("kubectl apply -f deploy/examples/shared-nic.yaml");
    let pods = rig.pods("shared-nic");
    for (pod, _) in &pods {
        pods.iter().for_each(|(_, data)| rig.talks(pod, data));
    }
    // At 20 Mbit/s, two seconds carry five megabytes.
    let client = &pods[0].0;
    let server = &pods[2];
    rig.sh(&format!("kubectl exec {} -- dd if=/dev/zero of=/large bs=1000000 count=20", server.0));
    let address = server.1["ips"][0].as_str().unwrap().split('/').next().unwrap();
    let bytes: u32 = rig
        .sh(&format!("kubectl exec {client} -- sh -c 'timeout 2 wget -qO- {address}:8080/large | wc -c'"))
        .parse()
        .unwrap();
    println!("{bytes} bytes in two seconds");
    assert!((500_000..6_000_000).contains(&bytes));

    // The scheduler sees room on the NIC, but it cannot have children of both kinds.
    rig.class("ipvlan", json!({"mode": "ipvlan"}));
    rig.claim_share("other-mode", "ipvlan");
    rig.user("other-mode", "other-mode");
    rig.has_event("other-mode", "device eth1 is held by claim shared-nic");
    rig.sh("kubectl delete pod other-mode; kubectl delete deployment shared-nic");
    rig.prints("kubectl get pods -l app=shared-nic -o name", "");
}

fn guard(rig: &Rig) {
    let [neighbour, own, forged] = [1, 201, 202].map(|host| format!("172.30.0.{host}"));
    for (class, guard) in [("guarded", true), ("router", false)] {
        rig.class(class, json!({"guard": guard}));
        rig.claim(
            class,
            class,
            json!({"interface": {"addresses": [format!("{own}/16")], "hardwareAddr": "02:00:00:00:77:01"}}),
        );
        rig.user(class, class);
        rig.addresses(class);
        let reaches = |change: &str| {
            let script = format!("{change}; ip neigh flush dev net1; timeout 4 wget -qO- {neighbour}:10256/livez");
            rig.try_sh(&format!("kubectl exec {class} -- sh -c '{script}'")).is_ok()
        };
        assert!(reaches("true"));
        assert_eq!(reaches("ip link set net1 address 02:00:00:00:77:02"), !guard);
        assert_eq!(
            reaches(&format!(
                "ip link set net1 address 02:00:00:00:77:01; ip address flush dev net1; ip address add {forged}/16 dev net1"
            )),
            !guard
        );
        // The control: the neighbour still answers the pod's own address.
        assert!(reaches(&format!("ip address flush dev net1; ip address add {own}/16 dev net1")));
        assert_eq!(rig.metric("kind-worker", "nodeweir_claim_dropped_packets_total") > 0.0, guard);
        if guard {
            rig.user("second", class);
            rig.has_event("second", "a NIC can be in one pod only");
            rig.sh("kubectl delete pod second");
        }
        rig.sh(&format!("kubectl delete pod {class}; kubectl delete resourceclaim {class}"));
    }
}

fn refusals(rig: &Rig) {
    rig.class("guarded", json!({"guard": true}));
    rig.claim("bad", "guarded", json!({"interface": {"mtu": 70000}}));
    rig.user("bad", "bad");
    rig.has_event("bad", "interface.mtu: 70000");
    rig.sh("kubectl delete pod bad; kubectl delete resourceclaim bad");

    rig.without_agents(|| drop(rig.sh("docker exec kind-worker mv /var/run/nri/nri.sock /var/run/nri/hidden")));
    rig.claim("early", "guarded", json!({}));
    rig.user("early", "early");
    rig.has_event("early", "not connected through NRI");
    rig.sh("kubectl delete pod early; docker exec kind-worker mv /var/run/nri/hidden /var/run/nri/nri.sock");
    rig.prints("docker exec kind-worker curl -s 127.0.0.1:10249/metrics | grep -c 'dra-nri\"} 1'", "1");

    // Only the sandbox shows this fault. containerd 2.1 would not start again after we had refused two sandboxes.
    rig.claim("late", "guarded", json!({}));
    rig.user_with("late", "late", json!({"hostNetwork": true}));
    rig.has_event("late", "claim default/late: the pod uses the node");
    rig.prints("kubectl get resourceclaim late -o 'jsonpath={..conditions[0].reason}'", "AttachFailed");
    rig.prints("kubectl get pod late -o 'jsonpath={..waiting.reason}'", "CreateContainerError");
    rig.sh("docker exec kind-worker systemctl restart containerd; kubectl delete pod late; kubectl delete resourceclaim late");
}

fn extended_resource(rig: &Rig) {
    let parameters = json!({"interface": {"name": "fast"}, "ranges": ["192.168.79.0/24"]});
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "extended"},
        "spec": {"extendedResourceName": "example.com/nic", "config": [{"opaque": {"driver": "dra.nodeweir.io", "parameters": parameters}}]},
    }));
    rig.pod("plain", "", json!({"spec": {"nodeName": null}}), json!({"resources": {"limits": {"example.com/nic": 1}}}));
    rig.prints("kubectl exec plain -- ip -o -4 address show fast | grep -c 192.168.79.2/24", "1");
    rig.sh("kubectl delete pod plain");
}
