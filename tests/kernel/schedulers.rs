//! Schedulers and affinity, with many clients and endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use nodeweir_lab::*;
use nodeweir_model::Frontend;
use nodeweir_model::arbitrary::{ip, ready_endpoint};
use nodeweir_model::services::{self, *};

use crate::proxy::Proxy;
use crate::{DUAL, Rig};

const NODE_PORT: u16 = 30080;

/// One host plays all clients, and another all endpoints.
struct World {
    rig: Rig,
    clients: Host,
    _servers: Host,
    proxy: Proxy,
}

impl World {
    fn new() -> Self {
        let rig = Rig::new(&DUAL);
        let [clients, servers] = ["clients", "servers"].map(|name| rig.add(name).0);
        for (host, network) in [(&clients, 100), (&servers, 101)] {
            host.sysctl("net/ipv6/ip_nonlocal_bind", 1);
            for (family, length) in Family::ALL.into_iter().zip([24, 120]) {
                let range = format!("{}/{length}", ip(family, network, 0));
                host.ip(&format!("link set lo up\nroute add local {range} dev lo"));
                rig.node.ip(&format!("route add {range} via {}", host.address(family)));
            }
        }
        let listener = servers.enter(|| TcpListener::bind(("::", PORT))).unwrap();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let [own, peer] = [stream.local_addr(), stream.peer_addr()].map(|it| it.unwrap().ip().to_canonical());
                let _ = std::io::Write::write_all(&mut stream, format!("{own} {peer}\n").as_bytes());
                let _ = stream.read_to_end(&mut Vec::new());
            }
        });
        // A host does not solicit its gateway from an address that only a route gives it.
        for family in Family::ALL {
            eventually("the hosts know their gateway", || clients.try_flow(Tcp, servers.at(family, PORT)).is_ok());
        }
        Self { proxy: Proxy::new(&rig.node), rig, clients, _servers: servers }
    }

    fn load(&mut self) {
        self.proxy = Proxy::load(&self.rig.node, std::mem::take(&mut self.proxy.planner));
    }

    /// The endpoints with even numbers run on the node.
    fn describe(&mut self, number: u8, spec: services::Service, endpoints: &[u8]) {
        let name = Name::new("default", &number.to_string());
        let node_port = (number == 1).then_some(NODE_PORT);
        let ports = [ServicePort { name: "".into(), protocol: Tcp, port: 80, node_port }].into();
        let cluster_ips = Family::ALL.map(|family| ip(family, 96, number)).into();
        self.proxy.planner.set_service(name.clone(), Some(services::Service { cluster_ips, ports, ..spec }));
        for family in Family::ALL {
            let endpoint = |&host: &u8| {
                ready_endpoint(ip(family, 101, host), if host % 2 == 0 { Locality::Here } else { Locality::Elsewhere })
            };
            let ports = [SlicePort { name: "".into(), protocol: Tcp, port: PORT }].into();
            let slice =
                Slice { service: name.clone(), family, ports, endpoints: endpoints.iter().map(endpoint).collect() };
            self.proxy.planner.set_slice(Name::new(family.name(), name.name()), Some(slice));
        }
    }

    fn set(&mut self, number: u8, spec: services::Service, endpoints: &[u8]) {
        self.describe(number, spec, endpoints);
        assert_eq!(self.proxy.commit(), [""; 0]);
    }

    /// Those of the first Service.
    fn frontends(&self, family: Family) -> [SocketAddr; 2] {
        [cluster_ip(family, 1), self.rig.node.at(family, NODE_PORT)]
    }

    /// The number of the endpoint that answers.
    fn ask(&self, client: u8, port: u16, to: SocketAddr) -> u8 {
        let from = (ip(Family::of(to.ip()), 100, client), port).into();
        let label = self.clients.ask_from(Tcp, from, to).label();
        number(label.parse().unwrap_or_else(|_| panic!("{from} to {to}: {label}")))
    }

    fn choices(&self, to: SocketAddr) -> Vec<u8> {
        (1..=24).map(|client| self.ask(client, 0, to)).collect()
    }
}

fn number(endpoint: IpAddr) -> u8 {
    match endpoint {
        IpAddr::V4(ip) => ip.octets()[3],
        IpAddr::V6(ip) => ip.octets()[15],
    }
}

fn cluster_ip(family: Family, number: u8) -> SocketAddr {
    (ip(family, 96, number), 80).into()
}

fn spec(scheduler: &str, affinity_seconds: Option<u32>) -> services::Service {
    services::Service { scheduler: scheduler.into(), affinity_seconds, ..Default::default() }
}

