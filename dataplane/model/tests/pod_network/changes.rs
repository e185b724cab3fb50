//! Following one Node at a time must give what a full plan gives.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_model::Family;
use nodeweir_model::arbitrary::{ip, seeded};
use nodeweir_model::links::{NextHop, Target};
use nodeweir_model::pod_network::wireguard::PublicKey;
use nodeweir_model::pod_network::*;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use crate::cluster::{NEAR, range};
use crate::kernel::apply;

const PORT: u16 = 51820;
const FAR: u8 = 2;
/// On-link as well, but this node has no address in it.
const BESIDE: u8 = 3;
/// No route leads there.
const CUT_OFF: u8 = 4;
/// A host of [`NEAR`] that is behind the router all the same.
const DIVERTED: u8 = 77;
const OWN: &str = "0";

/// The range that holds this one and its neighbours.
fn wide(family: Family, network: u8, bits: u8) -> IpNet {
    let range: IpNet = range(family, network);
    IpNet::new_assert(range.addr(), range.prefix_len() - bits).trunc()
}

/// The range that holds all Nodes' usual ones.
fn of_cluster(family: Family) -> IpNet {
    let mut wider = std::iter::successors(Some(range(family, 128)), IpNet::supernet);
    wider.find(|it| it.contains(&range(family, 255))).unwrap()
}

fn route(address: IpAddr) -> Option<(IpAddr, NodeRoute)> {
    let family = Family::of(address);
    let router = Target::Gateway { address: ip(family, NEAR, 254), link: 2 };
    let subnet = [NEAR, BESIDE, CUT_OFF].into_iter().find(|&it| range(family, it).contains(&address));
    let (destination, target) = match subnet {
        _ if address == ip(family, NEAR, DIVERTED) => (address.into(), router),
        Some(CUT_OFF) => return None,
        Some(subnet) => (range(family, subnet), Target::Link(2)),
        None => (family.everything(), router),
    };
    // The default route has two routers.
    let next_hop = |host| NextHop { link: 2, gateway: Some(ip(family, NEAR, host)), extra_weight: 0 };
    let next_hops = subnet.is_none().then(|| [254, 255].map(next_hop).into());
    Some((address, NodeRoute { destination, target, next_hops }))
}

fn routes<'a>(peers: impl IntoIterator<Item = &'a Peer>) -> NodeRoutes {
    peers.into_iter().flat_map(|peer| &peer.addresses).copied().filter_map(route).collect()
}

fn keyed(number: u8) -> EncryptionState {
    EncryptionState::WireGuard { key: PublicKey([number; 32]), port: PORT }
}

fn ordinary(number: u8, subnet: u8, encryption_state: EncryptionState) -> Peer {
    Peer {
        addresses: Family::ALL.map(|family| ip(family, subnet, number + 1)).into(),
        pod_ranges: Family::ALL.map(|family| range(family, 128 + number)).into(),
        created: number.into(),
        on_link: Some(Family::ALL.map(|family| range(family, NEAR)).into()),
        encryption_state,
    }
}

/// Mostly the Node's own addresses, ranges and key, and sometimes those of another.
fn peer(number: u8) -> impl Strategy<Value = Peer> {
    let whose = || prop_oneof![30 => Just(number), 1 => 0..8_u8, 2 => Just(number + 16)];
    let families = || {
        let odd = select(vec![&[][..], &[Family::V4], &[Family::V6]]);
        prop_oneof![6 => Just(&Family::ALL[..]), 1 => odd]
    };
    let subnet =
        prop_oneof![12 => Just(NEAR), 12 => Just(FAR), 4 => Just(BESIDE), 1 => Just(CUT_OFF), 1 => 128..140_u8];
    let host = prop_oneof![30 => whose().prop_map(|it| it + 1), 1 => Just(DIVERTED)];
    let bits = prop_oneof![40 => Just(0), 1 => 1..18_u8];
    let keyless = select(vec![EncryptionState::Silent, EncryptionState::Clear, EncryptionState::Keyless]);
    let state = prop_oneof![whose().prop_map(keyed), keyless];
    let addresses = (families(), subnet, host)
        .prop_map(|(families, subnet, host)| families.iter().map(|&it| ip(it, subnet, host)).collect());
    let ranges = (families(), whose(), bits)
        .prop_map(|(families, whose, bits)| families.iter().map(|&it| wide(it, 128 + whose, bits)).collect());
    let on_link = option::of(select(vec![Vec::new(), Family::ALL.map(|family| range(family, NEAR)).into()]));
    (addresses, ranges, 0..3_i64, on_link, state).prop_map(
        |(addresses, pod_ranges, created, on_link, encryption_state)| Peer {
            addresses,
            pod_ranges,
            created,
            on_link,
            encryption_state,
        },
    )
}

fn change() -> impl Strategy<Value = (u8, Option<Peer>)> {
    let of_other = (1..8_u8).prop_flat_map(|number| (Just(number), option::weighted(0.7, peer(number))));
    prop_oneof![30 => of_other, 1 => (Just(0), peer(0).prop_map(Some))]
}

