//! Whatever breaks, nothing goes in the clear, and what can heal does.

use std::io::Read;

use nodeweir_lab::*;

use super::wire::{Chatter, Path, Wire};
use super::{KEY, ON, annotations, kubeadm_cluster, peer, sees};

/// The agent reads its key file at each sync.
const FLAGS: [&str; 2] = [ON, "--iptables-sync-period=5s"];

struct Scene {
    cluster: Cluster,
    a: Node,
    b: Node,
    client: Pod,
    server: Pod,
    outside: Host,
    wire: Wire,
    /// From `client` and from `a` to `server`, and back.
    between_pods: Chatter,
    /// From `client` to `b`.
    to_node: Chatter,
}

/// One test, since agents are slow to start under emulation.
#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn no_fault_puts_a_marker_on_the_wire() {
    let cluster = kubeadm_cluster();
    let outside = cluster.host("outside", Subnet::Near);
    let [a, b] = ["secret-a", "secret-b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    [(&a, &b), (&b, &a)].into_iter().for_each(|(node, other)| sees(node, other, "encrypted"));
    let client = a.pod("secret-client");
    let server = b.pod("secret-server");
    let _host = b.serve(PORT);
    let wire = Wire::tap(&cluster, &outside);
    let between_pods = Chatter::start(
        &[
            Path::both("pod to pod", &client, |family| server.at(family, PORT)),
            Path::both("node to pod", &a, |family| server.at(family, PORT)),
            Path::both("back", &server, |family| client.at(family, PORT)),
        ]
        .concat(),
    );
    let to_node = Chatter::start(&Path::both("pod to node", &client, |family| b.at(family, PORT)));
    let mut scene = Scene { cluster, a, b, client, server, outside, wire, between_pods, to_node };
    scene.works();
    scene.the_private_key_stays_private();
    scene.clear_packets_cannot_claim_a_pod_range();
    scene.a_node_forgets_a_connection();
    scene.a_node_without_a_key_gets_nothing();
    scene.doctor_names_a_blocked_port();
    scene.keys_change();
    scene.nodes_lose_their_annotations_and_are_replaced();
    scene.the_link_is_deleted();
    scene.cleanup_leaves_nothing();
}

impl Scene {
    #[track_caller]
    fn works(&self) {
        [&self.between_pods, &self.to_node].into_iter().for_each(Chatter::is_answered);
        self.wire.shows_nothing();
    }

    #[track_caller]
    fn is_closed(&self) {
        [&self.between_pods, &self.to_node].into_iter().for_each(Chatter::is_unanswered);
        self.wire.shows_nothing();
    }

    /// The verdict of `explain` on a connection from `client`.
    fn verdict(&self, server: &Host) -> Value {
        let question = format!("explain {} --from {} --output json", server.at(V4, PORT), self.client.address(V4));
        serde_json::from_str::<Value>(&self.a.run(&question).unwrap()).unwrap()["frontends"][0]["verdict"].take()
    }

    /// A new Node gets its addresses in a second request, and until then they are a stranger's.
    #[track_caller]
    fn knows_keyless(&self, node: &Node) {
        sees(&self.a, node, "dropped");
        eventually_eq(|| self.verdict(node), "dropped");
    }

    fn the_private_key_stays_private(&self) {
        let Self { cluster, a, .. } = self;
        let path = a.folder("state-dir/wireguard.key").display().to_string();
        assert_eq!(a.sh(&format!("stat -c '%a %U' {path}")), "600 root");
        assert_eq!(annotations(cluster, a)[KEY], a.sh(&format!("wg pubkey <{path}")));
        let key = a.sh("wg show nodeweir-wg private-key");
        assert_eq!(key, a.sh(&format!("cat {path}")));
        let doctor = a.run("doctor").unwrap_or_else(|text| text);
        let objects = ["nodes", "events"].map(|kind| cluster.api.get(&format!("/api/v1/{kind}")).to_string());
        assert!(
            ![a.agent().log(), a.status().to_string(), a.metrics(), doctor, objects.concat()].concat().contains(&key)
        );
    }

