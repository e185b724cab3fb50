//! Nodes that must encrypt, but cannot. This runs on any kernel.

use nodeweir_lab::*;

use super::wire::{Chatter, Path, Wire};
use super::{KEY, ON, annotations, kubeadm_cluster, peer, sees};

#[test]
fn a_node_without_its_link_drops_and_is_told_from_one_that_has_not_switched() {
    let cluster = kubeadm_cluster();
    let outside = cluster.host("outside", Subnet::Near);
    let [mut a, mut b] = ["secret-a", "secret-b"].map(|name| cluster.node(name, Proxy::Nodeweir));
    let client = a.pod("secret-client");
    let server = b.pod("secret-server");
    let _host = b.serve(PORT);
    // Where the kernel has the module, another program has the port.
    let has_module = outside.try_sh("ip link add trial type wireguard").is_ok();
    let cause = if has_module { "another program has its UDP port" } else { "module wireguard is missing" };
    let _ports = [a.bind_udp(51820), b.bind_udp(51820)];
    let paths = [
        Path::both("pod to pod", &client, |family| server.at(family, PORT)),
        Path::both("pod to node", &client, |family| b.at(family, PORT)),
        Path::both("node to pod", &a, |family| server.at(family, PORT)),
    ]
    .concat();
    let wire = Wire::tap(&cluster, &outside);
    let chatter = Chatter::start(&paths);
    let start = |node: &mut Node| {
        node.spawn_agent(&["--pod-network", "--fast-path", ON]);
        node.agent().logs(cause);
        eventually("it has said so", || annotations(&cluster, node).to_string().contains("encryption=wireguard"));
        assert_eq!(annotations(&cluster, node).get(KEY), None);
        assert_eq!(node.health("/readyz").unwrap().status, 503);
    };

    start(&mut a);
    a.finds("encryption", "fault", &[cause]);
    sees(&a, &b, "clear");
    chatter.is_answered();
    wire.look();
    wire.shows(&paths);

    start(&mut b);
    [(&a, &b), (&b, &a)].into_iter().for_each(|(node, other)| sees(node, other, "dropped"));
    assert_eq!(peer(&a, &b)["reason"], "it has published no usable key");
    assert_eq!(a.metric("nodeweir_encryption_peers{state=\"dropped\"}"), 1.0);
    chatter.is_unanswered();
    wire.look();
    chatter.is_unanswered();
    a.records(json!({"verdict": "dropped", "cause": "unencrypted"}));
    a.agent = None;
    b.agent = None;
    chatter.is_unanswered();
    wire.shows_nothing();

    // As after a reboot, which leaves the plugin's configuration.
    b.sh("ip route flush proto 119; ip -6 route flush proto 119");
    let early = Host::bare("early");
    assert_eq!(b.cni(&early).run("ADD").unwrap_err().code, 11);

    // The operator gives up.
    [&mut a, &mut b].into_iter().for_each(|node| node.start(Proxy::Nodeweir, &[]));
    chatter.is_answered();
    assert_eq!(a.sh("ip route show proto 110; ip -6 route show proto 110; ip rule show priority 119"), "");
}

#[test]
fn cleanup_takes_the_key_off_the_node_or_says_that_it_cannot() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    eventually("it has published", || annotations(&cluster, &node).is_object());
    node.agent = None;
    cluster.api.patch(&Api::path(&node.object()), json!({"metadata": {"annotations": {KEY: "key", "other": "stays"}}}));
    std::fs::write(node.folder("state-dir/wireguard.key"), "key").unwrap();
    let report = node.run("cleanup").unwrap();
    assert!(report.lines().any(|line| line.starts_with("kept") && line.contains("pass --kubeconfig")), "{report}");
    assert!(!node.folder("state-dir/wireguard.key").exists());

    let with =
        |user| format!("cleanup --hostname-override a --kubeconfig {}", Api::kubeconfig(user, Api::URL).display());
    assert!(node.run(&with("nobody")).unwrap_err().contains("cannot patch Node a"));
    assert!(node.run(&with("nodeweir")).unwrap().contains(KEY));
    assert_eq!(annotations(&cluster, &node), json!({"other": "stays"}));
    assert!(!node.run(&with("nodeweir")).unwrap().contains("annotation"));
}

#[test]
fn the_agent_refuses_flags_with_which_it_could_not_encrypt() {
    let cluster = Cluster::start();
    let node = cluster.idle_node("a", Subnet::Near);
    for (flags, cause) in [
        ("--services", "--encryption: it needs --pod-network"),
        ("--pod-network --wireguard-port=4789", "4789 is the port of VXLAN"),
        ("--pod-network --node-local-dns=169.254.20.10 --dns-mark-bit=11", "it needs bits 9 to 11 of the packet mark"),
    ] {
        let refusal = output(node.agent_command().arg(ON).args(flags.split(' '))).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