prop_compose! {
    fn settings()(
        underlay in select(&[Underlay::Auto, Underlay::Direct, Underlay::Vxlan][..]),
        encryption in select(&[Encryption::None, Encryption::WireGuard { port: PORT }][..]),
        [cluster_ranges, guarded_ranges] in [0; 2].map(|_| {
            let family = || select(&Family::ALL[..]);
            vec(prop_oneof![4 => family().prop_map(of_cluster), 1 => family().prop_map(|it| range(it, 130))], 0..2)
        }),
        excluded in vec((select(&Family::ALL[..]), select(&[NEAR, FAR, FAR, 131][..])), 0..3),
    ) -> NetworkSettings {
        let excluded = excluded.into_iter().map(|(family, network)| range(family, network)).collect();
        let node_name = OWN.into();
        NetworkSettings { node_name, underlay, encryption, cluster_ranges, guarded_ranges, excluded, ..Default::default() }
    }
}

struct Agent {
    settings: NetworkSettings,
    nodes: BTreeMap<String, Peer>,
    kernel: Network,
    /// `None` before the first sync.
    settled: Option<(Basis, Plan)>,
}

impl Agent {
    fn new(settings: NetworkSettings) -> Self {
        let state = if settings.encryption == Encryption::None { EncryptionState::Clear } else { keyed(0) };
        let nodes = [(OWN.into(), ordinary(0, NEAR, state))].into();
        let mut this = Self { settings, nodes, kernel: Network::default(), settled: None };
        this.sync_all();
        this
    }

    fn plan(&self) -> (Basis, Plan) {
        let own: &Peer = &self.nodes[OWN];
        let subnets = Family::ALL.map(|family| range(family, NEAR)).into();
        let uplinks = Uplinks { mtu: 1500, routes: routes(self.nodes.values()), subnets, ..Uplinks::default() };
        let gateways: Vec<IpAddr> = own.pod_ranges.iter().filter_map(|range| range.hosts().nth(1)).collect();
        let state = NodeState { own, gateways: &gateways, uplinks: &uplinks, present: &self.kernel };
        let plan: Plan = plan(&self.settings, state, &self.nodes);
        (Basis::new(self.settings.clone(), own.clone(), gateways, uplinks, self.nodes.clone()), plan)
    }

    /// The events of a full sync's own writes cause another.
    fn sync_all(&mut self) {
        for _ in 0..3 {
            self.kernel = self.settled.insert(self.plan()).1.network.clone();
        }
    }

    /// Returns whether that took no full sync.
    fn follow(&mut self, number: u8, peer: Option<Peer>) -> bool {
        let name: String = number.to_string();
        match peer.clone() {
            Some(peer) => self.nodes.insert(name.clone(), peer),
            None => self.nodes.remove(&name),
        };
        let (_, expected) = self.plan();
        let (basis, plan) = self.settled.as_mut().unwrap();
        let routes: NodeRoutes = routes(&peer);
        let Some(update) = basis.prepare(plan, &name, peer, routes) else {
            self.sync_all();
            return false;
        };
        // The same steps in the same order, so all that holds between those of a full sync holds here too.
        assert_eq!(update.steps, diff(&self.kernel, &expected.network));
        update.steps.iter().for_each(|step| apply(&mut self.kernel, step.clone()));
        basis.apply(plan, update);
        assert_eq!(*plan, expected);
        assert_eq!(self.kernel, expected.network);
        assert_eq!(self.plan().1, Plan { switching: Vec::new(), ..expected }, "no sync follows");
        true
    }
}

#[test]
fn any_changes_of_single_nodes_lead_to_the_full_plan() {
    let all = Cell::new(0);
    let followed = Cell::new(0);
    let outcome = TestRunner::new(seeded(400)).run(&(settings(), vec(change(), 1..50)), |(settings, changes)| {
        let mut agent = Agent::new(settings);
        for (number, peer) in changes {
            all.set(all.get() + 1);
            followed.set(followed.get() + u32::from(agent.follow(number, peer)));
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(followed.get() > all.get() / 3, "only {followed:?} of {all:?} changes took no full plan");
}

#[test]
fn the_life_of_an_ordinary_node_takes_no_full_plan() {
    let wireguard = Encryption::WireGuard { port: PORT };
    for (underlay, encryption, subnet) in [
        (Underlay::Auto, Encryption::None, NEAR),
        (Underlay::Auto, Encryption::None, FAR),
        (Underlay::Direct, Encryption::None, FAR),
        (Underlay::Vxlan, Encryption::None, NEAR),
        (Underlay::Auto, wireguard, NEAR),
        (Underlay::Auto, wireguard, FAR),
    ] {
        let cluster_ranges: Vec<IpNet> = Family::ALL.map(of_cluster).into();
        let settings =
            NetworkSettings { node_name: OWN.into(), underlay, encryption, cluster_ranges, ..Default::default() };
        let state = |number| if encryption == wireguard { keyed(number) } else { EncryptionState::Clear };
        let mut agent = Agent::new(settings);
        agent.follow(1, Some(ordinary(1, subnet, state(1))));

        let running: Peer = ordinary(2, subnet, state(2));
        let silent = Peer { on_link: None, encryption_state: EncryptionState::Silent, ..running.clone() };
        let registered = Peer { pod_ranges: Vec::new(), ..silent.clone() };
        let rekeyed = Peer { encryption_state: state(9), ..running.clone() };
        let moved = Peer { addresses: ordinary(9, subnet, state(9)).addresses, ..rekeyed.clone() };
        let life = [Some(registered), Some(silent), Some(running), Some(rekeyed), Some(moved), None];
        // The second Node takes the ranges that the first has left.
        for number in [2, 3] {
            for peer in &life {
                assert!(agent.follow(number, peer.clone()), "{underlay:?}, {encryption:?}: {peer:?}");
            }
        }
    }
}
