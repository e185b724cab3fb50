//! `nodeweir flows`, `--flow-log` and the counters of drops.

use std::net::{SocketAddr, SocketAddrV6};

use nodeweir_lab::policy::{app, audited, cluster_policy, deny_all, everywhere, pods, policy};
use nodeweir_lab::*;

const NONE: [Value; 0] = [];
const POLICY: [&str; 1] = ["--network-policy"];

pub fn dropped(node: &Node, namespace: &str, direction: &str, reason: &str) -> f64 {
    let labels = format!(r#"namespace="{namespace}",direction="{direction}",reason="{reason}""#);
    node.metric(&format!("nodeweir_dropped_packets_total{{{labels}}}"))
}

#[test]
fn a_drop_names_its_pods_its_service_and_its_policies_after_the_fact() {
    let cluster = Cluster::with_cluster_policies();
    let [a, b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &POLICY));
    cluster.namespace("shop", json!({}));
    let [client, near] = ["shop/client", "default/near"].map(|name| cluster.pod(&a, name, json!({})));
    let far = cluster.pod(&b, "default/far", json!({}));
    let [to_near, to_far] = [&near, &far].map(|pod| cluster.service(&pod.name, json!({}), &[pod]));
    client.reaches(Tcp, to_far.cluster_ip(V4), &["far"]);
    // Conntrack must remember this flow until the policies are in force, however slow the machine.
    a.sysctl("net/netfilter/nf_conntrack_udp_timeout", 600);
    let [caller, callee] = [(&client, 9001), (&near, 9002)].map(|(pod, port)| pod.bind_udp(port));
    caller.send_to(b"early", near.at(V4, 9002)).and_then(|_| callee.recv(&mut [0; 8])).unwrap();
    assert_eq!((a.flows("--verdict allowed"), b.flows("")), (vec![], vec![]), "allowed flows are not recorded unasked");

    cluster.api.apply(&deny_all("default"));
    cluster.api.apply(&policy("default", "other-port", json!({"ingress": [{"ports": [{"port": 1}]}]})));
    for (family, protocol) in [(V4, Tcp), (V6, Udp), (V4, Sctp)] {
        let to = to_near.cluster_ip(family);
        client.becomes_blocked(protocol, to, (&a, near.at(family, PORT)));
        a.records(json!({
            "node": "a", "verdict": "dropped", "protocol": protocol.name(), "cause": "policy", "direction": "ingress",
            "client": "shop/client", "clientAddress": client.address(family), "server": "default/near",
            "service": "default/near", "address": to.ip(), "port": 80, "endpoint": near.at(family, PORT),
        }));
    }
    a.records(json!({"policies": ["default/deny", "default/other-port"], "rule": null}));
    client.becomes_blocked(Tcp, to_far.cluster_ip(V4), (&b, far.at(V4, PORT)));
    b.records(json!({"verdict": "dropped", "client": "shop/client", "server": "default/far", "port": PORT}));

    // A server's packet on a connection that is now forbidden still shows who the client is.
    callee.send_to(b"late", client.at(V4, 9001)).unwrap();
    a.records(json!({"client": "shop/client", "clientPort": 9001, "server": "default/near", "port": 9002}));

    // The rule for port 1 must not be taken to allow a protocol without ports.
    client.try_sh(&format!("busybox ping -c 1 -W 1 {}", near.address(V4))).unwrap_err();
    let ping = a.records(json!({"protocol": "ICMP", "port": null, "server": "default/near"}));
    assert_eq!(ping["policies"], json!(["default/deny", "default/other-port"]));

    let rules = json!([{"name": "no\tway", "action": "Deny", "to": [everywhere()]}]);
    cluster.api.apply(&cluster_policy("closed", "Admin", 1, json!({"subject": pods("client"), "egress": rules})));
    let _server = a.serve(PORT);
    for to in [to_far.cluster_ip(V6), a.at(V4, PORT)] {
        eventually("the egress is denied", || {
            client.udp(Family::of(to.ip())).send_to(b"?", to).unwrap();
            a.flows("").iter().any(|flow| flow["address"] == json!(to.ip()) && flow["direction"] == "egress")
        });
        let flow = a.records(json!({"address": to.ip(), "direction": "egress", "policies": ["closed"]}));
        assert!(a.sh("nft list ruleset").contains(flow["rule"].as_str().unwrap()));
    }

    let text = a.run("flows --verdict dropped --pod default/far").unwrap();
    let (time, line) = text.lines().last().unwrap().split_once(' ').unwrap();
    let port = &a.flows("--pod default/far").pop().unwrap()["clientPort"];
    let expected = format!(
        "a dropped UDP shop/client ([{}]:{port}) -> default/far ({}) via Service default/far ({}): egress: \
         rule 1 (\"no\\tway\") of ClusterNetworkPolicy closed in the Admin tier",
        client.address(V6),
        far.at(V6, PORT),
        to_far.cluster_ip(V6)
    );
    assert_eq!((time.len(), line), ("2026-01-02T03:04:05.678Z".len(), &*expected));
    assert!(text.lines().all(|line| line.contains("default/far")));
    assert!(b.flows("--verdict refused,audit").is_empty());
    assert!(a.run("flows --pod default/nobody").unwrap_err().contains("knows no pod default/nobody"));
    assert!(a.run("flows --verdict perhaps").unwrap_err().contains("possible values"));
    assert!(a.run("flows --pod client").unwrap_err().contains("--pod"));
    let all = a.flows("");
    for (namespace, direction) in [("default", "ingress"), ("shop", "egress")] {
        let records = all.iter().filter(|flow| flow["direction"] == direction && flow["cause"] == "policy").count();
        eventually_eq(|| dropped(&a, namespace, direction, "policy") >= records as f64, true);
    }
}

