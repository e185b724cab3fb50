//! A changed verdict reaches busy flows.
//!
//! Each lag is taken from a moment at which the kernel is known to have the change, so a slow machine cannot add to it.
//! An entry that only expired would last up to a second, and could not pass for all flows by chance.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

use super::{ON, bypasses, cached_flow, count_stack, each_way, node, takes_the_stack, tunnelled_nodes};

fn busy_flows(client: &Host, to: impl Fn(Family) -> SocketAddr, server: &Host, nodes: &[&Node]) -> Vec<BusyFlow> {
    let flows: Vec<_> = each_way().map(|(family, it)| cached_flow(client, it, to(family), server, nodes)).collect();
    flows.into_iter().map(BusyFlow::of).collect()
}

#[track_caller]
fn all_are_cut(flows: &[BusyFlow], server: &Host, since: Instant, limit: Duration) {
    let lags: Vec<_> = flows.iter().map(|flow| flow.lag(since, &server.name, "dropped")).collect();
    assert!(lags.iter().all(|&lag| lag < limit), "{lags:?}");
}

#[test]
fn a_new_policy_cuts_them() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| node(&cluster, name, &["--network-policy"]));
    let client = cluster.pod(&a, "default/client", json!({}));
    let web = cluster.pod(&b, "default/web", json!({}));
    let service = cluster.service("web", json!({}), &[&web]);
    for (enforcer, pod, direction) in [(&b, &web, "Ingress"), (&a, &client, "Egress")] {
        let flows = busy_flows(&client, |family| service.cluster_ip(family), &web, &[&a, &b]);
        // Nothing answers these, so they are never cached, and the first drop shows the commit.
        let _sink = web.sink(4000);
        let probes = Family::ALL.map(|family| (client.udp(family), web.at(family, 4000), family));
        let spec = json!({"podSelector": app(&pod.name), "policyTypes": [direction]});
        let closed = cluster.api.apply(&policy("default", "closed", spec));
        for (socket, to, family) in probes {
            eventually("the policy is in force", || {
                socket.send_to(b"probe", to).unwrap();
                enforcer.metric(&format!("nodeweir_policy_dropped_packets_total{{ip_family=\"{family}\"")) > 0.0
            });
        }
        all_are_cut(&flows, &web, Instant::now(), Duration::from_millis(100));
        cluster.api.delete(&Api::path(&closed));
    }
}

#[test]
fn a_udp_flow_follows_its_endpoint() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let service = cluster.service("web", json!({}), &[&one]);
    let flows = Family::ALL.map(|family| cached_flow(&client, Udp, service.cluster_ip(family), &one, &[&node]));
    let flows = flows.map(BusyFlow::of);
    let deleted = |family| format!("kubeproxy_conntrack_reconciler_deleted_entries_total{{ip_family=\"{family}\"");
    for (old, new) in [(&one, &two), (&two, &one), (&one, &two)] {
        let before = Family::ALL.map(|family| node.metric(&deleted(family)));
        service.set_pods(&[new]);
        eventually("the flows are deleted", || {
            Family::ALL.iter().all(|&family| node.metric(&deleted(family)) > before[family as usize])
        });
        let since = Instant::now();
        let lags = flows.each_ref().map(|flow| flow.lag(since, &old.name, &new.name));
        assert!(lags.iter().all(|&lag| lag < Duration::from_millis(100)), "{lags:?}");
    }
}

#[test]
fn the_next_holder_of_an_address_inherits_nothing() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    // Room for five pods.
    cluster.api.delete("/api/v1/nodes/a");
    node.ranges = vec!["10.244.1.0/29".parse().unwrap()];
    cluster.api.apply(&node.object());
    node.start(Proxy::Nodeweir, &[ON, "--network-policy"]);
    count_stack(&node);
    let [vault, trusted, ..] =
        &["vault", "trusted", "x", "y", "z"].map(|name| cluster.pod(&node, &format!("default/{name}"), json!({})));
    let ingress = json!([{"from": [{"podSelector": app("trusted")}]}]);
    cluster.api.apply(&policy("default", "vault", json!({"podSelector": app("vault"), "ingress": ingress})));
    cluster.api.apply(&policy("default", "next", json!({"podSelector": app("next")})));

    // Both ends send without a pause, so the flow is in the cache up to the moment at which the pod goes.
    let ends = [vault, trusted].map(|pod| pod.at(V4, 4000));
    let [vaults, olds] = [vault, trusted].map(|pod| pod.bind_udp(4000));
    within(Duration::from_secs(20), || olds.send_to(b"old", ends[0]).and_then(|_| vaults.recv(&mut [0; 8])));
    let _secrets = Flood::of(vec![(vaults.try_clone().unwrap(), ends[1], b"secret".to_vec())]);
    let questions = Flood::of(vec![(olds, ends[0], b"old".to_vec())]);
    eventually("the cache carries it", || node.metric("nodeweir_fast_path_hits_total") > 1000.0);
    drop(questions);
    trusted.call.run("DEL").unwrap();
    cluster.api.delete("/api/v1/namespaces/default/pods/trusted");
    let next = cluster.pod_without_status(&node, "default/next", json!({}));
    assert_eq!(next.at(V4, 4000), ends[1]);

    let arrived = |socket: &std::net::UdpSocket| {
        let mut buffer = [0; 8];
        socket.set_nonblocking(true).unwrap();
        let next = |_| socket.recv(&mut buffer).ok().map(|length| buffer[..length].to_vec());
        (0..10_000).map_while(next).filter(|text| text != b"old").count()
    };
    arrived(&vaults);
    let nexts = next.bind_udp(4000);
    Flood::of(vec![(nexts.try_clone().unwrap(), ends[0], b"new".to_vec())]).advance();
    assert_eq!([arrived(&vaults), arrived(&nexts)], [0, 0]);
    assert_eq!(node.ask(Udp, next.at(V4, PORT)).label(), "next");
}

