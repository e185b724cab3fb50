//! Hard ways to the API server: through a proxy, and over a link too slow for a whole list.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use nodeweir_lab::*;

/// The router, at another address than the API server has.
const PROXY: &str = "192.168.20.1:3128";

/// Speaks CONNECT and SOCKS5, to the user `lab` with the password `p@ss`, and leads only to the API server.
fn serve_proxy(client: &TcpStream) -> io::Result<()> {
    let mut input = BufReader::new(client);
    let mut output = client;
    let api = "192.168.10.1:6443";
    if input.fill_buf()?.starts_with(b"CONNECT") {
        let head: Vec<_> = input.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        assert_eq!(head[0], format!("CONNECT {api} HTTP/1.1"));
        if !head.contains(&"Proxy-Authorization: Basic bGFiOnBAc3M=".into()) {
            return output.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n");
        }
        output.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    } else {
        let exchanges: [(&[u8], &[u8]); 3] = [
            (&[5, 1, 2], &[5, 2]),
            (b"\x01\x03lab\x04p@ss", &[1, 0]),
            (&[5, 1, 0, 1, 192, 168, 10, 1, 0x19, 0x2b], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]),
        ];
        for (expected, answer) in exchanges {
            let mut request = vec![0; expected.len()];
            input.read_exact(&mut request)?;
            assert_eq!(request, expected);
            output.write_all(answer)?;
        }
    }
    let server = TcpStream::connect(api)?;
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &server, &mut output));
        io::copy(&mut { client }, &mut &server).and(server.shutdown(Shutdown::Both))
    })
}

#[test]
fn a_proxy_is_used_as_kube_proxy_would_use_it() {
    let cluster = Cluster::start();
    let listener = TcpListener::bind(PROXY).unwrap();
    thread::spawn(move || {
        listener.incoming().flatten().take(500).for_each(|client| drop(thread::spawn(move || serve_proxy(&client))));
    });
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let pod = node.pod("web");
    let original: Value = serde_json::from_slice(&std::fs::read(&node.kubeconfig).unwrap()).unwrap();
    let restart = |node: &mut Node, proxy_url: &str, variables: &[(&str, &str)]| {
        let mut kubeconfig = original.clone();
        kubeconfig["clusters"][0]["cluster"]["proxy-url"] = proxy_url.into();
        std::fs::write(&node.kubeconfig, kubeconfig.to_string()).unwrap();
        node.agent = None;
        node.agent = Some(node.spawn("nodeweir", node.agent_command().envs(variables.iter().copied())));
    };
    let serves_new = |name| client.reaches(Tcp, cluster.service(name, json!({}), &[&pod]).cluster_ip(V4), &["web"]);
    let [good, bad, socks] = ["http://lab:p%40ss", "lab:secret", "socks5://lab:p@ss"].map(|it| format!("{it}@{PROXY}"));

    restart(&mut node, "", &[("HTTPS_PROXY", &bad), ("no_proxy", "example.test, 192.168.10.0/24")]);
    serves_new("exempt");
    restart(&mut node, "", &[("HTTPS_PROXY", &bad)]);
    let line = node.agent().logs("cannot reach the API server");
    assert!(line.contains(PROXY) && line.contains("authorization required"), "{line}");
    assert!(!(node.agent().log() + &node.run("status").unwrap()).contains("secret"));

    node.ip("route add prohibit 192.168.10.1");
    restart(&mut node, "", &[("https_proxy", &good), ("NO_PROXY", "10.0.0.0/8")]);
    serves_new("by-environment");
    restart(&mut node, &socks, &[("HTTPS_PROXY", &bad)]);
    serves_new("by-socks");
    restart(&mut node, &good, &[("HTTPS_PROXY", &good), ("NO_PROXY", "*")]);
    serves_new("by-kubeconfig");

    // A Service that claims the proxy's address must not cut the node off.
    let claim = json!({"externalIPs": ["192.168.20.1"], "ports": [{"name": "tcp", "port": 3128}]});
    cluster.service("thief", json!({"spec": claim}), &[&pod]);
    node.agent().logs(&format!("would take {PROXY}"));
    restart(&mut node, &good, &[]);
    serves_new("despite-the-thief");

    restart(&mut node, &good.replace("http:", "ftp:"), &[]);
    assert!(!node.agent.as_mut().unwrap().exit().success());
    assert!(!node.agent().logs("proxy-url is not of the form").contains("p%40ss"));
}

#[test]
fn a_list_that_outlasts_the_servers_timeout_and_its_own_version_comes_in_pages() {
    // Without the cache's snapshots, a continue token expires with each compaction.
    let cluster = Cluster::start_with(&[
        "--request-timeout=2s",
        "--etcd-compaction-interval=1s",
        "--feature-gates=ListFromCacheSnapshot=false",
    ]);
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let pod = node.pod("web");
    let early = cluster.service("early", json!({}), &[&pod]);
    client.reaches(Tcp, early.cluster_ip(V4), &["web"]);
    node.agent = None;

    // About 5 MB of Services, over a link that carries 1 MB a second.
    let heavy = |number| {
        let more = json!({"metadata": {"annotations": {"padding": "x".repeat(40_000)}}});
        cluster.service(&format!("heavy-{number:03}"), more, &[&pod])
    };
    let heavy: Vec<_> = (0..120).map(heavy).collect();
    cluster.router.sh("tc qdisc add dev port10 root tbf rate 8mbit burst 64k limit 1m");
    node.spawn_agent(&["--pod-network"]);
    node.agent().logs("asking for pages");
    node.agent().logs("the list's version has expired");
    // Its page has been read, so only the watch can bring this.
    early.delete();
    eventually("it is ready", || node.health("/readyz").is_some_and(|reply| reply.status == 200));
    for service in &heavy {
        assert_eq!(client.ask(Tcp, service.cluster_ip(V4)).label(), "web", "{}", service.name);
    }
    client.becomes_blocked(Tcp, early.cluster_ip(V4), (&client, heavy[0].cluster_ip(V4)));
    eventually_eq(|| node.status()["sources"]["services"]["state"].take(), "Current");
}