fn counts(choices: &[u8]) -> Vec<(u8, usize)> {
    let mut counts = BTreeMap::new();
    choices.iter().for_each(|&choice| *counts.entry(choice).or_default() += 1);
    counts.into_iter().collect()
}

#[test]
fn round_robin_takes_exact_turns_across_frontends_whatever_other_services_get() {
    let mut world = World::new();
    (1..=2).for_each(|number| world.set(number, spec("round-robin", None), &[1, 2, 3]));
    for family in Family::ALL {
        let turn = |turn: usize| {
            (0..turn % 4).for_each(|_| _ = world.ask(1, 0, cluster_ip(family, 2)));
            world.ask(1, 0, world.frontends(family)[turn % 2])
        };
        let turns: Vec<_> = (0..12).map(turn).collect();
        assert!(turns.windows(3).all(|three| counts(three) == [(1, 1), (2, 1), (3, 1)]), "{turns:?}");
    }
    // With affinity, only new clients take a turn.
    world.set(1, spec("round-robin", Some(600)), &[1, 2, 3]);
    let thrice = |client| [0; 3].map(|_| world.ask(client, 0, cluster_ip(V4, 1)));
    assert_eq!(counts((1..=6).map(thrice).collect::<Vec<_>>().as_flattened()), [(1, 6), (2, 6), (3, 6)]);
}

#[test]
fn the_kernel_hashes_as_the_model_predicts_after_any_history() {
    let mut world = World::new();
    let many = Vec::from_iter(1..=40);
    for (scheduler, endpoints) in
        [(Scheduler::SourceHash, &[1, 2, 3][..]), (Scheduler::Maglev, &many), (Scheduler::SourceHash, &many[9..])]
    {
        let spec = services::Service { external_policy: Policy::Local, ..spec(scheduler.name(), None) };
        world.set(1, spec, endpoints);
        for family in Family::ALL {
            for (to, policy) in world.frontends(family).into_iter().zip(Policy::ALL) {
                let frontend = Frontend::bound_to(to, Tcp);
                let frontend = if policy == Policy::Local { frontend.on_node() } else { frontend };
                let endpoints = world.proxy.planner.route(frontend).unwrap().plan.endpoints(policy);
                for (client, port) in (1..=8).zip(20_000 + 100 * endpoints.len() as u16..) {
                    let connection = HashInput { client: (ip(family, 100, client), port).into(), frontend };
                    let predicted = number(scheduler.endpoint_for(connection, endpoints).unwrap().ip());
                    assert_eq!(world.ask(client, port, to), predicted, "{scheduler}: {connection:?}");
                    assert!(policy == Policy::Cluster || predicted.is_multiple_of(2));
                }
            }
        }
    }
}

#[test]
fn clients_stick_through_changes_and_loads_and_move_only_when_their_endpoint_leaves() {
    let mut world = World::new();
    let sticky = || spec("random", Some(600));
    world.set(1, sticky(), &[1, 2, 3]);
    let all = |world: &World| {
        Family::ALL.map(|family| {
            let [choices, on_node] = world.frontends(family).map(|to| world.choices(to));
            assert_eq!(choices, on_node);
            choices
        })
    };
    let first = all(&world);
    world.set(1, sticky(), &[1, 2, 3, 4, 5]);
    world.load();
    assert_eq!(all(&world), first);

    world.set(1, sticky(), &[2, 3, 4, 5]);
    let second = all(&world);
    assert!(first.concat().contains(&1));
    assert!(first.concat().iter().zip(second.concat()).all(|(&old, new)| (old == new) == (old != 1)));
    world.set(1, sticky(), &[1, 2, 3, 4, 5]);
    assert_eq!(all(&world), second, "clients went back");

    // A record does not lead past the traffic policy.
    world.set(1, services::Service { external_policy: Policy::Local, ..sticky() }, &[1, 2, 3, 4, 5]);
    let local = world.choices(world.frontends(V6)[1]);
    assert!(second[1].iter().zip(&local).all(|(old, new)| new % 2 == 0 && (old % 2 == 1 || old == new)), "{local:?}");
    world.rig.node.sh("nft list ruleset; nft --json list ruleset");
}

