//! With policies, a pod keeps its address at the frontends of its own node that masquerade other clients.

use std::net::{IpAddr, SocketAddr};

use nodeweir_lab::policy::{app, cluster_policy, pods, policy};
use nodeweir_lab::*;

const EXTERNALS: [&str; 2] = ["198.51.100.1", "2001:db8::1"];
const BALANCERS: [&str; 2] = ["198.51.100.2", "2001:db8::2"];

#[test]
fn policies_see_a_pod_that_dials_an_outer_address_of_a_service() {
    let cluster = Cluster::with_cluster_policies();
    let mut nodes: [Node; 2] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &["--network-policy"]));
    let friend: Pod = cluster.pod(&nodes[0], "default/friend", json!({}));
    let stranger: Pod = cluster.pod(&nodes[0], "default/stranger", json!({}));
    let web: Pod = cluster.pod(&nodes[1], "default/web", json!({}));
    let outside: Host = cluster.host("outside", Subnet::Near);
    let _on_host_network: Server = nodes[1].serve(PORT);
    let object: Value = json!({
        "spec": {"type": "LoadBalancer", "externalIPs": EXTERNALS},
        "status": {"loadBalancer": {"ingress": BALANCERS.map(|ip| json!({"ip": ip}))}},
    });
    let service: Service = cluster.service("web", object, &[&web]);
    let node_ports: [SocketAddr; 2] = Family::ALL.map(|family| service.node_port(&nodes[0], family));
    let addresses = EXTERNALS.into_iter().chain(BALANCERS).map(|ip| SocketAddr::new(ip.parse().unwrap(), 80));
    let frontends: Vec<SocketAddr> = addresses.chain(node_ports).collect();

    for underlay in ["--underlay=direct", "--underlay=vxlan"] {
        for node in &mut nodes {
            node.start(Proxy::Nodeweir, &["--network-policy", underlay]);
        }
        service.set_slice("main", &[json!({"addresses": nodes[1].addresses, "nodeName": "b"})]);
        all_reach(&friend, &frontends, "b");
        service.set_pods(&[&friend]);
        all_reach(&friend, &frontends, "friend");
        service.set_pods(&[&web]);
        for &to in &frontends {
            friend.is_seen_as(Tcp, to, &web, friend.address(Family::of(to.ip())));
        }
        all_reach(&outside, &node_ports, "web");
        all_reach(&nodes[0], &frontends, "web");
    }
    let is_masqueraded = |client: IpAddr| {
        let answer: String = nodes[0].run(&format!("explain {} --from {client} --output json", node_ports[0])).unwrap();
        serde_json::from_str::<Value>(&answer).unwrap()["frontends"][0]["paths"][0]["masqueraded"] == true
    };
    assert_eq!([friend.address(V4), outside.address(V4)].map(is_masqueraded), [false, true]);

    let deny: Value = json!({"subject": pods("web"), "ingress": [{"action": "Deny", "from": [pods("stranger")]}]});
    cluster.api.put(&cluster_policy("deny", "Admin", 1, deny));
    for to in node_ports {
        stranger.becomes_blocked(Tcp, to, (&friend, to));
    }
    web_gets_nothing_from(&stranger, &friend, &web, &frontends);

    let allow: Value = json!({"podSelector": app("web"), "ingress": [{"from": [{"podSelector": app("friend")}]}]});
    cluster.api.put(&policy("default", "allow", allow));
    outside.becomes_blocked(Tcp, node_ports[0], (&friend, node_ports[0]));
    all_reach(&friend, &frontends, "web");
}

fn all_reach(client: &Host, frontends: &[SocketAddr], server: &str) {
    for &to in frontends {
        eventually_eq(|| (to, client.ask(Tcp, to).label()), (to, server.into()));
    }
}

fn web_gets_nothing_from(stranger: &Pod, friend: &Pod, web: &Pod, frontends: &[SocketAddr]) {
    web.sh(
        "nft 'table inet tally { chain input { type filter hook input priority 0; udp dport 8080 counter drop; }; }'",
    );
    drop(Flood::start(stranger, frontends));
    assert_eq!(web.counted("input"), 0);
    drop(Flood::start(friend, frontends));
    assert!(web.counted("input") > 0);
}
