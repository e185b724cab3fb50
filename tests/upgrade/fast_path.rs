//! Connections of which conntrack has missed most, since the released agent has cached them.

use nodeweir_lab::*;

use super::{released, roll};

#[test]
fn cached_connections_survive_and_the_sysctls_go_back() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    roll(&mut node, &released("nodeweir"));
    let [client, web] = ["client", "web"].map(|name| cluster.pod(&node, &format!("default/{name}"), json!({})));
    let outside = cluster.host("outside", Subnet::Far);
    let _server = outside.serve(PORT);
    let service = cluster.service("web", json!({}), &[&web]);
    let sysctls = |node: &Node| {
        node.sh("cd /proc/sys/net/netfilter; cat *_be_liberal *_ignore_invalid_rst *_timeout_unacknowledged | xargs")
    };
    let open = |family| {
        [(service.cluster_ip(family), &web.host), (outside.at(family, PORT), &outside)].map(|(to, server)| {
            client.reaches(Tcp, to, &[&server.name]);
            (client.flow(Tcp, to), server)
        })
    };
    let flows = Vec::from_iter(Family::ALL.into_iter().flat_map(open));
    // Far beyond any window.
    let use_all = || {
        for (flow, server) in &flows {
            (0..2000).for_each(|_| assert_eq!(flow.ask_with(5000).label(), server.name));
        }
    };
    use_all();
    assert!(node.metric("nodeweir_fast_path_hits") > 10_000.0);
    assert_eq!(sysctls(&node), "1 1 86400");

    roll(&mut node, &binary("nodeweir"));
    assert_eq!(sysctls(&node), "0 0 432119");
    use_all();
    let established = "conntrack -L -p tcp --state ESTABLISHED; conntrack -L -f ipv6 -p tcp --state ESTABLISHED";
    let seconds = |line: &str| line.split_whitespace().nth(2).unwrap().parse::<u32>().unwrap();
    assert!(node.sh(established).lines().all(|line| seconds(line) > 86_000));

    flows.iter().for_each(|(flow, _)| flow.0.set_linger(Some(std::time::Duration::ZERO)).unwrap());
    drop(flows);
    eventually_eq(|| sysctls(&node), "0 0 300");
}