#[test]
fn refusals_and_other_drops_name_their_cause() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| cluster.node(name, Proxy::Nodeweir));
    let outside = cluster.host("outside", Subnet::Near);
    let [client, victim] = ["default/client", "default/victim"].map(|name| cluster.pod(&a, name, json!({})));
    let far = cluster.pod(&b, "default/far", json!({}));
    let ranges = ["198.51.100.0/24"];
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ranges});
    let empty = cluster.service("empty", json!({}), &[]);
    let elsewhere = cluster.service("far", json!({"spec": spec}), &[&far]);
    let balancer: SocketAddr = "203.0.113.7:80".parse().unwrap();
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": balancer.ip()}]}}});
    cluster.api.patch(&(Api::path(&elsewhere.object) + "/status"), status);
    client.reaches(Tcp, elsewhere.cluster_ip(V4), &["far"]);

    for family in Family::ALL {
        let to = empty.cluster_ip(family);
        for (port, cause) in [(80, "no-endpoints"), (81, "unknown-port")] {
            client.reaches(Tcp, (to.ip(), port).into(), &["refused"]);
            a.records(json!({
                "verdict": "refused", "cause": cause, "client": "default/client", "service": "default/empty",
                "address": to.ip(), "port": port, "endpoint": null,
            }));
        }
    }
    let unallocated = "10.96.0.222:80".parse().unwrap();
    for (host, to, cause, service) in [
        (&outside, elsewhere.node_port(&a, V4), "no-local-endpoints", json!("default/far")),
        (&client.host, balancer, "source-ranges", json!("default/far")),
        (&client.host, unallocated, "unallocated-address", json!(null)),
    ] {
        eventually(cause, || {
            host.udp(V4).send_to(b"?", to).unwrap();
            a.flows("").iter().any(|flow| flow["cause"] == cause)
        });
        a.records(json!({"verdict": "dropped", "cause": cause, "service": service, "clientAddress": host.address(V4)}));
    }

    for _ in 0..3 {
        client.forge(victim.address(V4)).send_to(b"forged", far.at(V4, PORT)).unwrap();
    }
    a.records(json!({"cause": "forged-source", "client": "default/client", "clientAddress": victim.address(V4)}));
    assert_eq!(a.flows("--pod default/victim"), NONE, "the owner of the address has sent nothing");
    eventually_eq(|| dropped(&a, "default", "egress", "forged-source"), 3.0);
    outside.udp(V4).send_to(&[8, 0, 0, 0, 0, 0x6e, 0x77, 0], a.at(V4, 4789)).unwrap();
    a.records(json!({"cause": "forged-tunnel", "client": null, "clientAddress": outside.address(V4)}));
    eventually_eq(|| dropped(&a, "", "", "forged-tunnel"), 1.0);
}

