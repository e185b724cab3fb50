//! `leases.db`. The released plugin left every row in the `-wal` file, so the two belong together.
//!
//! In each of [`RANGES`], address 2 was freed, 3 was never given out, and the cursor is at 4. That belongs to
//! `default/web`, which has hostPort 81 on TCP and UDP, and 82 on TCP at 192.168.10.10 alone.

use nodeweir_lab::*;

use super::{columns, restore};

/// Small, so that a few pods go all the way round.
const RANGES: [&str; 2] = ["10.244.1.0/29", "fd00:244:0:1::/125"];

/// Wires `web` with another database, so that its name and hostPorts can come only from the fixture.
fn wire_web(node: &Node) -> (Host, Server) {
    let configuration = json!({"ranges": RANGES, "stateDir": node.folder("scratch")});
    let hosts = ["second", "third", "web"].map(Host::bare);
    let calls = hosts.each_ref().map(|host| Call::new(node, host, configuration.clone()));
    calls.iter().for_each(|call| drop(call.run("ADD").unwrap()));
    calls[..2].iter().for_each(|call| drop(call.run("DEL").unwrap()));
    let [.., web] = hosts;
    let server = web.serve(PORT);
    (web, server)
}

pub fn opens_whole(cluster: &Cluster) {
    let mut node = cluster.idle_node("a", Subnet::Near);
    let outside = cluster.host("outside", Subnet::Near);
    cluster.api.delete("/api/v1/nodes/a");
    node.ranges = RANGES.map(|it| it.parse().unwrap()).into();
    cluster.api.apply(&node.object());
    let (web, _server) = wire_web(&node);
    restore(&node, &["leases.db", "leases.db-wal"]);
    node.start(Proxy::Nodeweir, &[]);

    assert_eq!(
        columns(&node.status()["leases"], &["address", "pod", "link"]),
        ["10.244.1.4", "fd00:244:0:1::4"].map(|address| json!([address, "default/web", "nwp9622805752d4"]))
    );
    for family in Family::ALL {
        outside.reaches(Tcp, node.at(family, 81), &["web"]);
        outside.reaches(Udp, node.at(family, 81), &["web"]);
    }
    assert_eq!(Family::ALL.map(|family| outside.ask(Tcp, node.at(family, 82)).label()), ["web", "refused"]);

    // On from the cursor, round to the start, and the freed address last.
    let call = |pod: &Host| node.cni(pod).with(json!({"ranges": RANGES}));
    for (number, [four, six]) in [[5, 5], [6, 6], [3, 7], [2, 3]].into_iter().enumerate() {
        let result = call(&Host::bare(&format!("new{number}"))).run("ADD").unwrap();
        assert_eq!(
            json!(Call::addresses(&result)),
            json!([format!("10.244.1.{four}"), format!("fd00:244:0:1::{six}")])
        );
    }

    call(&web).run("DEL").unwrap();
    assert_eq!(outside.ask(Tcp, node.at(V4, 81)), Outcome::Refused);
    assert!(!node.ip("link show").contains("nwp9622805752d4"));
    let pods = columns(&node.status()["leases"], &["pod"]);
    assert!(pods.len() == 8 && !pods.contains(&json!(["default/web"])), "{pods:?}");
}
