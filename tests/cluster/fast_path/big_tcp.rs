//! BIG TCP's offloaded packets are too long for the IP header's length field.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::node;
use super::rig::{Ends, listen};

/// Debian 12's `ip` cannot do it for IPv4.
fn turn_on(host: &Host, link: &str) {
    let root = cache("kind/root").display().to_string();
    host.sh(&format!(
        "libraries=$(echo {root}/usr/lib/*-linux-gnu)
         $libraries/ld-linux* --library-path $libraries {root}/usr/bin/ip link set {link} gso_ipv4_max_size 185000"
    ));
}

/// The server counts the big packets in its chain `big`.
fn connect(client: &Host, to: SocketAddr, server: &Host) -> Ends {
    server.sh(
        "nft 'table inet tally { chain big { type filter hook input priority 0; meta length > 66000 counter; }; }'",
    );
    let listener = listen(server);
    let ends = [TcpStream::from(client.flow(Tcp, to).0), listener.accept().unwrap().0];
    ends[1].set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    ends
}

fn transfer([client, server]: &Ends) {
    let sent = Vec::from_iter((0..16 << 20).map(|at| (at % 251) as u8));
    let mut arrived = vec![0; sent.len()];
    std::thread::scope(|scope| {
        scope.spawn(|| (&*client).write_all(&sent).unwrap());
        (&*server).read_exact(&mut arrived).unwrap();
    });
    assert!(arrived == sent, "the bytes differ");
}

#[test]
fn the_cache_carries_it() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let [client, web] = ["client", "web"].map(|name| node.pod(name));
    let service = cluster.service("web", json!({}), &[&web]);
    client.reaches(Tcp, service.cluster_ip(V4), &["web"]);
    turn_on(&client, "eth0");
    turn_on(&node, &node.link_of(&web));
    node.sh(
        "nft 'table inet tally { chain big { type filter hook forward priority 0; meta length > 66000 counter; }; }'",
    );
    drop(web.server);
    let ends = connect(&client, service.cluster_ip(V4), &web.host);
    within(Duration::from_secs(20), || {
        let before = [web.host.counted("big"), node.counted("big")];
        transfer(&ends);
        let seen @ [arrived, by_the_stack] = [web.host.counted("big") - before[0], node.counted("big") - before[1]];
        if arrived > 20 && by_the_stack < arrived / 2 { Ok(()) } else { Err(seen) }
    });
}

#[test]
fn a_claimed_nics_guard_passes_it() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    let class = json!({"mode": "macvlan", "interface": {"addresses": ["172.19.0.10/24"]}});
    let pod = node.run_pod(&cluster.claim(&node, "pod", class, json!({})));
    turn_on(&pod, "net1");
    turn_on(&node, "eth1");
    let ends = connect(&pod, switch.at(V4, PORT), &switch);
    eventually("big packets arrive", || {
        transfer(&ends);
        switch.counted("big") > 20
    });
}
