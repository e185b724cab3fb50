use std::net::Ipv4Addr;

use ipnet::IpNet;
use nodeweir_model::Family;
use nodeweir_model::arbitrary::{ip, seeded};
use nodeweir_model::pod_network::wireguard::PublicKey;
use nodeweir_model::pod_network::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::cluster::{Cluster, cluster, range};
use crate::kernel::{apply, delete_wireguard};

const PORT: u16 = 51820;

fn keyed(number: u32) -> EncryptionState {
    let mut key = [0; 32];
    key[..4].copy_from_slice(&number.to_be_bytes());
    EncryptionState::WireGuard { key: PublicKey(key), port: PORT }
}

/// Some keys come twice.
fn broken_or_keyed() -> impl Strategy<Value = EncryptionState> {
    prop_oneof![1 => Just(EncryptionState::Silent), 1 => Just(EncryptionState::Keyless), 4 => (1..9_u32).prop_map(keyed)]
}

fn stances() -> impl Strategy<Value = Vec<EncryptionState>> {
    vec(prop_oneof![1 => Just(EncryptionState::Clear), 4 => broken_or_keyed()], 6)
}

fn all_keyed() -> impl Iterator<Item = EncryptionState> {
    (1..).map(keyed)
}

/// The agent that plans has encryption on, and the Nodes show these stances.
fn encrypting(mut cluster: Cluster, stances: impl IntoIterator<Item = EncryptionState>) -> Cluster {
    cluster.settings.encryption = Encryption::WireGuard { port: PORT };
    cluster
        .nodes
        .values_mut()
        .zip(stances)
        .for_each(|(peer, encryption_state)| peer.encryption_state = encryption_state);
    cluster
}

fn any_stage() -> impl Strategy<Value = Cluster> {
    (cluster(), stances(), prop::bool::weighted(0.7)).prop_map(|(cluster, stances, is_on)| {
        let mut cluster = encrypting(cluster, stances);
        if !is_on {
            cluster.settings.encryption = Encryption::None;
        }
        cluster
    })
}

