//! Real kubelets and containerd, with the image and the manifest as they ship.

mod dra;
mod load_balancer;
mod removal;
mod switches;
mod troubleshooting;

use std::process::Command;

use nodeweir_lab::*;

const NODES: [&str; 2] = ["kind-control-plane", "kind-worker"];

fn bracketed(address: &str) -> String {
    if address.contains(':') { format!("[{address}]") } else { address.into() }
}

fn node_addresses(kind: &Kind, node: &str) -> Vec<String> {
    let path = "{.status.addresses[?(@.type==\"InternalIP\")].address}";
    kind.sh(&format!("kubectl get node {node} -o 'jsonpath={path}'")).split(' ').map(Into::into).collect()
}

#[test]
fn the_demo_runs_from_the_release_archive() {
    let _turn = Kind::turn();
    let elsewhere = tempfile::tempdir().unwrap();
    let script = r#"cd "$(dirname "$1")"; sha256sum -c ./*.sha256; tar -C "$2" -xf ./*.tar.gz
        cd "$2"/nodeweir-*/dist; sha256sum -c SHA256SUMS; ../scripts/demo --offline"#;
    let tour = run(Command::new("sh").args(["-ec", script, "sh"]).arg(binary("SHA256SUMS")).arg(elsewhere.path()));
    let end = &tour[tour.find("==> A NetworkPolicy").unwrap()..];
    println!("{end}");
    let expected = ["dropped TCP default/client", "Verdict: dropped", "==> The worker stops", "==> All of it works"];
    assert!(expected.iter().all(|it| end.contains(it)));
}

#[test]
fn a_dual_stack_cluster_from_install_to_clean_up() {
    let kind = Kind::create(json!({"networking": {"ipFamily": "dual"}}));
    // containerd 1.7 starts no pod without this plugin, so ours has to stand in.
    NODES.iter().for_each(|node| _ = kind.sh(&format!("docker exec {node} rm /opt/cni/bin/loopback")));
    kind.sh("helm install nodeweir deploy/helm/nodeweir --namespace kube-system");
    kind.wait_for_network();
    let limit = json!({"metadata": {"annotations": {"kubernetes.io/egress-bandwidth": "2M"}}});
    kind.pod("web", "kind-worker", limit, json!({"ports": [{"containerPort": 8080, "hostPort": 81}]}));
    kind.pod("client", "kind-control-plane", json!({}), json!({}));
    kind.apply(&json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
        "spec": {"selector": {"app": "web"}, "ipFamilyPolicy": "RequireDualStack", "ports": [{"port": 80, "targetPort": 8080}]},
    }));
    let web = kind.addresses("web");
    let client = kind.addresses("client");

    let mut stages = Stages::default();
    stages.run("pods, Services and host ports", || every_way_to_web_works(&kind, &client, &web));
    stages.run("a bandwidth limit", || a_megabyte_takes_four_seconds(&kind, &web[0]));
    stages.run("the DNS cache", || the_dns_cache_comes_and_goes(&kind, &client[1]));
    stages.run("policies and the commands", || policies_hold_and_the_commands_work(&kind));
    stages.run("the manual's troubleshooting", || {
        close_web(&kind);
        troubleshooting::every_command_runs(&kind);
    });
    stages.run("the manual's load balancer", || load_balancer::serves_both_families(&kind));
    stages.run("switches between features", || switches::what_is_on_runs_and_what_is_off_is_gone(&kind));
    stages.run("a limited pod's second link goes with it", || {
        kind.sh("kubectl delete pod web");
        kind.prints("docker exec kind-worker ip link | grep -c nwb || true", "0");
    });
    stages.run("the manual's removal", || removal::leaves_a_cluster_that_works_on_kube_proxy_and_another_cni(&kind));
}

/// `client` and `web` are the pods' addresses.
fn every_way_to_web_works(kind: &Kind, client: &[String], web: &[String]) {
    let [entry, worker] = NODES.map(|node| node_addresses(kind, node));
    for family in 0..2 {
        let service = kind.sh(&format!("kubectl get service web -o 'jsonpath={{.spec.clusterIPs[{family}]}}'"));
        kind.fetches("client", &format!("{}:8080", bracketed(&web[family])), &format!("web {}", client[family]));
        kind.fetches("client", &bracketed(&service), &format!("web {}", client[family]));
        kind.fetches("client", &format!("{}:81", bracketed(&worker[family])), &format!("web {}", entry[family]));
    }
}

