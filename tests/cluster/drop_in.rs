//! What operators and their tools see: kube-proxy's interface, and the chart's values.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::process::Command;

use nodeweir_lab::*;

/// A JSON value with each time blanked.
fn shape(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields.into_iter().map(|(key, value)| (key, shape(value))).collect(),
        Value::String(text) if text.ends_with('Z') => "a time".into(),
        other => other,
    }
}

fn summary(host: &Host, to: SocketAddr, path: &str) -> Option<(u16, Value, BTreeSet<String>)> {
    let reply = host.get(to, path)?;
    let headers = reply.headers.lines().filter(|line| line.starts_with("x-") || line.starts_with("content-type"));
    Some((reply.status, shape(reply.json()), headers.map(Into::into).collect()))
}

#[test]
fn health_routes_answer_as_kube_proxys_do() {
    let cluster = Cluster::start();
    let nodes = [cluster.node("ours", Proxy::Nodeweir), cluster.node("theirs", Proxy::KubeProxy)];
    let outside = cluster.host("outside", Subnet::Near);
    let agree = |family, port, path, status| {
        eventually("they agree", || {
            let [ours, theirs] = nodes.each_ref().map(|node| summary(&outside, node.at(family, port), path));
            println!("{path}: {ours:?} and {theirs:?}");
            ours == theirs && ours.is_some_and(|reply| reply.0 == status)
        });
    };
    agree(V4, 10256, "/healthz", 200);
    agree(V6, 10256, "/livez", 200);

    let pods = nodes.each_ref().map(|node| node.pod(&format!("on-{}", node.name)));
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"});
    let web = cluster.service("web", json!({"spec": spec}), &[]);
    let health = web.number("/spec/healthCheckNodePort");
    agree(V4, health, "/healthz", 503);
    web.set_pods(&pods.each_ref());
    agree(V4, health, "/any", 200);
    agree(V6, health, "/", 200);

    for node in &nodes {
        let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
        cluster.api.patch(&format!("/api/v1/nodes/{}", node.name), json!({"spec": {"taints": [taint]}}));
    }
    agree(V4, 10256, "/healthz", 503);
    agree(V4, 10256, "/livez", 200);
    agree(V4, health, "/", 200);

    let draining = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    web.set_slice("main", &pods.each_ref().map(|pod| pod.endpoint(draining.clone())));
    agree(V4, health, "/", 503);
    web.delete();
    eventually("the port closes", || outside.get(nodes[0].at(V4, health), "/").is_none());
    agree(V4, 10256, "/livez", 200);
}

#[test]
fn metrics_and_sysctls_are_kube_proxys() {
    let cluster = Cluster::start();
    let flags = ["--conntrack-tcp-be-liberal", "--conntrack-udp-timeout=41s", "--conntrack-udp-timeout-stream=3m"];
    let nodes = [("ours", Proxy::Nodeweir), ("theirs", Proxy::KubeProxy)].map(|(name, proxy)| {
        // The fast path sets sysctls of its own.
        let own: &[_] = if proxy == Proxy::Nodeweir { &["--fast-path=false"] } else { &[] };
        cluster.node_with(name, proxy, &[&flags, own].concat())
    });
    let pod = nodes[0].pod("web");
    let web = cluster.service("web", json!({}), &[&pod]);
    let local = |node: &Node, path| node.get("127.0.0.1:10249".parse().unwrap(), path).unwrap().body;
    let [ours, theirs] = nodes.each_ref().map(|node| {
        for family in Family::ALL {
            node.reaches(Udp, web.cluster_ip(family), &["web"]);
        }
        for path in ["/healthz", "/livez"] {
            node.get("127.0.0.1:10256".parse().unwrap(), path).unwrap();
        }
        assert_eq!([local(node, "/proxyMode"), local(node, "/healthz")], ["nftables", "ok"]);
        // Types, and series with their labels and buckets.
        let series = |line: &str| match line.strip_prefix("# TYPE ") {
            Some(declaration) => declaration.to_owned(),
            None => {
                let mut words: Vec<_> = line.rsplit_once(' ').unwrap().0.split(['{', ',', '}']).collect();
                words[1..].sort_unstable();
                words.join(" ")
            }
        };
        let metrics = local(node, "/metrics");
        metrics
            .lines()
            .filter(|line| line.contains("kubeproxy_") && !line.starts_with("# HELP"))
            .map(series)
            .collect::<BTreeSet<_>>()
    });
    assert!(theirs.len() > 100);
    assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), [""; 0]);

    let [ours, theirs] =
        nodes.each_ref().map(|node| node.sh("cd /proc/sys/net/netfilter; grep . *_timeout* *_liberal"));
    assert_eq!(ours, theirs);
    assert!(ours.contains("nf_conntrack_udp_timeout:41"));
}

