//! The WireGuard link of a large cluster, in a real kernel.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::IpNet;
use nodeweir_lab::*;
use nodeweir_link::Netlink;
use nodeweir_link::pod_network::{Writer, uplinks};
use nodeweir_model::pod_network::wireguard::{self, PrivateKey, PublicKey};
use nodeweir_model::pod_network::{Encryption, EncryptionState, NetworkSettings, NodeState, Peer, Step, diff, plan};

fn encryption_state() -> EncryptionState {
    EncryptionState::WireGuard { key: PublicKey(std::array::from_fn(|_| fastrand::u8(..))), port: 51820 }
}

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn a_change_to_one_of_5000_nodes_touches_one_peer() {
    let lab = Lab::enter();
    let host = lab.host("node", Subnet::Near);
    let key = PrivateKey::new([7; 32]);
    let mut netlink = host.enter(Netlink::open).unwrap();
    let peer = |number: u32| {
        let range = IpNet::new_assert(Ipv4Addr::from(0x0a00_0000 + (number << 8)).into(), 24);
        let addresses = vec![Ipv4Addr::from(0xac10_0001 + number).into()];
        (
            number.to_string(),
            Peer { addresses, pod_ranges: vec![range], encryption_state: encryption_state(), ..Peer::default() },
        )
    };
    let mut nodes: BTreeMap<_, _> = (0..5000).map(peer).collect();
    let settings = NetworkSettings {
        node_name: "0".into(),
        encryption: Encryption::WireGuard { port: 51820 },
        ..Default::default()
    };
    let mut sync = |nodes: &BTreeMap<String, Peer>| {
        let uplinks = uplinks(&mut netlink, &nodes["0"], nodes).unwrap();
        let writer = Writer::observe(&mut netlink, Some(&key)).unwrap();
        let state = NodeState {
            own: &nodes["0"],
            gateways: &[[10, 0, 0, 1].into()],
            uplinks: &uplinks,
            present: &writer.present,
        };
        let wanted = plan(&settings, state, nodes).network;
        let steps = diff(&writer.present, &wanted);
        assert_eq!(Vec::from_iter(writer.write(&wanted).errors.iter().map(ToString::to_string)), [""; 0]);
        steps
    };

    host.enter(|| {
        sync(&nodes);
        assert_eq!(sync(&nodes), []);
        let old = nodes["77"].encryption_state.key().unwrap();
        let new = encryption_state();
        nodes.get_mut("77").unwrap().encryption_state = new;
        let steps = sync(&nodes);
        let [Step::WireGuard(wireguard::Step::DeletePeer(gone)), Step::WireGuard(wireguard::Step::AddPeer(added, _))] =
            steps[..]
        else {
            panic!("{steps:?}");
        };
        assert_eq!((gone, Some(added), sync(&nodes)), (old, new.key(), Vec::new()));
    });
    assert_eq!(host.sh("wg show nodeweir-wg persistent-keepalive | grep -c 'off$'"), "4999");
}