#[test]
fn a_busy_client_keeps_the_endpoint_that_the_first_release_recorded() {
    let mut world = World::new();
    let to = cluster_ip(V4, 1);
    let endpoints = Vec::from_iter(1..=100);
    let endpoint = ip(V4, 101, 7);
    let hash = world.rig.node.sh(&format!("printf 'default/1 80/{Tcp} {endpoint}:{PORT}' | sha256sum"));
    // The other clients' records make the commit last long enough for a connection to come during it.
    let clients = (0..20_000).map(|it| Ipv4Addr::from_bits(0x0b00_0000 + it).into()).chain([world.clients.address(V4)]);
    let records = clients.map(|client: IpAddr| format!("{client} . 0x{} . 0x{} timeout 1h,", &hash[..8], &hash[8..16]));
    let script = tempfile::NamedTempFile::new().unwrap();
    let set = "typeof ip saddr . numgen random mod 1 . numgen random mod 1; flags dynamic, timeout";
    let elements = String::from_iter(records);
    std::fs::write(&script, format!("table ip nodeweir {{ set affinity {{ {set}; elements = {{ {elements} }}; }}; }}"))
        .unwrap();
    for _ in 0..5 {
        world.set(1, spec("random", None), &endpoints);
        world.rig.node.sh(&format!("nft flush map ip nodeweir clients; nft -f {}", script.path().display()));
        let _traffic = [0; 4].map(|_| Traffic::start(&world.clients, Tcp, &[to]));
        world.describe(1, spec("random", Some(600)), &endpoints);
        world.load();
        assert_eq!(world.clients.ask(Tcp, to).label(), endpoint.to_string());
    }
}

#[test]
fn clients_keep_their_endpoints_while_there_is_no_room_for_their_records() {
    let mut world = World::new();
    let shrink = |node: &Host| {
        for table in ["ip", "ip6"] {
            let map = format!("typeof {table} saddr . meta priority : meta priority; size 4; flags dynamic, timeout");
            node.sh(&format!("nft 'table {table} nodeweir {{ map clients {{ {map}; }}; }}'"));
        }
    };
    // An older kernel keeps a map's first size, and a newer one its last.
    world.rig.node.sh("nft flush ruleset");
    shrink(&world.rig.node);
    world.describe(1, spec("random", Some(600)), &[1, 2, 3]);
    world.describe(2, spec("round-robin", Some(600)), &[4, 5]);
    world.load();
    shrink(&world.rig.node);
    for family in Family::ALL {
        for (service, endpoints) in [(1, vec![1, 2, 3]), (2, vec![4, 5])] {
            let to = cluster_ip(family, service);
            let first = world.choices(to);
            assert_eq!(BTreeSet::from_iter(first.clone()), BTreeSet::from_iter(endpoints));
            (0..2).for_each(|_| assert_eq!(world.choices(to), first));
        }
    }
    assert_eq!(world.rig.node.sh("nft list map ip nodeweir clients").matches("expires").count(), 4);
}

#[test]
fn a_plain_service_leaves_a_packets_priority_and_a_scheduled_one_clears_it() {
    let mut world = World::new();
    for (number, scheduler) in [(1, "random"), (2, "round-robin")] {
        world.set(number, spec(scheduler, None), &[1, 2]);
    }
    world.rig.node.sh("nft 'table inet tally {
        chain before { type filter hook prerouting priority -300; tcp dport 80 meta priority set 1:6 counter; }
        chain kept { type filter hook prerouting priority 0; ct state new meta priority 1:6 counter; }
        chain cleared { type filter hook prerouting priority 0; tcp flags syn ct state new meta priority none counter; }; }'");
    [1, 1, 2].into_iter().for_each(|number| _ = world.ask(1, 0, cluster_ip(V4, number)));
    assert_eq!(["kept", "cleared"].map(|chain| world.rig.node.counted(chain)), [2, 1]);
}

#[test]
fn affinity_outlives_a_reload_of_a_table_that_cannot_be_changed_in_place() {
    let mut world = World::new();
    world.set(1, spec("random", Some(600)), &[1, 2, 3, 4]);
    let to: SocketAddr = cluster_ip(V4, 1);
    let before: Vec<u8> = world.choices(to);
    let harms: [&[&str]; 5] = [
        &["delete chain ip nodeweir output", "add chain ip nodeweir output { type filter hook input priority 7; }"],
        &[
            "delete chain ip nodeweir prerouting",
            "add chain ip nodeweir prerouting",
            "add map ip nodeweir other { type mark : verdict; elements = { 1 : goto prerouting }; }",
        ],
        &["add chain ip nodeweir other { type filter hook forward priority 0; policy drop; }"],
        &["delete set ip nodeweir unlogged", "add set ip nodeweir unlogged { type ipv6_addr; }"],
        &["delete chain ip nodeweir postrouting", "add table ip nodeweir { flags dormant; }"],
    ];
    for harm in harms {
        world.rig.node.sh("nft flush table ip nodeweir");
        harm.iter().for_each(|command| _ = world.rig.node.sh(&format!("nft '{command}'")));
        world.load();
        assert_eq!(world.choices(to), before, "{harm:?}");
    }
}
