//! `kubectl nodeweir`, with the real kubectl for all but `exec`, which needs a kubelet. The kind tier runs that too.

use std::process::Command;

use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

/// Gives each node an agent's pod, and puts a `kubectl` on the router's path whose `exec` runs on that node.
fn install(cluster: &Cluster, namespace: &str, nodes: &[&Node]) {
    for node in nodes {
        let labels =
            json!({"metadata": {"labels": {"app.kubernetes.io/name": "nodeweir"}}, "spec": {"hostNetwork": true}});
        let pod = cluster.api.apply(&merge(pod_object(node, &format!("{namespace}/agent-{}", node.name)), labels));
        cluster.api.patch(&(Api::path(&pod) + "/status"), pod_status(node));
    }
    let (kubectl, program, plugin) =
        (cache("kind/bin/kubectl"), binary("nodeweir"), project().join("deploy/kubectl-nodeweir"));
    let kubeconfig = Api::kubeconfig("admin", Api::URL);
    let script = format!(
        r#"#!/bin/bash
        [ "$3" = exec ] || exec {kubectl:?} --kubeconfig {kubeconfig:?} --cache-dir /run/lab/kubectl "$@"
        node=${{5#agent-}} state=()
        [ ! -e "/run/lab/$node/before-exec" ] || source "/run/lab/$node/before-exec"
        [ "${{10}}" = version ] || state=(--state-dir "/run/lab/$node/state-dir")
        exec nsenter "--net=/run/netns/$node" {program:?} "${{@:10}}" "${{state[@]}}""#
    );
    cluster.router.sh("mkdir -p /run/lab/router/tools");
    std::fs::write("/run/lab/router/tools/kubectl", script).unwrap();
    cluster.router.sh(&format!(
        "cd /run/lab/router/tools; chmod +x kubectl; ln -s {plugin:?} .; ln -s {plugin:?} kubectl_complete-nodeweir"
    ));
}

/// Shell commands that stand for what the API server, the kubelet or another version of the agent does in an `exec`.
fn before_exec(node: &Node, script: &str) {
    std::fs::write(format!("/run/lab/{}/before-exec", node.name), script).unwrap();
}

fn command(cluster: &Cluster, arguments: &str) -> Command {
    let mut command = cluster.router.command("kubectl-nodeweir");
    command.args(arguments.split(' '));
    command
}

#[test]
fn the_plugin_asks_one_node_or_all_and_joins_their_answers() {
    let cluster = Cluster::start();
    let [a, mut b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &["--network-policy"]));
    install(&cluster, "kube-system", &[&a, &b]);
    let plugin = |arguments: &str| output(&mut command(&cluster, arguments));
    let json_of = |arguments: &str| serde_json::from_str::<Value>(&plugin(arguments).unwrap()).unwrap();
    let client = cluster.pod(&a, "default/client", json!({}));
    let web = cluster.pod(&b, "default/web", json!({}));
    let service = cluster.service("web", json!({}), &[&web]);
    client.reaches(Tcp, service.cluster_ip(V4), &["web"]);

    let all = json_of("status -o json");
    assert_eq!([&all[0]["node"], &all[1]["node"], &json_of("doctor --node=b -ojson")["node"]], ["a", "b", "b"]);
    let version = format!("nodeweir {}", env!("CARGO_PKG_VERSION"));
    assert_eq!(plugin("version").unwrap(), format!("==> a\n{version}\n\n==> b\n{version}"));
    assert!(plugin("explain default/web --from default/client").unwrap().ends_with("Verdict: allowed"));
    assert_eq!(json_of("explain default/web --from kube-system/agent-b --output json")["verdict"], "allowed");

    let follower = cluster.router.spawn("plugin", &mut command(&cluster, "flows -f --verdict dropped,refused"));
    let followers = || [&a, &b].map(|node| node.status()["flows"][0]["followers"].take());
    eventually_eq(followers, [1, 1]);
    cluster.api.apply(&policy("default", "closed", json!({"podSelector": app("web")})));
    client.becomes_blocked(Tcp, service.cluster_ip(V4), (&b, web.at(V4, PORT)));
    assert!(follower.logs(" b dropped TCP default/client").contains("NetworkPolicy default/closed"));
    assert_eq!(client.ask(Tcp, (service.cluster_ip(V4).ip(), 81).into()), Outcome::Refused);
    follower.logs(" a refused TCP default/client");
    // Even a plugin that is killed leaves nothing running in the agents' pods.
    drop(follower);
    eventually_eq(followers, [0, 0]);
    let flows = plugin("flows --pod default/client").unwrap();
    assert!(flows.lines().is_sorted() && flows.contains(" b dropped ") && flows.contains(" a refused "), "{flows}");

    let text = plugin("explain default/web --from default/client").unwrap();
    let verdict = "Verdict: dropped\n  On Node b: ingress denied: isolated by NetworkPolicy default/closed, \
        and no rule allows it";
    assert!(
        text.ends_with(verdict) && text.matches("Verdict").count() == 1 && text.starts_with("On Node a: "),
        "{text}"
    );

    a.sysctl("net/ipv4/ip_forward", 0);
    assert!(plugin("doctor --verbose").unwrap_err().contains("a: nodeweir: found a fault in: forwarding"));
    for (arguments, error) in [
        ("status --node c", "no agent runs on Node c"),
        ("status -n default", "no agent runs in namespace default"),
        ("flows -n default", "use --pod-namespace default"),
        ("flows --pod default/none", "there is no pod default/none"),
        ("flows --pod-namespace none", "there is no namespace none"),
        ("status --timeout 1m", "--timeout needs a number of seconds"),
        ("flows --pod kube-system/agent-a", "is on the host's network"),
        ("status --node", "--node needs a value"),
        ("restart", "there is no command restart"),
        ("explain default/none --from default/client", "no Service default/none"),
        ("explain default/web --from default/none", "not found"),
    ] {
        assert!(plugin(arguments).unwrap_err().contains(error), "{arguments}");
    }
    b.agent = None;
    let text = plugin("explain default/web --from default/client").unwrap();
    assert!(text.contains("Verdict: undecided\n  The rest is up to Node b, but no agent answers"), "{text}");
    cluster.api.delete("/api/v1/namespaces/kube-system/pods/agent-b");
    assert!(plugin("explain default/web --from default/client").unwrap().ends_with("its agent cannot be asked"));

    let complete = |words: &[&str]| run(cluster.router.command("kubectl_complete-nodeweir").args(words));
    let completions = [&["f"][..], &["flows", "--f"], &["flows", "--node", ""], &["flows", "--pod", "default/w"]];
    assert_eq!(completions.map(complete), ["flows\n:4", "--follow\n:4", "a\n:4", "default/web\n:4"]);
}

#[test]
fn the_summary_has_each_problem_once_and_misses_no_node() {
    let cluster = Cluster::start();
    let mut nodes = ["a", "b", "c"].map(|name| cluster.node(name, Proxy::Nodeweir));
    cluster.namespace("network", json!({}));
    install(&cluster, "network", &nodes.each_ref());
    let [a, b, c] = &mut nodes;
    let plugin = |arguments: &str| output(&mut command(&cluster, arguments));
    // A tenant's pod with the agents' label is none of them.
    let labels = json!({"metadata": {"labels": {"app.kubernetes.io/name": "nodeweir"}}});
    cluster.api.apply(&merge(pod_object(a, "default/impostor"), labels));
    eventually_eq(|| plugin("doctor"), Ok("ok  3 of 3 nodes: no check finds a problem".to_owned()));
    assert_eq!(plugin("status").unwrap(), "ok  3 of 3 nodes: every feature is ready");
    assert!(plugin("status --verbose").unwrap().contains("==> c\nnodeweir "));

    [&a, &b]
        .iter()
        .for_each(|node| drop(node.sh(&format!("touch {}/10-old.conf", node.folder("cni-conf-dir").display()))));
    let expected = "\
warning  rival-cni  10-old.conf is unused, but its agent may still write routes
                    On a, b
                    Fix: uninstall that plugin and delete its file
ok       1 of 3 nodes: no check finds a problem";
    assert_eq!(plugin("doctor").unwrap(), expected);

    c.agent = None;
    assert!(plugin("doctor --node c -o json").unwrap_err().contains("no agent answers"));
    for command in ["doctor", "status"] {
        let text = plugin(command).unwrap_err();
        assert!(
            text.starts_with("FAULT    agent") && text.contains("no agent answers") && text.contains("On c\n"),
            "{text}"
        );
    }

    // As after a change of the nodeSelector. No agent can run on Windows.
    cluster.api.delete("/api/v1/namespaces/network/pods/agent-c");
    let windows = json!({"name": "windows", "labels": {"kubernetes.io/os": "windows"}});
    cluster.api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": windows}));
    for arguments in ["doctor", "doctor --verbose"] {
        let text = plugin(arguments).unwrap_err();
        assert!(
            text.contains("no agent runs on the Node") && text.contains("On c\n") && !text.contains("windows"),
            "{text}"
        );
    }
    let text = plugin("doctor -o json").unwrap_err();
    let report: Value = serde_json::Deserializer::from_str(&text).into_iter().next().unwrap().unwrap();
    assert_eq!([&report[2]["node"], &report[2]["checks"][0]["result"]], ["c", "fault"]);
    assert!(plugin("status").unwrap().contains("no agent runs on the Node"));
    plugin("doctor --node a").unwrap();
}

#[test]
fn the_summary_tells_why_a_node_cannot_be_asked() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| cluster.node(name, Proxy::Nodeweir));
    install(&cluster, "kube-system", &[&a, &b]);
    let plugin = |arguments: &str| output(&mut command(&cluster, arguments));

    before_exec(&a, "echo $$ >/run/lab/a/hung; exec sleep 600");
    let text = plugin("status --timeout 5").unwrap_err();
    assert!(text.contains("no answer in 5 seconds") && text.contains("On a\n") && text.contains("1 of 2"), "{text}");
    eventually_eq(|| output(a.command("bash").args(["-c", "kill -0 $(</run/lab/a/hung)"])).is_ok(), false);

    for node in [&a, &b] {
        before_exec(node, r#"echo "Error from server (Forbidden): pods \"$5\" is forbidden" >&2; exit 1"#);
    }
    let text = plugin("doctor").unwrap_err();
    assert!(text.contains("On a, b\n") && text.contains("the right to create pods/exec"), "{text}");

    // Half-way through a rollout.
    before_exec(&a, r#"[[ $* != *--brief* ]] || { echo "error: unexpected argument '--brief' found" >&2; exit 2; }"#);
    before_exec(&b, "");
    let text = plugin("status").unwrap();
    assert!(text.contains("too old to sum up") && text.contains("1 of 2 nodes"), "{text}");
    a.sysctl("net/ipv4/ip_forward", 0);
    assert!(plugin("doctor").unwrap_err().contains("found a fault in: forwarding"));
}

#[test]
fn the_plugin_finds_pods_that_an_agent_does_not_know() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| cluster.node(name, Proxy::Nodeweir));
    install(&cluster, "kube-system", &[&a, &b]);
    let plugin = |arguments: &str| output(&mut command(&cluster, arguments));
    cluster.namespace("shop", json!({}));
    let client = cluster.pod(&a, "shop/client", json!({}));
    let container = json!({"name": "main", "image": "none", "ports": [{"containerPort": 5432}]});
    let db = cluster.pod(&b, "default/db", json!({"spec": {"containers": [container]}}));
    for (target, port) in [("default/db", 5432), ("pod/default/db:81", 81)] {
        let text = plugin(&format!("explain --from shop/client {target}")).unwrap();
        assert!(
            text.contains(&format!("{}/TCP of pod default/db", db.at(V6, port))) && text.ends_with("Verdict: allowed"),
            "{text}"
        );
    }

    let container = json!({"name": "main", "image": "none", "ports": [{"containerPort": 53, "protocol": "UDP"}]});
    cluster.pod(&b, "default/resolver", json!({"spec": {"containers": [container]}}));
    let explain = || plugin("explain --from shop/client default/resolver");
    assert!(explain().unwrap().contains(":53/UDP of pod default/resolver"));
    cluster.api.patch("/api/v1/namespaces/default/pods/resolver/status", json!({"status": {"phase": "Succeeded"}}));
    assert!(explain().unwrap_err().contains("pod default/resolver has ended"));
    cluster.api.apply(&pod_object(&b, "default/pending"));
    assert!(plugin("flows --pod default/pending").unwrap_err().contains("none of these agents knows a pod"));

    let empty = cluster.service("empty", json!({}), &[]);
    client.reaches(Tcp, empty.cluster_ip(V4), &["refused"]);
    a.records(json!({"client": "shop/client"}));
    for (flags, has_flow) in [
        ("--pod-namespace shop --since 1h", true),
        ("--pod-namespace default", false),
        ("--since 0s", false),
        ("--pod default/db", false),
    ] {
        assert_eq!(plugin(&format!("flows {flags}")).unwrap().contains("shop/client"), has_flow, "{flags}");
    }
    // The flows of a pod outlast it.
    client.remove();
    cluster.api.delete("/api/v1/namespaces/shop/pods/client");
    assert!(plugin("flows --pod shop/client").unwrap().contains("refused"));
}

#[test]
fn the_chart_says_what_to_do_next() {
    let mut helm = Command::new("helm");
    helm.args(["install", "nodeweir", "--namespace", "network", "--dry-run=client"]);
    let text = run(helm.arg(project().join("deploy/helm/nodeweir")));
    let notes = text.split("NOTES:").nth(1).unwrap();
    assert!(notes.contains("kubectl nodeweir doctor") && notes.contains("network pod-security"), "{notes}");
}

#[test]
fn bash_completes_the_commands_and_their_flags() {
    let complete = |line: &str| {
        let script = r#"source <("$0" completion bash); COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _nodeweir nodeweir "${*: -1}" "${*: -2:1}"; echo "${COMPREPLY[*]}""#;
        run(Command::new("bash").args(["-c", script]).arg(binary("nodeweir")).args(line.split(' ')))
    };
    let lines = ["nodeweir fl", "nodeweir flows --verdict dr", "nodeweir agent --flow"];
    assert_eq!(lines.map(complete), ["flows", "dropped", "--flow-log"]);
}