/// Without a route or a guard, a packet takes the default route.
fn leaves_in_the_clear(network: &Network, range: &IpNet) -> bool {
    network.routes.get(range).or(network.guards.get(range)).is_none_or(|hop| hop.is_clear())
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn the_steps_lead_through_any_switches_and_then_end(stages in vec(any_stage(), 1..5)) {
        let mut network = Network::default();
        for stage in stages {
            // A silent Node that loses its clear route in one sync is sealed in the next.
            for _ in 0..2 {
                let wanted = stage.plan_over(&network).network;
                diff(&network, &wanted).into_iter().for_each(|step| apply(&mut network, step));
                prop_assert_eq!(&network, &wanted);
            }
            prop_assert_eq!(diff(&network, &stage.plan_over(&network).network), []);
        }
    }

    #[test]
    fn whichever_step_fails_no_sealed_range_is_left_in_the_clear(before in any_stage(), after in any_stage()) {
        let mut network = before.plan().network;
        let Plan { network: wanted, encrypted, .. } = after.plan_over(&network);
        let mut closed = Vec::from_iter(encrypted.ranges.keys().filter(|range| !leaves_in_the_clear(&network, range)));
        for step in diff(&network, &wanted) {
            // The kernel can refuse a link, so all must be closed by then.
            if matches!(step, Step::WireGuard(_) | Step::CreateTunnel(..)) {
                closed = encrypted.ranges.keys().collect();
            }
            prop_assert!(!closed.iter().any(|range| leaves_in_the_clear(&network, range)), "before {step:?}");
            apply(&mut network, step);
        }
        if network.wireguard.is_some() {
            delete_wireguard(&mut network);
        }
        prop_assert!(!encrypted.ranges.keys().any(|range| leaves_in_the_clear(&network, range)));
    }

    #[test]
    fn no_fault_puts_a_pair_back_in_the_clear(
        cluster in cluster(),
        faults in vec((vec(broken_or_keyed(), 6), any::<bool>(), 2..12_u8), 1..5),
    ) {
        let mut cluster = encrypting(cluster, all_keyed());
        let Plan { mut network, mut encrypted, .. } = cluster.plan();
        // Deleting the Node of such a range must give the other Node its address back.
        encrypted.ranges.retain(|range, _| !cluster.addresses().any(|ip| range.contains(&ip)));
        for (stances, loses_link, deleted) in faults {
            cluster = encrypting(cluster, stances);
            cluster.nodes.remove(&deleted.to_string());
            if loses_link {
                delete_wireguard(&mut network);
            }
            network = cluster.plan_over(&network).network;
            prop_assert!(!encrypted.ranges.keys().any(|range| leaves_in_the_clear(&network, range)));
        }
    }

    /// In each round, some agents restart with the new setting, and then publish it.
    #[test]
    fn both_ends_agree_throughout_a_rollout(mut cluster in cluster(), turns in vec(0..3_u8, 6)) {
        // A pair that has no path in the clear has no traffic to keep.
        cluster.settings.underlay = Underlay::Auto;
        for (peer, number) in cluster.nodes.values_mut().zip(1..) {
            peer.addresses = vec![Ipv4Addr::new(10, 0, 0, number).into()];
            peer.pod_ranges = vec![range(Family::V4, 100 + number)];
            peer.encryption_state = EncryptionState::Clear;
        }
        let names = Vec::from_iter(cluster.nodes.keys().cloned());
        let mut agents = Vec::from_iter(names.iter().map(|name| {
            cluster.settings.node_name.clone_from(name);
            (Encryption::None, cluster.plan().network)
        }));
        for wanted in [Encryption::WireGuard { port: PORT }, Encryption::None] {
            for (round, publishes) in (0..3).flat_map(|round| [(round, false), (round, true)]) {
                for at in (0..names.len()).filter(|&at| turns[at] == round) {
                    agents[at].0 = wanted;
                    if publishes {
                        let encryption_state = if wanted == Encryption::None { EncryptionState::Clear } else { keyed(at as u32) };
                        cluster.nodes.get_mut(&names[at]).unwrap().encryption_state = encryption_state;
                    }
                }
                let mut encrypted = Vec::new();
                for (name, (setting, network)) in names.iter().zip(&mut agents) {
                    cluster.settings.node_name.clone_from(name);
                    cluster.settings.encryption = *setting;
                    let plan = cluster.plan_over(network);
                    encrypted.extend(plan.encrypted.ranges.into_values().map(|other| (name.clone(), other)));
                    *network = plan.network;
                }
                let encrypting = cluster.nodes.values().filter(|peer| peer.encryption_state.encrypts()).count();
                prop_assert_eq!(encrypted.len(), encrypting * encrypting.saturating_sub(1));
                prop_assert!(encrypted.iter().all(|(a, b)| encrypted.contains(&(b.clone(), a.clone()))));
            }
        }
        prop_assert!(agents.iter().all(|(_, network)| network.wireguard.is_none() && network.guards.is_empty()));
    }

    #[test]
    fn a_peer_may_use_only_its_own_nodes_addresses(cluster in cluster(), stances in stances()) {
        let cluster = encrypting(cluster, stances);
        let Plan { network, pairs, .. } = cluster.plan();
        for (key, peer) in &network.wireguard.unwrap().peers {
            let holders = Vec::from_iter(pairs.iter().filter(|it| it.1.contact.as_ref().is_ok_and(|it| it.0 == *key)));
            let [(name, pair)] = holders[..] else { panic!("{holders:?}") };
            let Peer { addresses, pod_ranges, .. } = &cluster.nodes[name];
            prop_assert_ne!(cluster.nodes["1"].encryption_state.key(), Some(*key));
            prop_assert!(addresses.contains(&peer.endpoint.unwrap().ip()));
            prop_assert!(pair.is_encrypted || peer.allowed.is_empty());
            prop_assert!(peer.allowed.iter().all(|it| pod_ranges.contains(it) || addresses.contains(&it.addr())));
            prop_assert!(peer.allowed.iter().all(|it| !cluster.nodes["1"].pod_ranges.contains(it)));
        }
    }

    #[test]
    fn a_node_gains_nothing_by_taking_a_pods_address(
        cluster in cluster(),
        (thief, victim) in (2..7_u8, 2..7_u8),
        (family, is_running) in (select(&Family::ALL[..]), any::<bool>()),
    ) {
        let mut cluster = encrypting(cluster, all_keyed());
        let Plan { network, encrypted, .. } = cluster.plan();
        let pod = ip(family, 100 + victim, 7);
        let range = encrypted.ranges.keys().find(|range| range.contains(&pod));
        let (Some(thief), Some(range)) = (cluster.nodes.get_mut(&thief.to_string()), range) else { return Ok(()) };
        thief.addresses.retain(|&ip| !family.has(ip));
        thief.addresses.push(pod);
        let network = cluster.plan_over(&if is_running { network } else { Network::default() }).network;
        prop_assert!(!is_running || !leaves_in_the_clear(&network, range));
        for peer in network.wireguard.unwrap().peers.values() {
            prop_assert!(!peer.allowed.contains(&pod.into()));
            prop_assert!(!is_running || peer.endpoint.unwrap().ip() != pod, "a loop");
        }
    }

    #[test]
    fn of_nodes_with_one_key_all_but_the_oldest_give_it_up(cluster in cluster(), stances in stances()) {
        let mut cluster = encrypting(cluster, stances);
        for (name, own) in cluster.nodes.clone() {
            cluster.settings.node_name = name;
            let is_older_twin = |it: &Peer| it.created < own.created && it.encryption_state.key() == own.encryption_state.key();
            let expected = own.encryption_state.key().filter(|_| cluster.nodes.values().any(is_older_twin));
            prop_assert_eq!(cluster.plan().taken_key, expected);
        }
    }

    #[test]
    fn pods_fit_wireguard_and_no_vxlan_is_left(cluster in cluster()) {
        let cluster = encrypting(cluster, all_keyed());
        let Plan { network, pod_mtu, .. } = cluster.plan();
        prop_assert_eq!(&network.tunnels, &Default::default());
        prop_assert!(network.routes.values().all(|hop| !hop.is_clear()));
        let device = network.wireguard.unwrap();
        let mut endpoints = device.peers.values().flat_map(|peer| peer.endpoint);
        let over_ipv6 = endpoints.any(|it| it.is_ipv6()) || cluster.nodes["1"].address(Family::V4).is_none();
        prop_assert_eq!([pod_mtu, device.mtu], [cluster.mtu - if over_ipv6 { 80 } else { 60 }; 2]);
    }
}

