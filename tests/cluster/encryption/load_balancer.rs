//! Floating addresses on nodes that encrypt. Both features steer by the same field of the marks.

use nodeweir_lab::load_balancer::{NEAR_RANGES, second_link};
use nodeweir_lab::*;

use super::wire::{Connections, Path, Wire};
use super::{ON, kubeadm_cluster, sees};

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn the_hop_from_the_holder_is_encrypted_and_replies_return_on_either_link() {
    let cluster = kubeadm_cluster();
    cluster.allow_load_balancers();
    let _controller = cluster.controller(&[]);
    let [a, b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &[ON, "--load-balancer"]));
    let outside = cluster.host("outside", Subnet::Near);
    let (_edge, behind_edge) = second_link();
    a.ip("link set eth1 up\naddress add 172.30.0.2/24 dev eth1\naddress add fd00:30::2/64 dev eth1");
    let only_a = json!({"nodeSelector": {"matchLabels": {"topology.kubernetes.io/zone": "zone-a"}}});
    cluster.pool("near", &NEAR_RANGES, only_a.clone());
    cluster.pool("edge", &["172.30.0.100", "fd00:30::100"], only_a);
    let server = b.pod("secret-server");
    let neighbour = b.pod("secret-client");
    [(&a, &b), (&b, &a)].into_iter().for_each(|(node, other)| sees(node, other, "encrypted"));

    let mut paths = Vec::new();
    for (pool, client) in [("near", &outside), ("edge", &behind_edge)] {
        let request = json!({"metadata": {"annotations": {"nodeweir.io/address-pool": pool}}});
        let frontends = cluster.balancer(pool, request, &[&server]).frontends();
        for (name, from) in [("outside", client), ("a pod", &neighbour)] {
            paths.extend(Path::both(name, from, |family| frontends[family as usize]));
        }
    }
    paths.iter().for_each(|path| path.client.reaches(Tcp, path.to, &["secret-server"]));
    let wire = Wire::tap(&cluster, &outside);
    Connections::open(&paths).all_answer(20_000);
    wire.shows_nothing();
}