#[test]
fn a_new_pods_link_local_packets_are_no_forgeries() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let pod = cluster.pod(&node, "default/new", json!({}));
    // The node's end of a new link has no link-local route yet.
    let link = node.link_of(&pod);
    node.sh(&format!("ip -6 route flush dev {link} root fe80::/10"));
    pod.ip("address add fe80::8/64 dev eth0 nodad");
    let index = pod.sh("ip -o link show eth0 | cut -d: -f1").parse().unwrap();
    let all_routers = SocketAddrV6::new("ff02::2".parse().unwrap(), PORT, 0, index);
    pod.udp(V6).send_to(b"hello", all_routers).unwrap();

    let forged = Subnet::Far.address(V6, 99);
    pod.forge(forged).send_to(b"forged", node.at(V6, PORT)).unwrap();
    node.records(json!({"cause": "forged-source", "clientAddress": forged}));
    assert_eq!((node.flows("").len(), node.metric("nodeweir_forged_packets_total")), (1, 1.0));
}

#[test]
fn allowed_flows_are_recorded_only_while_someone_wants_them() {
    let cluster = Cluster::with_cluster_policies();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &POLICY);
    let [client, web] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    let service = cluster.service("web", json!({}), &[&web]);
    let from_client = json!({"podSelector": app("web"), "ingress": [{"from": [{"podSelector": app("client")}]}]});
    cluster.api.apply(&policy("default", "web", from_client));
    let trial = json!({"subject": pods("client"), "egress": [{"action": "Deny", "to": [pods("web")]}]});
    cluster.api.apply(&audited(cluster_policy("trial", "Admin", 1, trial)));
    let connect = || client.reaches(Tcp, service.cluster_ip(V6), &["web"]);

    connect();
    let only_drops = node.follow_flows("--verdict dropped");
    let connection = || client.ask(Tcp, service.cluster_ip(V6));
    eventually("the audit objects", || connection().label() == "web" && !node.flows("--verdict audit").is_empty());
    node.records(json!({"verdict": "audit", "direction": "egress", "policies": ["trial"], "service": "default/web"}));
    assert_eq!(node.flows("--verdict allowed"), NONE);
    assert_eq!(dropped(&node, "default", "egress", "audit"), 0.0);

    let follower = node.follow_flows("--verdict allowed --output json");
    eventually("the follower has the flow", || connection().label() == "web" && follower.log().contains("\n"));
    let allowed = json!({
        "verdict": "allowed", "client": "default/client", "server": "default/web", "service": "default/web",
        "port": 80, "endpoint": web.at(V6, PORT), "policies": ["default/web"],
        "reason": "ingress: rule 1 of NetworkPolicy default/web",
    });
    let first: Value = serde_json::from_str(follower.log().lines().next().unwrap()).unwrap();
    assert_eq!(merge(first.clone(), allowed.clone()), first);

    // A later refusal shows that the agent has read all that came before it.
    let settled = |port: u16| {
        client.reaches(Tcp, (service.cluster_ip(V4).ip(), port).into(), &["refused"]);
        node.records(json!({"port": port}));
        node.flows("--verdict allowed").len()
    };
    drop(follower);
    eventually_eq(|| node.status()["flows"][0]["followers"].take(), 1);
    let before = settled(81);
    connect();
    assert_eq!((settled(82), only_drops.lines_with(" allowed ")), (before, vec![]));

    node.start(Proxy::Nodeweir, &["--network-policy", "--flow-log"]);
    only_drops.logs("the agent has exited");
    let logged =
        || Vec::from_iter(node.agent().log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
    eventually("the log has the flow", || {
        connection();
        logged().into_iter().any(|flow| merge(flow.clone(), allowed.clone()) == flow)
    });
    let recent = node.flows("--verdict allowed");
    eventually("the log has the same records", || recent.iter().all(|flow| logged().contains(flow)));
}