#[test]
fn a_change_to_one_of_5000_nodes_touches_one_peer() {
    let address = |number: u32| Ipv4Addr::from_bits(0xac10_0000 + number).into();
    let peer = |number: u32| Peer {
        addresses: vec![address(number)],
        pod_ranges: vec![IpNet::new_assert(Ipv4Addr::from_bits(0x0a80_0000 + (number << 8)).into(), 24)],
        encryption_state: keyed(number),
        ..Peer::default()
    };
    let nodes = (1..=5000).map(|number| (number.to_string(), peer(number))).collect();
    let settings = NetworkSettings { node_name: "1".into(), ..NetworkSettings::default() };
    let mut cluster = encrypting(Cluster { settings, nodes, mtu: 1500 }, []);
    let present = cluster.plan().network;
    assert_eq!(present.wireguard.as_ref().unwrap().peers.len(), 4999);
    let mut steps_for = |changed: Peer| {
        cluster.nodes.insert("77".into(), changed);
        diff(&present, &cluster.plan_over(&present).network)
    };
    use Step::WireGuard;
    use wireguard::Step::{AddPeer, DeletePeer, SetAllowed, SetEndpoint};
    assert_eq!(steps_for(peer(77)), []);
    let rotated = steps_for(Peer { encryption_state: keyed(9999), ..peer(77) });
    assert!(matches!(rotated[..], [WireGuard(DeletePeer(_)), WireGuard(AddPeer(..))]), "{rotated:?}");
    let moved = steps_for(Peer { addresses: vec![address(9999)], ..peer(77) });
    assert!(matches!(moved[..], [WireGuard(SetEndpoint(..)), WireGuard(SetAllowed(..))]), "{moved:?}");
    let broken = steps_for(Peer { encryption_state: EncryptionState::Keyless, ..peer(77) });
    assert_eq!(broken, [WireGuard(DeletePeer(keyed(77).key().unwrap()))]);
}