    fn clear_packets_cannot_claim_a_pod_range(&self) {
        let Self { a, client, server, outside, .. } = self;
        a.sh("for link in all eth0; do echo 0 >/proc/sys/net/ipv4/conf/$link/rp_filter; done");
        for family in Family::ALL {
            outside.ip(&format!("route add {} via {}", client.address(family), a.address(family)));
            let sink = client.sink(4000);
            let to = client.at(family, 4000);
            let dropped = || crate::flows::dropped(a, "", "", "unencrypted");
            let forger = outside.forge(server.address(family));
            let before = dropped();
            eventually("a hundred are dropped", || {
                (0..20).for_each(|_| _ = forger.send_to(b"forged", to).unwrap());
                dropped() >= before + 100.0
            });
            sink.got_nothing();
            outside.udp(family).send_to(b"honest", to).unwrap();
            sink.gets_some();
        }
        a.sysctl("net/ipv4/conf/all/rp_filter", 1);
    }

    fn a_node_forgets_a_connection(&self) {
        let server = self.b.bind_udp(4100);
        let flow = self.client.flow(Udp, self.b.at(V4, 4100));
        let pod_speaks = || flow.0.send(b"secret-question\n").and_then(|_| server.recv_from(&mut [0; 64])).unwrap().1;
        let client = pod_speaks();
        let node_says = |text: &[u8]| server.send_to(text, client).and_then(|_| (&flow.0).read(&mut [0; 64])).unwrap();
        self.b.sh("conntrack -D -p udp --dport 4100 2>&1");
        node_says(b"harmless");
        pod_speaks();
        node_says(b"secret-answer\n");
        self.works();
    }

    /// It also shows that the others keep their sessions while a Node comes, changes and goes.
    fn a_node_without_a_key_gets_nothing(&self) {
        let Self { cluster, a, b, client, .. } = self;
        let sent_to_b = || peer(a, b)["sentBytes"].as_u64().unwrap();
        let before = sent_to_b();
        let new = cluster.idle_node("secret-new", Subnet::Near);
        let pod = new.foreign_pod("secret-stranger");
        let _host = new.serve(PORT);
        self.knows_keyless(&new);
        let paths = [&pod.host, &new.host].map(|host| Path::both("keyless", client, |family| host.at(family, PORT)));
        let chatter = Chatter::start(&paths.concat());
        chatter.is_unanswered();
        a.finds("encryption", "fault", &["Node secret-new (no agent has published its settings)"]);
        assert_eq!(self.verdict(&pod), "dropped");

        let settings = annotations(cluster, b)["nodeweir.io/settings"].take();
        for (key, reason) in
            [(json!("nonsense"), "no usable key"), (annotations(cluster, b)[KEY].take(), "key of Node secret-b")]
        {
            let patch = json!({"metadata": {"annotations": {KEY: key, "nodeweir.io/settings": settings}}});
            cluster.api.patch(&Api::path(&new.object()), patch);
            eventually(reason, || peer(a, &new)["reason"].as_str().unwrap().contains(reason));
            chatter.is_unanswered();
        }
        self.works();
        // Its address is now a stranger's, but its pods may still run.
        drop(chatter);
        let chatter = Chatter::start(&paths[0]);
        cluster.api.delete(&Api::path(&new.object()));
        eventually("the Node is gone", || peer(a, &new).is_null());
        chatter.is_unanswered();
        self.works();
        assert!(sent_to_b() > before && a.sh("wg show nodeweir-wg peers") == annotations(cluster, b)[KEY]);
    }

    fn doctor_names_a_blocked_port(&self) {
        let Self { a, b, .. } = self;
        a.finds("reachability", "ok", &["1440 bytes"]);
        b.sh("nft 'table inet harm { chain input { type filter hook input priority 0; udp dport 51820 drop; }; }'");
        a.finds("reachability", "fault", &["not through WireGuard: UDP port 51820 is blocked"]);
        self.is_closed();
        b.sh("nft delete table inet harm");
        self.works();
    }