#[test]
fn kubeadms_configuration_file_is_honoured() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let pod = node.pod("web");
    let web = cluster.service("web", json!({}), &[&pod]);
    let text = include_str!("../../agent/src/options/kubeadm.yaml")
        .replace("/var/lib/kube-proxy/kubeconfig.conf", node.kubeconfig.to_str().unwrap())
        .replace("masqueradeAll: false", "masqueradeAll: true");
    let path = cluster.path("config.conf");
    std::fs::write(&path, text.clone() + "colour: blue\n").unwrap();
    node.start_agent(&["--config", path.to_str().unwrap()]);
    client.is_seen_as(Tcp, web.cluster_ip(V4), &pod, node.gateway(V4));
    assert_eq!(node.agent().lines_with("unknown field").len(), 1);
    assert!(node.agent().logs("unknown field").contains("colour"));

    std::fs::write(&path, text).unwrap();
    assert!(!node.agent.as_mut().unwrap().exit().success());
    node.agent().logs("exiting to be restarted");
}

#[test]
fn every_flag_of_kube_proxy_is_accepted() {
    let lab = Lab::enter();
    let help = run(lab.router.command(cache("kind/k8s/bin/kube-proxy")).arg("--help"));
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --").or(line.strip_prefix("  -v, --")));
    let flags: Vec<_> = flags.map(|line| line.split(' ').next().unwrap()).collect();
    assert!(flags.len() > 50);
    for flag in flags {
        let said = output(lab.router.command(binary("nodeweir")).args(["agent", &format!("--{flag}"), "--help"]));
        assert!(!said.unwrap_or_else(|error| error).contains("unexpected argument"), "--{flag}");
    }
}

/// The objects that the chart makes of `values`, or helm's complaint.
pub fn chart(values: &Value) -> Result<Vec<Value>, String> {
    chart_with(values, &[])
}

/// `flags` go to `helm template`.
pub fn chart_with(values: &Value, flags: &[&str]) -> Result<Vec<Value>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, values.to_string()).unwrap();
    let mut helm = Command::new("helm");
    helm.args("template nodeweir deploy/helm/nodeweir --namespace kube-system --values".split(' ')).arg(file.path());
    Ok(serde_saphyr::from_multiple(&output(helm.args(flags).current_dir(project()))?).unwrap())
}