/// The legacy tables send no events, and the agents are stopped, so only the entries' age can bring the packets back.
#[test]
fn another_firewall_gets_its_say() {
    let cluster = Cluster::start();
    let [a, b] = tunnelled_nodes(&cluster, V4);
    let client = a.pod("client");
    let web = b.pod("web");
    let signal = |signal| [&a, &b].into_iter().for_each(|node| node.agent().signal(signal));
    let rules = [(&a, "FORWARD"), (&a, "OUTPUT -p udp --dport 4789"), (&b, "INPUT -p udp --dport 4789")];
    for (node, rule) in rules {
        let flows = busy_flows(&client, |family| web.at(family, PORT), &web, &[&a, &b]);
        let edit =
            |verb| node.sh(&format!("iptables-legacy {verb} {rule} -j DROP; ip6tables-legacy {verb} {rule} -j DROP"));
        signal(Signal::SIGSTOP);
        edit("-I");
        all_are_cut(&flows, &web, Instant::now(), Duration::from_secs(2));
        edit("-D");
        signal(Signal::SIGCONT);
    }
}

#[test]
fn what_a_firewall_marks_or_edits_stays_with_it() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let client = node.pod("client");
    let web = node.pod("web");
    for edit in ["meta mark set 7", "ip dscp set 8", "ip ttl set 9"] {
        let flow = cached_flow(&client, Udp, web.at(V4, PORT), &web, &[&node]);
        node.sh(&format!("nft 'table ip other {{ chain edit {{ type filter hook forward priority 5; {edit}; }}; }}'"));
        takes_the_stack(&flow, &web, &node);
        node.sh("nft delete table ip other");
    }
}

#[test]
fn no_one_else_can_speak_in_a_cached_flow() {
    let cluster = Cluster::start();
    let [a, b] = &tunnelled_nodes(&cluster, V4);
    let client = a.pod("client");
    let stranger = a.pod("stranger");
    let web = b.pod("web");
    let outsider = cluster.host("outsider", Subnet::Near);
    outsider.ip(&format!("route add {} via {}", b.ranges[0], b.address(V4)));
    web.sh("nft 'table inet tally { chain forged { type filter hook input priority 0; udp length > 20 counter; }; }'");
    let flow = cached_flow(&client, Udp, web.at(V4, PORT), &web, &[a, b]);
    bypasses(&flow, &web, &[(b, "unwrapped")]);
    let [from, to] = [flow.0.local_addr(), flow.0.peer_addr()].map(|it| it.unwrap().as_socket_ipv4().unwrap());
    let busy = BusyFlow::of(flow);

    let mac = b.sh("ip -brief link show type vxlan | grep -oE '(..:){5}..'");
    let mac: Vec<_> = mac.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    let forged = b"not from the client".to_vec();
    let mut wrapped = vec![8, 0, 0, 0, 0, 0x6e, 0x77, 0];
    let frame = etherparse::PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], mac.try_into().unwrap());
    let frame = frame.ipv4(from.ip().octets(), to.ip().octets(), 63).udp(from.port(), to.port());
    frame.write(&mut wrapped, &forged).unwrap();
    let mut streams =
        Vec::from([&stranger.host, &outsider].map(|it| (it.forge_socket(from.into()), to.into(), forged.clone())));
    streams.extend([&stranger.host, &outsider].map(|it| (it.udp(V4), b.at(V4, 4789), wrapped.clone())));
    let flood = Flood::of(streams);
    busy.advance();
    flood.advance();
    assert_eq!((web.counted("forged"), busy.outcomes()), (0, vec!["web".to_owned()]));

    // The same datagram does pass from the client's Node.
    a.udp(V4).send_to(&wrapped, b.at(V4, 4789)).unwrap();
    eventually_eq(|| web.counted("forged"), 1);
}

#[test]
fn a_flow_to_the_tunnels_port_is_judged_packet_by_packet() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let client = node.pod("client");
    let web = node.pod("web");
    let _server = web.serve(4789);
    cached_flow(&client, Udp, web.at(V4, PORT), &web, &[&node]);
    let flow = client.flow(Udp, web.at(V4, 4789));
    (0..20).for_each(|_| assert_eq!(flow.ask().label(), "web"));
    flow.0.send(&[8, 0, 0, 0, 0, 0x6e, 0x77, 0]).unwrap();
    eventually_eq(|| node.metric(r#"nodeweir_forged_packets_total{ip_family="IPv4",kind="tunnel"}"#), 1.0);
}
