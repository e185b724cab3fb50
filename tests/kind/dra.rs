//! Secondary NICs, with containerd 1.7 on the control plane and containerd 2 on the worker.

use nodeweir_lab::*;

use crate::NODES;

struct Rig(Kind);

impl std::ops::Deref for Rig {
    type Target = Kind;

    fn deref(&self) -> &Kind {
        &self.0
    }
}

impl Rig {
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("kubectl get {arguments} -o json"))).unwrap()
    }

    /// Prints what must be the same when a NIC is back.
    fn nics(&self) -> String {
        "for node in kind-control-plane kind-worker; do docker exec $node ip -json address show eth1 |
           jq -c '.[0] | [.ifname, .address, .mtu, .operstate, .ifalias, [.addr_info[] | select(.scope == \"global\") | .local]]'; done".into()
    }

    fn offers(&self, expected: &str) {
        self.prints("echo $(kubectl get resourceslices -o 'jsonpath={.items[*].spec.devices[*].name}')", expected);
    }

    /// The running pods of a Deployment by node, each with its claim's `networkData`.
    fn pods(&self, app: &str) -> Vec<(String, Value)> {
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

    fn talks(&self, pod: &str, to: &Value) {
        for address in to["ips"].as_array().unwrap() {
            let address = crate::bracketed(address.as_str().unwrap().split('/').next().unwrap());
            self.prints(&format!("kubectl exec {pod} -- timeout 3 wget -qO- http://{address}:8080/etc/hostname >/dev/null && echo yes"), "yes");
        }
    }

    fn metric(&self, node: &str, name: &str) -> f64 {
        let metrics = self.sh(&format!("docker exec {node} curl -s 127.0.0.1:10249/metrics"));
        metrics
            .lines()
            .filter(|line| line.starts_with(name))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    fn claim(&self, name: &str, class: &str, parameters: Value) {
        self.apply(&json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
            "spec": {"devices": {
                "requests": [{"name": "nic", "exactly": {"deviceClassName": class}}],
                "config": [{"opaque": {"driver": "dra.nodeweir.io", "parameters": parameters}}],
            }},
        }));
    }

    /// A pod that the scheduler must place on the worker.
    fn user(&self, name: &str, claim: &str) {
        let spec = json!({
            "nodeName": null, "nodeSelector": {"kubernetes.io/hostname": "kind-worker"},
            "resourceClaims": [{"name": "nic", "resourceClaimName": claim}],
        });
        let container = json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}, "resources": {"claims": [{"name": "nic"}]}});
        self.pod(name, "", json!({"spec": spec}), container);
    }

    fn has_event(&self, pod: &str, text: &str) {
        self.prints(
            &format!("kubectl get events --field-selector involvedObject.name={pod} | grep -qF '{text}' && echo yes"),
            "yes",
        );
    }

    fn without_agents(&self, meanwhile: impl FnOnce()) {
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

#[test]
fn pods_talk_over_claimed_nics_that_always_come_back() {
    let newer = ["containerd", "containerd-shim-runc-v2", "ctr"].map(
        |name| json!({"hostPath": cache("kind/containerd2").join(name), "containerPath": format!("/usr/bin/{name}")}),
    );
    let gates = ["DRAConsumableCapacity", "DRADeviceTaints", "DRAExtendedResource", "ResourceHealthStatus"];
    let rig = Rig(Kind::create(json!({
        "featureGates": gates.iter().map(|&gate| (gate, true)).collect::<Value>(),
        "runtimeConfig": {"resource.k8s.io/v1alpha3": "true"},
        "nodes": [{"role": "control-plane"}, {"role": "worker", "extraMounts": newer}],
    })));
    rig.sh("docker network rm spare || true; docker network create --internal spare; for node in kind-control-plane kind-worker; do docker network connect spare $node; done
            kubectl apply -f deploy/nodeweir.yaml");
    // Docker's firewall would drop what crosses its bridge from addresses that it did not give out.
    rig.sh("echo 0 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables");
    rig.wait_for_network();
    let versions = rig.sh("kubectl get nodes -o 'jsonpath={.items[*].status.nodeInfo.containerRuntimeVersion}'");
    assert!(versions.starts_with("containerd://1.7") && versions.contains(" containerd://2."), "{versions}");
    let untouched = rig.sh(&rig.nics());
    let all_is_back = || {
        rig.prints(&rig.nics(), &untouched);
        rig.prints("kubectl get ipaddresses -l ipaddress.kubernetes.io/managed-by=dra.nodeweir.io -o name", "");
        rig.prints("docker exec kind-worker find /var/lib/nodeweir/netns /run/nodeweir/bpf/dra -mindepth 1", "");
    };

    for part in [inventory, whole, shared, guard, refusals, extended_resource] {
        part(&rig);
        if rig.try_sh("docker exec kind-worker test -d /var/lib/nodeweir/netns").is_ok() {
            all_is_back();
        }
    }

    // An uninstall under a running pod.
    rig.claim("last", "guarded", json!({}));
    rig.user("last", "last");
    rig.addresses("last");
    rig.sh("kubectl delete -f deploy/nodeweir.yaml; kubectl apply -f deploy/cleanup.yaml");
    rig.prints(&rig.nics(), &untouched);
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
    let (address, mac) = (data["ips"][0].as_str().unwrap(), data["hardwareAddress"].as_str().unwrap());
    assert!(
        ["mtu 1400", address, mac, "192.168.78.0/24 via 192.168.77.1"].iter().all(|it| seen.contains(it)),
        "{seen}"
    );
    assert!(rig.try_sh("docker exec kind-worker ip link show eth1").is_err());
    assert!(NODES.iter().all(|node| rig.metric(node, "nodeweir_claim_bytes_total{direction=\"received\"") > 0.0));

    monitoring_names_real_metrics(rig);

    // What the kubelet has heard.
    let health = "docker exec kind-worker grep -oE 'Healthy|Unhealthy' /var/lib/kubelet/dra_health_state";
    let peer = rig.sh(&format!(
        "ip -o link | grep \"^$(kubectl exec {second} -- cat /sys/class/net/data/iflink): \" | grep -o 'veth[0-9a-f]*'"
    ));
    for (state, expected) in [("down", "Unhealthy"), ("up", "Healthy")] {
        rig.sh(&format!("ip link set {peer} {state}"));
        rig.prints(health, expected);
    }

    // The kubelet deletes the slices when it starts, and the runtime forgets its plugins.
    rig.sh("docker exec kind-worker systemctl restart containerd kubelet");
    rig.offers("eth1 eth1");
    rig.talks(first, data);

    // A sandbox that dies while no agent runs must not take the veth along, and its successor gets it.
    rig.without_agents(|| {
        let filter = format!(r#"'labels."io.kubernetes.pod.name"=={second},labels."io.cri-containerd.kind"==sandbox'"#);
        let ctr = "docker exec kind-worker ctr -n k8s.io";
        let primary = format!("kubectl exec {second} -- cat /sys/class/net/eth0/address");
        let before = rig.sh(&primary);
        rig.sh(&format!("{ctr} tasks kill -s KILL $({ctr} containers list -q {filter})"));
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
    let metrics = rig.sh(scrape);
    let chart = "helm template nodeweir deploy/helm/nodeweir --set monitoring.enabled=true";
    // A name before `::` is a crate in a code example.
    let pattern = "(kubeproxy|nodeweir|process)_[a-z_]+[a-z](?![a-z_]*::)";
    let names = rig.sh(&format!("({chart}; cat docs/*.md) | grep -oP '{pattern}' | sort -u"));
    assert!(names.lines().count() > 12);
    // These need a kernel with WireGuard, and `encryption::switching` reads them.
    for name in names.lines().filter(|name| !name.starts_with("nodeweir_wireguard")) {
        assert!(metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name)), "{name}");
    }
}

fn shared(rig: &Rig) {
    rig.sh("kubectl apply -f deploy/examples/shared-nic.yaml");
    let pods = rig.pods("shared-nic");
    for (pod, _) in &pods {
        pods.iter().for_each(|(_, data)| rig.talks(pod, data));
    }
    // At 20 Mbit/s, two seconds carry five megabytes.
    let (client, server) = (&pods[0].0, &pods[2]);
    rig.sh(&format!("kubectl exec {} -- dd if=/dev/zero of=/large bs=1000000 count=20", server.0));
    let address = server.1["ips"][0].as_str().unwrap().split('/').next().unwrap();
    let bytes: u32 = rig
        .sh(&format!("kubectl exec {client} -- sh -c 'timeout 2 wget -qO- {address}:8080/large | wc -c'"))
        .parse()
        .unwrap();
    println!("{bytes} bytes in two seconds");
    assert!((500_000..6_000_000).contains(&bytes));

    // The scheduler sees room on the NIC, but it cannot have children of both kinds.
    let config = json!([{"opaque": {"driver": "dra.nodeweir.io", "parameters": {"mode": "ipvlan"}}}]);
    rig.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "ipvlan"}, "spec": {"config": config}}));
    let request =
        json!({"name": "nic", "exactly": {"deviceClassName": "ipvlan", "capacity": {"requests": {"bandwidth": "1M"}}}});
    rig.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "other-mode"}, "spec": {"devices": {"requests": [request]}}}));
    rig.user("other-mode", "other-mode");
    rig.has_event("other-mode", "device eth1 is held by claim shared-nic");
    rig.sh("kubectl delete pod other-mode; kubectl delete deployment shared-nic");
    rig.prints("kubectl get pods -l app=shared-nic -o name", "");
}

fn guard(rig: &Rig) {
    let neighbour = rig.sh("docker inspect -f '{{.NetworkSettings.Networks.spare.IPAddress}}' kind-control-plane");
    let [own, forged] = [201, 202].map(|host| format!("{}.{host}", neighbour.rsplit_once('.').unwrap().0));
    for (class, guard) in [("guarded", true), ("router", false)] {
        rig.apply(&json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": class},
            "spec": {"config": [{"opaque": {"driver": "dra.nodeweir.io", "parameters": {"guard": guard}}}]},
        }));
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

    // The kernel refuses this gateway only after the NIC has moved.
    let parameters = json!({"interface": {"addresses": ["10.77.0.2/24"]}, "routes": [{"destination": "10.78.0.0/16", "gateway": "10.77.0.255"}]});
    rig.claim("late", "guarded", parameters);
    rig.user("late", "late");
    rig.has_event("late", "cannot attach eth1 as net1");
    rig.prints("kubectl get resourceclaim late -o 'jsonpath={..conditions[0].reason}'", "AttachFailed");
    rig.prints("docker exec kind-worker ip -o link show eth1 | grep -c 'state UP'", "1");
    rig.sh("kubectl delete pod late; kubectl delete resourceclaim late");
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