#[test]
fn a_flood_hides_no_other_pods_drops_and_every_packet_is_accounted_for() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &POLICY));
    cluster.namespace("closed", json!({}));
    cluster.api.apply(&deny_all("closed"));
    let target = cluster.pod(&a, "closed/target", json!({}));
    let [loud, quiet] = ["default/loud", "default/quiet"].map(|name| cluster.pod(&a, name, json!({})));
    let [far_loud, far_quiet] = ["default/far-loud", "default/far-quiet"].map(|name| cluster.pod(&b, name, json!({})));
    let knock = |pod: &Pod, port| _ = pod.udp(V4).send_to(b"?", target.at(V4, port)).unwrap();
    eventually("the other node's packets arrive", || {
        knock(&far_quiet, 1);
        !a.flows("--pod default/far-quiet").is_empty()
    });

    // Each has many ports, and the forger has many sources too, which fills the kernel's meters.
    let ports: Vec<_> = (1000..7000).map(|port| target.at(V4, port)).collect();
    let stream = |pod: &Pod| {
        let socket = pod.udp(V4);
        Vec::from_iter(ports.iter().step_by(60).map(|&to| (socket.try_clone().unwrap(), to, b"flood".to_vec())))
    };
    for (number, &to) in ports.iter().enumerate() {
        loud.forge([11, 0, (number / 256) as u8, number as u8].into()).send_to(b"forged", to).unwrap();
    }
    let floods = [&loud, &far_loud].map(|pod| Flood::of(stream(pod)));
    for port in 2..6 {
        [&quiet, &far_quiet].into_iter().for_each(|pod| knock(pod, port));
        for client in ["default/quiet", "default/far-quiet"] {
            a.records(json!({"client": client, "port": port, "policies": ["closed/deny"]}));
        }
    }
    drop(floods);

    let stopped = a.metric("nodeweir_policy_dropped_packets_total") + a.metric("nodeweir_forged_packets_total");
    eventually_eq(|| a.metric("nodeweir_dropped_packets_total"), stopped);
    assert_eq!(dropped(&a, "default", "egress", "forged-source"), 6000.0);
    let journal = || ["recorded", "lost"].map(|key| a.status()["flows"][0][key].as_f64().unwrap());
    eventually_eq(|| journal().iter().sum::<f64>(), stopped);
    let [recorded, lost] = journal();
    let flows = a.flows("");
    assert!(lost > 20.0 * recorded && flows.len() <= 2049, "{recorded} recorded, {lost} lost");
    assert_eq!(
        (&flows.last().unwrap()["lost"], a.metric("nodeweir_flow_records_lost_total")),
        (&json!(lost as u64), lost)
    );
    assert!(
        a.run("flows --pod default/quiet").unwrap().ends_with(&format!("a lost {lost} records, which came too fast"))
    );
    assert_eq!(flows.iter().filter(|flow| flow["client"] == "default/quiet").count(), 4);
}

#[test]
fn the_agent_says_why_it_cannot_record() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    assert_eq!((&node.finding("flows")["result"], &node.status()["flows"][0]["problem"]), (&json!("ok"), &json!(null)));
    node.sysctl("net/netfilter/nf_conntrack_events", 0);
    assert!(node.finding("flows")["fix"].as_str().unwrap().contains("nf_conntrack_events"));

    let mut other = cluster.idle_node("b", Subnet::Near);
    let nftables = other.enter(|| nodeweir_kernel::Nftables::open().unwrap());
    let rival =
        other.enter(|| nodeweir_kernel::drops::DropLog::open(nftables, nodeweir_kernel::services::DROPS).unwrap());
    other.start(Proxy::Nodeweir, &[]);
    other.agent().logs("cannot listen to nflog group 28279");
    assert!(other.status()["flows"][0]["problem"].as_str().unwrap().contains("nflog group 28279"));
    drop(rival);
    eventually_eq(|| other.status()["flows"][0]["problem"].take(), json!(null));
}

#[test]
fn a_pod_that_does_not_exist_is_an_error_and_not_silence() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &["--network-policy"]));
    let _pods = [cluster.pod(&a, "default/near", json!({})), cluster.pod(&b, "default/far", json!({}))];
    assert!(a.run("flows --pod shop/web").unwrap_err().contains("no pod shop/web"));
    assert_eq!(["near", "far"].map(|name| a.run(&format!("flows --pod default/{name}")).unwrap()), [""; 2]);
    assert!(a.run("flows -n shop").unwrap_err().contains("--pod-namespace shop"));
}