fn a_megabyte_takes_four_seconds(kind: &Kind, web: &str) {
    let fetch =
        |seconds| kind.sh(&format!("kubectl exec client -- timeout {seconds} wget -qO- {web}:8080/megabyte | wc -c"));
    assert!(fetch(2).parse::<u32>().unwrap() < 700_000);
    assert_eq!(fetch(60), "1000000");
}

fn the_dns_cache_comes_and_goes(kind: &Kind, client: &str) {
    let agent =
        |series: &str| format!("docker exec kind-control-plane curl -s 127.0.0.1:10249/metrics | grep '^{series}'");
    let in_use = agent("nodeweir_dns_cache_in_use") + " | cut -d' ' -f2";
    let resolves = || kind.prints("kubectl exec client -- nslookup -type=a web.default.svc.cluster.local >&2", "");
    kind.sh("kubectl apply -f deploy/dns-cache.yaml");
    kind.prints(&in_use, "1");
    kind.fetches("client", "web.default.svc.cluster.local", &format!("web {client}"));
    kind.sh("docker exec kind-control-plane curl -s 169.254.20.10:9253/metrics | grep '^coredns_cache_misses'");

    // A rolling upgrade loses no connection, and the pins keep the program at work.
    let queries = agent(r#"nodeweir_dns_queries_total.*"cache""#) + " | cut -d' ' -f2";
    let before: u32 = kind.sh(&queries).parse().unwrap();
    // A busy machine may stall a fetch, so each has long. With no second try, a query that is lost still fails it.
    let fetch = r#"RES_OPTIONS="timeout:30 attempts:1" timeout 25 wget -qO- web.default.svc.cluster.local. 2>&1"#;
    let traffic = format!(
        "for _ in $(seq 5000); do [ ! -e /stop ] || exit 0; {fetch} || echo lost at $(date); usleep 20000; done"
    );
    let answers = kind.sh(&format!(
        "kubectl exec client -- sh -c '{traffic}' >/run/answers &
         helm upgrade nodeweir deploy/helm/nodeweir --namespace kube-system --set 'extraArgs={{-v=1}}' >&2
         kubectl -n kube-system rollout status daemonset/nodeweir --timeout 2m >&2
         kubectl exec client -- touch /stop; wait; cat /run/answers"
    ));
    let (good, bad): (Vec<_>, Vec<_>) = answers.lines().partition(|line| line.starts_with("web "));
    assert!(good.len() > 20 && bad.is_empty(), "{} answers, and {bad:?}", good.len());
    resolves();
    assert!(before > 0);
    kind.prints(&format!("[ $({queries}) -gt {before} ] && echo more"), "more");

    kind.sh("kubectl delete -f deploy/dns-cache.yaml");
    kind.prints(&in_use, "0");
    resolves();
}

/// Waits until a policy drops the client's packets, and returns the Service's address.
fn close_web(kind: &Kind) -> String {
    kind.apply(&json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "closed"},
        "spec": {"podSelector": {"matchLabels": {"app": "web"}}},
    }));
    // By address and inside the pod, so that a failure of DNS or of kubectl does not count.
    let service = kind.sh("kubectl get service web -o 'jsonpath={.spec.clusterIP}'");
    let fetch = format!("timeout 2 wget -qO- {service} >/dev/null 2>&1 || echo dropped");
    kind.prints(&format!("kubectl exec client -- sh -c '{fetch}'"), "dropped");
    service
}

