//! The programs do the work of the tunnel's device for all flows, cached or not.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nodeweir_lab::*;

use super::raw::Wire;
use super::rig::listen;
use super::{OFF, tunnelled_nodes};

const TUNNEL_PORT: u16 = 4789;

/// Waits until `traffic` takes its inner packets through the stack of both nodes, and few of its datagrams.
#[track_caller]
fn skips_only_the_device(nodes: &[Node; 2], traffic: impl Fn()) {
    let counted =
        || ["forwarded", "wrapped", "unwrapped"].map(|it| nodes.iter().map(|node| node.counted(it)).sum::<u64>());
    within(Duration::from_secs(20), || {
        let before = counted();
        (0..50).for_each(|_| traffic());
        let after = counted();
        let seen @ [inner, wrapped, unwrapped] = [0, 1, 2].map(|it| after[it] - before[it]);
        if inner >= 200 && wrapped + unwrapped < 20 { Ok(()) } else { Err(seen) }
    });
}

#[test]
fn short_connections_and_dns_skip_the_device_and_pass_every_firewall() {
    let cluster = Cluster::start();
    let nodes @ [a, b] = &tunnelled_nodes(&cluster, V4);
    let client = a.pod("client");
    let web = b.pod("web");
    let _dns = web.serve(53);
    for (protocol, port) in [(Tcp, PORT), (Udp, 53)] {
        client.reaches(protocol, web.at(V4, port), &["web"]);
        skips_only_the_device(nodes, || assert_eq!(client.ask(protocol, web.at(V4, port)).label(), "web"));
    }

    let inner = "iifname \"nodeweir-vx*\" udp dport 4000";
    for (node, hook, rule) in [(b, "forward", inner), (b, "input", "udp dport 4789"), (a, "output", "udp dport 4789")] {
        web.sh("nft 'table inet tally { chain arrived { type filter hook input priority 0; udp dport 4000 counter drop; }; }'");
        let flood = Flood::start(&client, &[web.at(V4, 4000)]);
        eventually("they arrive", || web.counted("arrived") > 100);
        node.sh(&format!(
            "nft 'table inet tally {{ chain {hook}s {{ type filter hook {hook} priority 5; {rule} counter drop; }}; }}'"
        ));
        eventually("the rule sees them", || node.counted(&format!("{hook}s")) > 100);
        let before = web.counted("arrived");
        flood.advance();
        assert_eq!(web.counted("arrived"), before, "past {rule}");
        node.sh(&format!("nft delete chain inet tally {hook}s"));
        web.sh("nft delete table inet tally");
    }
}

/// Routers choose among equal paths by that port, so two ports would reorder a flow's packets.
#[test]
fn a_flow_has_the_outer_port_that_the_device_gives_it() {
    let cluster = Cluster::start();
    let [a, mut b] = tunnelled_nodes(&cluster, V4);
    // The tap hears only what this node's stack gets.
    b.start(Proxy::Nodeweir, &[OFF, "--underlay=vxlan"]);
    // The agent reads it when the pod's link comes.
    a.sysctl("net/ipv4/ip_local_port_range", "40000 50000");
    let client = a.pod("client");
    let web = b.pod("web");
    client.reaches(Udp, web.at(V4, PORT), &["web"]);
    let flows = Vec::from_iter((0..40).map(|_| client.flow(Udp, web.at(V4, PORT))));
    let tap = Wire::new(&b, V4);
    let ports = || {
        let port = |flow: &Flow| {
            tap.take();
            assert_eq!(flow.ask().label(), "web");
            BTreeSet::from_iter(
                tap.take().iter().filter(|it| it.destination.port() == TUNNEL_PORT).map(|it| it.source.port()),
            )
        };
        let before = a.counted("wrapped");
        (Vec::from_iter(flows.iter().map(port)), a.counted("wrapped") - before)
    };
    let of_programs = within(Duration::from_secs(20), || match ports() {
        (ports, 0) if ports.iter().all(|it| it.len() == 1) => Ok(ports),
        other => Err(other),
    });
    // The programs leave a marked packet to the device.
    a.sh("nft 'table inet other { chain marking { type filter hook forward priority 5; meta mark set 1; }; }'");
    eventually_eq(ports, (of_programs, 40));
}

/// Both ways at once, and compares every byte.
#[track_caller]
fn transfer(client: &Host, to: SocketAddr, listener: &TcpListener) {
    const MEBIBYTES: usize = 8;
    let ends = [TcpStream::from(client.flow(Tcp, to).0), listener.accept().unwrap().0];
    let chunk = &Vec::from_iter((0..1 << 20).map(|at| (at % 251) as u8));
    // A pause lets the cache admit the connection halfway.
    let send = |mut end: &TcpStream| {
        for _ in 0..MEBIBYTES {
            end.write_all(chunk).unwrap();
            std::thread::sleep(Duration::from_millis(10));
        }
    };
    let receive = |mut end: &TcpStream| {
        let mut arrived = vec![0; chunk.len()];
        end.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        for number in 0..MEBIBYTES {
            end.read_exact(&mut arrived).unwrap();
            assert!(arrived == *chunk, "mebibyte {number} to {to} differs");
        }
    };
    std::thread::scope(|scope| {
        for end in &ends {
            scope.spawn(move || send(end));
            scope.spawn(move || receive(end));
        }
    });
}

/// Between namespaces an offloaded packet stays whole, unless a link on its way has to cut it or puts it together.
#[test]
fn offloaded_packets_arrive_whole_wherever_they_are_cut() {
    let cluster = Cluster::start();
    let [a, b] = &tunnelled_nodes(&cluster, V4);
    let client = a.pod("client");
    let web = b.pod("web");
    let outside = cluster.host("outside", Subnet::Near);
    let service = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&web]);
    let cases = |family| [(&client.host, service.cluster_ip(family)), (&outside, service.node_port(a, family))];
    let cases = Vec::from_iter(Family::ALL.into_iter().flat_map(cases));
    cases.iter().for_each(|&(from, to)| from.reaches(Tcp, to, &["web"]));
    drop(web.server);
    let listener = listen(&web.host);
    let offload = |hosts: &[&Host], links: &str, features: &str| {
        for host in hosts {
            host.sh(&format!("for link in $(ip -json link | jq -r .[].ifname | grep {links}); do ethtool --offload $link {features}; done"));
        }
    };
    let transfer_all = || cases.iter().for_each(|&(from, to)| transfer(from, to, &listener));

    transfer_all();
    // After the tunnel.
    offload(&[a, b], "nwp", "tx off");
    offload(&[&cluster.router], "port", "tx-tcp-segmentation off tx-tcp6-segmentation off");
    transfer_all();
    // Inside it, and put together again on arrival.
    offload(&[&cluster.router], "port", "tx off");
    offload(&[a, b], "eth0", "gro on");
    transfer_all();
    // By the sending node.
    offload(&[a, b], "eth0", "tx-udp_tnl-segmentation off tx-udp_tnl-csum-segmentation off");
    transfer_all();
    for host in [&client.host, &web.host, &outside, a, b] {
        assert_eq!(host.sh("nstat --ignore --noupdate '*CsumErrors' '*HdrErrors' | tail -n +2"), "", "{}", host.name);
    }
}