#[test]
fn each_value_of_the_chart_lands_in_the_api_server() {
    let cluster = Cluster::start();
    let install = |values: Value| chart(&values).unwrap().iter().map(|it| cluster.api.apply(it)).collect::<Vec<_>>();
    let daemon_set =
        |name: &str| cluster.api.get(&format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{name}"))["spec"].take();
    let stock = daemon_set("nodeweir");
    assert_eq!(stock["selector"], json!({"matchLabels": {"app.kubernetes.io/name": "nodeweir"}}));

    let digest = format!("sha256:{}", "0".repeat(64));
    let term = json!({"matchExpressions": [{"key": "edge", "operator": "DoesNotExist"}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    let variable = json!({"name": "NO_PROXY", "value": "a, b: c"});
    let mount = json!({"name": "x", "mountPath": "/x"});
    let volume = json!({"name": "x", "emptyDir": {}});
    let values = json!({
        "image": {"repository": "registry.test/nodeweir", "tag": "1", "digest": digest},
        "imagePullSecrets": [{"name": "one"}, "two"], "affinity": affinity, "priorityClassName": "high",
        "podAnnotations": {"scrape": true, "port": 10249, "note": "a: \"b\"\n"}, "podLabels": {"tier": 1},
        "extraEnv": [variable], "extraVolumes": [volume], "extraVolumeMounts": [mount],
        "updateStrategy": {"rollingUpdate": {"maxUnavailable": 3}}, "logLevel": "debug", "openFirewall": false,
        "podNetwork": {"underlay": "vxlan", "mtu": 1400, "masqueradePorts": "keep", "binDir": "/home/cni",
            "encryption": "wireguard", "wireguardPort": 51000},
        "dns": {"addresses": ["fd00::a", "169.254.0.9"], "cache": {"enabled": true, "image": "registry.test/dns"}},
        "services": {"ipvsScheduler": "mh"}, "flowLog": true, "clusterCidrs": ["10.244.0.0/16", "fd00:244::/48"],
        "metrics": {"enabled": true}, "bgp": {"restartTime": "5m", "secrets": ["top", "spine"]},
        "networkPolicy": {"allowAudit": true, "domainNameGrace": "1m30s"},
    });
    // Over the stock manifest, where the server would refuse another selector.
    let objects = install(values.clone());
    install(merge(values.clone(), json!({"cleanup": true})));
    let [agent, cache, cleanup] = ["nodeweir", "nodeweir-dns-cache", "nodeweir-cleanup"].map(daemon_set);
    let [pod, cache, cleanup] = [&agent, &cache, &cleanup].map(|spec| &spec["template"]["spec"]);
    for pod in [pod, cache, cleanup] {
        assert_eq!(pod["imagePullSecrets"], json!([{"name": "one"}, {"name": "two"}]));
        assert_eq!([&pod["affinity"], &pod["priorityClassName"]], [&affinity, &json!("high")]);
    }
    for container in [pod, cleanup].iter().flat_map(|pod| [&pod["initContainers"][0], &pod["containers"][0]]) {
        assert_eq!(container["image"], format!("registry.test/nodeweir:1@{digest}"));
    }
    let has = |list: &Value, item: &Value| assert!(list.as_array().unwrap().contains(item), "no {item} in {list}");
    let container = &pod["containers"][0];
    has(&container["env"], &variable);
    has(&container["volumeMounts"], &mount);
    has(&pod["volumes"], &volume);
    let flags = "--underlay=vxlan --pod-mtu=1400 --masquerade-ports=keep --open-firewall=false --v=4 \
        --metrics-bind-address=0.0.0.0:10249 --domain-name-grace=1m30s --allow-network-policy-audit --flow-log \
        --encryption=wireguard --wireguard-port=51000 --proxy-mode=ipvs --ipvs-scheduler=mh \
        --cluster-cidr=10.244.0.0/16,fd00:244::/48 --bgp-restart-time=5m";
    for flag in flags.split(' ') {
        has(&container["args"], &json!(flag));
        assert!(!stock.to_string().contains(flag.split_inclusive('=').next().unwrap()), "{flag} is passed by default");
    }
    assert_eq!(container["ports"][0]["name"], "metrics");
    let secrets_rule = |objects: &[Value]| {
        let mut rules = objects.iter().filter_map(|it| it["rules"].as_array()).flatten();
        rules.find(|rule| rule["resources"] == json!(["secrets"])).cloned()
    };
    assert_eq!(secrets_rule(&objects).unwrap()["resourceNames"], json!(["top", "spine"]));
    // A rule with no names would allow all.
    assert_eq!(secrets_rule(&chart(&json!({"bgp": {"secrets": []}})).unwrap()), None);
    assert!(json!(chart(&json!({"bgp": {"enabled": false}})).unwrap()).to_string().contains("--bgp=false"));
    assert_eq!(agent["updateStrategy"]["rollingUpdate"], json!({"maxSurge": 0, "maxUnavailable": 3}));
    let metadata = &agent["template"]["metadata"];
    assert_eq!(metadata["labels"]["tier"], "1");
    assert_eq!(["scrape", "port", "note"].map(|key| &metadata["annotations"][key]), ["true", "10249", "a: \"b\"\n"]);
    assert_eq!(cache["containers"][0]["image"], "registry.test/dns");
    let corefile = objects.iter().find_map(|it| it["data"]["Corefile"].as_str()).unwrap();
    assert!(corefile.contains("bind fd00::a 169.254.0.9\n") && corefile.contains("[fd00::a]:9253"), "{corefile}");
    let lock = json!({"name": "xtables-lock", "hostPath": {"path": "/run/xtables.lock", "type": "FileOrCreate"}});
    let plugins = json!({"name": "cni-bin", "hostPath": {"path": "/home/cni", "type": "DirectoryOrCreate"}});
    has(&cleanup["volumes"], &lock);
    has(&cleanup["volumes"], &plugins);

    let others = json!({"services": {"enabled": false}, "updateStrategy": {"type": "OnDelete"}, "logLevel": 2});
    for (names, name) in [(json!({"nameOverride": "net"}), "nodeweir-net"), (json!({"fullnameOverride": "no"}), "no")] {
        let objects = install(merge(others.clone(), names));
        assert!(objects.iter().all(|it| it["metadata"]["name"].as_str().unwrap().trim_end_matches("-bgp") == name));
        let binding = objects.iter().find(|it| it["kind"] == "ClusterRoleBinding").unwrap();
        let spec = daemon_set(name);
        let pod = &spec["template"]["spec"];
        assert_eq!(
            [&binding["roleRef"]["name"], &binding["subjects"][0]["name"], &pod["serviceAccountName"]],
            [name; 3]
        );
        assert_eq!([&spec["selector"], &spec["updateStrategy"]["type"]], [&stock["selector"], &json!("OnDelete")]);
        has(&pod["containers"][0]["args"], &json!("--v=2"));
        has(&pod["volumes"], &lock);
    }
}

#[test]
fn the_chart_does_without_its_newer_values_and_names_a_bad_one() {
    // `helm upgrade --reuse-values` knows only those of the first release, and null removes a default.
    let newer = "imagePullSecrets affinity podAnnotations podLabels extraEnv extraVolumes extraVolumeMounts cleanup \
        priorityClassName updateStrategy nameOverride fullnameOverride logLevel metrics openFirewall flowLog \
        clusterCidrs";
    let nested = json!({
        "services": {"ipvsScheduler": null},
        "image": {"digest": null}, "dns": {"cache": null}, "networkPolicy": {"allowAudit": null, "domainNameGrace": null},
        "podNetwork": {"underlay": null, "mtu": null, "masqueradePorts": null, "encryption": null, "wireguardPort": null},
    });
    let released = merge(newer.split(' ').map(|key| (key, Value::Null)).collect(), nested);
    assert_eq!(chart(&released).unwrap(), chart(&json!({})).unwrap());

    for (values, named) in [
        (json!({"podNetwork": {"mtu": 100}}), "mtu"),
        (json!({"services": {"ipvsScheduler": "lc"}}), "ipvsScheduler"),
        (json!({"podNetwork": {"encryption": true}}), "encryption"),
        (json!({"podNetwork": {"enabled": false, "encryption": "wireguard"}}), "podNetwork.enabled"),
        (json!({"clusterCidrs": ["10.244.0.0"]}), "clusterCidrs"),
        (json!({"image": {"digest": "latest"}}), "digest"),
        (json!({"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}), "maxSurge"),
        (json!({"podLabels": {"app.kubernetes.io/name": "other"}}), "podLabels"),
        (json!({"dns": {"enabled": false, "cache": {"enabled": true}}}), "dns.enabled"),
    ] {
        assert!(chart(&values).unwrap_err().contains(named), "{values}");
    }
}