fn policies_hold_and_the_commands_work(kind: &Kind) {
    let service = close_web(kind);
    // The control: no policy keeps a node from its own pod.
    kind.prints(&format!("docker exec kind-worker curl -s --max-time 3 http://{service}/ | cut -d' ' -f1"), "web");
    let pod = kind.sh("kubectl -n kube-system get pods -l app.kubernetes.io/name=nodeweir --field-selector spec.nodeName=kind-worker -o name");
    let nodeweir = |arguments: &str| kind.sh(&format!("kubectl -n kube-system exec {pod} -- nodeweir {arguments}"));
    assert!(
        nodeweir("explain default/web --from default/client")
            .contains("ingress DENIED  isolated by NetworkPolicy default/closed")
    );
    assert!(nodeweir("status").contains("default/web"));
    assert!(nodeweir("doctor").lines().all(|line| line.starts_with("ok ")));
}

#[test]
fn the_image_stands_in_for_kube_proxys_and_the_smaller_profiles_install() {
    let kind = Kind::create(json!({"networking": {"kubeProxyMode": "iptables"}, "nodes": [{"role": "control-plane"}]}));
    // The pod network is the reference plugins', so nothing but the swapped image is ours.
    let ipam = json!({"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]});
    kind.install_ptp("kind-control-plane", ipam);
    kind.sh(&format!(
        "kubectl -n kube-system set image daemonset/kube-proxy kube-proxy=localhost/nodeweir:{}
         kubectl -n kube-system rollout status daemonset/kube-proxy --timeout 2m",
        env!("CARGO_PKG_VERSION")
    ));
    kind.wait_for_network();
    kind.pod("web", "kind-control-plane", json!({}), json!({}));
    kind.pod("client", "kind-control-plane", json!({}), json!({}));
    let client = &kind.addresses("client")[0];

    let mut stages = Stages::default();
    stages.run("in kube-proxy's DaemonSet", || {
        kind.sh("kubectl create service nodeport web --tcp 80:8080 --node-port 30080");
        kind.fetches("client", "web.default.svc.cluster.local", &format!("web {client}"));
        kind.prints("docker exec kind-control-plane curl -s 127.0.0.1:30080", "web 10.244.0.1");
        let log = kind.sh("kubectl -n kube-system logs daemonset/kube-proxy");
        assert!(log.contains("wrote all Services") && !log.contains("WARN") && !log.contains("ERROR"), "{log}");
    });
    stages.run("the dra profile", || {
        kind.sh("docker exec kind-control-plane ip link add spare type veth peer name veth0");
        assert_eq!(install_profile(&kind, "dra"), ["pods", "resourceslices"]);
        kind.prints("kubectl get resourceslices -o 'jsonpath={.items[*].spec.devices[*].name}'", "spare");
    });
    stages.run("the service-proxy profile", || {
        kind.sh("kubectl -n kube-system delete daemonset kube-proxy --cascade=foreground");
        assert_eq!(install_profile(&kind, "service-proxy"), ["endpointslices"]);
        kind.sh("kubectl expose pod web --name second --port 80 --target-port 8080");
        kind.fetches("client", "second.default.svc.cluster.local", &format!("web {client}"));
    });
    stages.run("the manual's removal with helm", || {
        let [.., with_helm, _] = removal::steps();
        let (clean, uninstall) = with_helm.split_once('\n').unwrap();
        assert_ne!(removal::traces(&kind, "kind-control-plane"), "");
        kind.sh(&format!(
            "{clean}; kubectl -n kube-system rollout status daemonset/nodeweir-cleanup --timeout 3m; {uninstall}"
        ));
        assert_eq!(removal::traces(&kind, "kind-control-plane"), "");
    });
}

/// Returns which of pods, EndpointSlices and ResourceSlices the agent may list.
fn install_profile(kind: &Kind, profile: &str) -> Vec<&'static str> {
    kind.sh(&format!(
        "helm upgrade --install nodeweir deploy/helm/nodeweir --namespace kube-system -f deploy/helm/nodeweir/profiles/{profile}.yaml
         kubectl -n kube-system rollout status daemonset/nodeweir --timeout 2m
         kubectl -n kube-system exec daemonset/nodeweir -- nodeweir doctor"
    ));
    let may_list = |what: &&str| {
        kind.try_sh(&format!("kubectl auth can-i list {what} --as system:serviceaccount:kube-system:nodeweir")).is_ok()
    };
    ["pods", "endpointslices", "resourceslices"].into_iter().filter(may_list).collect()
}
