//! Faults of the API server, each with traffic running.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nodeweir_lab::*;

/// Runs `fault`, which calls the function that it is given at the time when a change is to be made.
fn survives(prepare: impl FnOnce(&Cluster, &mut Node), fault: impl FnOnce(&Cluster, &Node, &dyn Fn())) {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    prepare(&cluster, &mut node);
    node.start(Proxy::Nodeweir, &["-v=4", "--iptables-sync-period=1s"]);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let [steady, changed, deleted] =
        ["steady", "changed", "deleted"].map(|name| cluster.service(name, json!({}), &[&one]));
    client.reaches(Tcp, deleted.cluster_ip(V6), &["one"]);

    let traffic = Traffic::start(&client, Tcp, &[steady.cluster_ip(V4), changed.cluster_ip(V6)]);
    fault(&cluster, &node, &|| {
        assert_eq!(node.health("/livez").unwrap().status, 200);
        changed.set_pods(&[&two]);
        deleted.delete();
    });
    let returned = Instant::now();
    client.reaches(Tcp, changed.cluster_ip(V4), &["two"]);
    println!("the change arrived {:?} after the fault's end", returned.elapsed());
    client.becomes_blocked(Tcp, deleted.cluster_ip(V4), (&client, steady.cluster_ip(V4)));
    traffic.finish_unharmed();
}

/// Returns what ends it.
fn cut_off(node: &Node) -> impl FnOnce() {
    node.ip("route add prohibit 192.168.10.1");
    || drop(node.ip("route delete prohibit 192.168.10.1"))
}

#[test]
fn it_is_down_and_then_has_forgotten_our_place() {
    survives(
        |_, _| (),
        |cluster, node, change| {
            let reconnect = cut_off(node);
            change();
            cluster.api.restart(cluster, || {
                eventually("it has retried for long", || node.agent().lines_with("restarting a watch").len() > 10);
                assert_eq!(node.health("/livez").unwrap().status, 200);
            });
            reconnect();
            node.agent().logs("too old resource version");
        },
    );
}

#[test]
fn it_asks_us_to_wait() {
    // `kubectl proxy` serves the API in plain HTTP, so that a refusing server can take its place.
    let start = |cluster: &Cluster| {
        let mut proxy = cluster.router.command(cache("kind/bin/kubectl"));
        proxy.args("proxy --address=192.168.10.1 --accept-hosts=.* --kubeconfig".split(' '));
        Some(cluster.router.spawn("proxy", proxy.arg(Api::kubeconfig("nodeweir", Api::URL))))
    };
    let proxy = RefCell::new(None);
    survives(
        |cluster, node| {
            proxy.replace(start(cluster));
            node.kubeconfig = Api::kubeconfig("nodeweir", "http://192.168.10.1:8001");
        },
        |cluster, node, change| {
            proxy.take();
            change();
            let listener = TcpListener::bind("192.168.10.1:8001").unwrap();
            let mut asked = Vec::new();
            for mut client in listener.incoming().flatten().take(100) {
                let mut request = [0; 4096];
                let length = client.read(&mut request).unwrap();
                client
                    .write_all(b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 2\r\nContent-Length: 4\r\n\r\nwait")
                    .unwrap();
                asked.extend(request[..length].starts_with(b"GET /api/v1/services").then(Instant::now));
                if asked.len() == 3 {
                    break;
                }
            }
            assert!(asked[2] - asked[0] >= Duration::from_secs(4), "it did not wait");
            assert!(node.agent().logs("answers 429").contains("will retry"));
            drop(listener);
            proxy.replace(start(cluster));
        },
    );
}

/// A balancer that keeps connections open, but forwards only for those of the present era, if that is even.
fn relay(listener: &TcpListener, era: &Arc<AtomicU32>) {
    for client in listener.incoming().flatten().take(200) {
        let server = TcpStream::connect("192.168.10.1:6443").unwrap();
        let born = era.load(Relaxed);
        for ends in [[&client, &server], [&server, &client]] {
            let [mut from, mut to] = ends.map(|it| it.try_clone().unwrap());
            let era = era.clone();
            thread::spawn(move || {
                let mut buffer = [0; 16384];
                while let Ok(length @ 1..) = from.read(&mut buffer) {
                    if era.load(Relaxed) == born && born.is_multiple_of(2) {
                        let _ = to.write_all(&buffer[..length]);
                    }
                }
            });
        }
    }
}

#[test]
fn the_way_to_it_goes_silent() {
    let era = Arc::new(AtomicU32::new(0));
    survives(
        |_, node| {
            let listener = TcpListener::bind("192.168.10.1:7443").unwrap();
            let era = era.clone();
            thread::spawn(move || relay(&listener, &era));
            node.kubeconfig = Api::kubeconfig("nodeweir", "https://192.168.10.1:7443");
        },
        |_, node, change| {
            era.store(1, Relaxed);
            change();
            node.agent().logs("cannot reach the API server");
            era.store(2, Relaxed);
        },
    );
}

#[test]
fn the_token_rotates() {
    let issue = |cluster: &Cluster, node: &Node| {
        let token = crate::admission::token(cluster, node, "nodeweir");
        std::fs::write(node.kubeconfig.with_extension("token"), token).unwrap();
    };
    survives(
        |cluster, node| issue(cluster, node),
        |cluster, node, change| {
            // The token ends with the pod that it is bound to.
            cluster.api.delete("/api/v1/namespaces/kube-system/pods/nodeweir");
            cluster.api.restart(cluster, || ());
            node.agent().logs("check the credentials");
            change();
            issue(cluster, node);
        },
    );
}