    fn keys_change(&mut self) {
        let changes = |scene: &mut Self, cause: fn(&mut Self)| {
            let old = annotations(&scene.cluster, &scene.b)[KEY].take();
            cause(scene);
            let is_new =
                |key: &Value| ![&Value::Null, &old, &annotations(&scene.cluster, &scene.a)[KEY]].contains(&key);
            eventually("a has b's new key", || is_new(&peer(&scene.a, &scene.b)["publicKey"]));
            scene.works();
        };
        changes(self, |scene| std::fs::remove_file(scene.b.folder("state-dir/wireguard.key")).unwrap());
        changes(self, |Self { a, b, .. }| {
            // As on a cloned disk.
            std::fs::copy(a.folder("state-dir/wireguard.key"), b.folder("state-dir/wireguard.key")).unwrap();
            b.agent().logs("an older Node has this node's WireGuard key");
        });
        changes(self, |Self { b, .. }| {
            b.agent = None;
            std::fs::remove_dir_all(b.folder("state-dir")).unwrap();
            b.start(Proxy::Nodeweir, &FLAGS);
        });
    }

    fn nodes_lose_their_annotations_and_are_replaced(&mut self) {
        let path = Api::path(&self.b.object());
        self.b.agent = None;
        self.works();
        self.cluster.api.patch(&path, json!({"metadata": {"annotations": null}}));
        sees(&self.a, &self.b, "dropped");
        self.is_closed();

        // Without its Node, the address is nobody's.
        self.to_node = Chatter::start(&[]);
        self.cluster.api.delete(&path);
        eventually("the Node is gone", || peer(&self.a, &self.b).is_null());
        self.between_pods.is_unanswered();
        self.cluster.api.apply(&self.b.object());
        self.knows_keyless(&self.b);
        self.to_node = Chatter::start(&Path::both("pod to node", &self.client, |family| self.b.at(family, PORT)));
        self.is_closed();
        std::fs::remove_file(self.b.folder("state-dir/wireguard.key")).unwrap();
        self.b.start(Proxy::Nodeweir, &FLAGS);
        self.works();
    }

    fn the_link_is_deleted(&mut self) {
        for harm in ["link delete nodeweir-wg", "link set nodeweir-wg down", "rule delete priority 119"] {
            self.a.ip(harm);
            self.works();
        }
        self.a.agent = None;
        self.works();
        self.a.ip("link delete nodeweir-wg");
        self.is_closed();
        // The table and the guard routes each suffice for the pod ranges.
        self.a.ip("route flush proto 110");
        self.a.sh("ip -6 route flush proto 110");
        self.is_closed();
        self.a.start(Proxy::Nodeweir, &FLAGS);
        self.works();

        self.a.agent = None;
        self.to_node = Chatter::start(&[]);
        self.a.sh("nft flush ruleset; ip link delete nodeweir-wg");
        self.is_closed();
        self.a.start(Proxy::Nodeweir, &FLAGS);
        self.works();
    }

    fn cleanup_leaves_nothing(mut self) {
        drop((self.between_pods, self.to_node));
        self.a.agent = None;
        let kubeconfig = self.a.kubeconfig.display();
        let name = &self.a.name;
        let report = self.a.run(&format!("cleanup --kubeconfig {kubeconfig} --hostname-override {name}")).unwrap();
        assert!(["link nodeweir-wg", "wireguard.key", KEY].iter().all(|it| report.contains(it)), "{report}");
        assert_eq!(annotations(&self.cluster, &self.a), Value::Null);
        assert!(!self.a.folder("state-dir/wireguard.key").exists());
        let left = self.a.sh("ip link show type wireguard; for it in -4 -6; do ip $it route show proto 110; ip $it rule show priority 119; done");
        assert_eq!(left, "");
        sees(&self.b, &self.a, "dropped");
    }
}
