//! The pinned maps, byte for byte. A new version takes them over while the old programs still use them.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use aya::maps::{Array, HashMap, Map, MapData, MapType, PerCpuArray, PerCpuValues};
use nodeweir_kernel::bpf::Guard;
use nodeweir_lab::*;

use super::{EVERYTHING, restore};
use crate::fast_path;

const MAC: [u8; 6] = [2, 0, 0, 0, 2, 4];
const GRANTED: [&str; 2] = ["192.168.77.4", "fd00:77::4"];

/// Pins the maps of the attached claim in `dra.db`. An agent does so only for a runtime, which this tier lacks.
pub fn load_guard(node: &Node) -> PathBuf {
    let pins = node.folder("bpf-dir/dra/uid-attached-0");
    Guard::load(&pins, MAC, Some(&GRANTED.map(|ip| ip.parse().unwrap()))).unwrap();
    pins
}

#[track_caller]
fn open(pin: &Path, kind: MapType, value_size: u32, entries: u32) -> Map {
    let map = MapData::from_pin(pin).unwrap();
    let info = map.info().unwrap();
    let shape = (info.map_type().unwrap(), info.key_size(), info.value_size(), info.max_entries());
    assert_eq!(shape, (kind, 4, value_size, entries));
    if kind == MapType::Array { Map::Array(map) } else { Map::PerCpuArray(map) }
}

/// In network order, with zeros after an IPv4 address.
fn padded(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

#[test]
fn the_pinned_maps_keep_their_layouts() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    restore(&node, &["dra.db"]);
    node.start(Proxy::Nodeweir, &EVERYTHING);
    dns_maps(&cluster, &node);
    claim_maps(&node);
}

/// The agent after one that was killed must find each connection's numbers where that one has left them.
#[test]
fn the_fast_paths_connections_keep_their_layout() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--fast-path"]);
    let [client, web] = ["client", "web"].map(|name| node.pod(name));
    fast_path::count_stack(&node);
    let flow = fast_path::cached_flow(&client, Tcp, web.at(V6, PORT), &web, &[&node]);
    let ports = [flow.0.local_addr().unwrap().as_socket().unwrap().port(), PORT].map(u16::to_be_bytes).concat();
    let tuple =
        [padded(client.address(V6)), padded(web.address(V6)), ports, vec![0x86, 0xdd], 6_u16.to_ne_bytes().into()];
    let tuple: [u8; 40] = tuple.concat().try_into().unwrap();

    let pins = node.folder("bpf-dir/fast-path");
    let handles = Map::HashMap(MapData::from_pin(pins.join("handles_v1")).unwrap());
    let [serial, slot] = HashMap::<_, _, [u32; 2]>::try_from(handles).unwrap().get(&tuple, 0).unwrap();
    let records = open(&pins.join("connections_v1"), MapType::Array, 304, 32_768);
    let records = Array::<_, [u32; 76]>::try_from(records).unwrap();
    let before = records.get(&slot, 0).unwrap();
    assert_eq!(flow.ask_with(77).label(), "web");
    let after = records.get(&slot, 0).unwrap();

    // The client's end and the server's acknowledgement, then how the client's packets come in.
    assert_eq!([after[0], after[1].wrapping_sub(before[1]), after[13]], [serial, 77, after[1]]);
    assert_eq!(Vec::from_iter(after[27..37].iter().flat_map(|word| word.to_ne_bytes())), tuple);
    assert_eq!(
        after[37].to_string(),
        node.sh(&format!("ip -json link show {} | jq .[0].ifindex", node.link_of(&client)))
    );
}

fn dns_maps(cluster: &Cluster, node: &Node) {
    let [client, server] = ["default/client", "default/server"].map(|name| cluster.pod(node, name, json!({})));
    let (service, _server) = dns::start_cluster_dns(cluster, &server);
    let steering = open(&node.folder("bpf-dir/dns/steering_v1"), MapType::Array, 40, 2);
    let steering = Array::<_, [u8; 40]>::try_from(steering).unwrap();
    let queries = open(&node.folder("bpf-dir/dns/queries_v1"), MapType::PerCpuArray, 16, 2);
    let queries = PerCpuArray::<_, [u64; 2]>::try_from(queries).unwrap();

    let check = |role: &str, cache_answers: u32, growth: [u64; 2]| {
        client.resolves_through(&service, role);
        for (index, family) in [(0, V4), (1, V6)] {
            let expected = [
                padded(service.cluster_ip(family).ip()),
                padded(dns::cache_address(family)),
                0x2000_u32.to_ne_bytes().into(),
                cache_answers.to_ne_bytes().into(),
            ];
            eventually_eq(|| steering.get(&index, 0).unwrap().to_vec(), expected.concat());

            let count = |field: usize| queries.get(&index, 0).unwrap().iter().map(|cpu| cpu[field]).sum::<u64>();
            let counted = || {
                let before = [count(0), count(1)];
                client.who(Udp, service.cluster_ip(family));
                [count(0) - before[0], count(1) - before[1]]
            };
            eventually_eq(counted, growth);
        }
    };
    check("cluster", 0, [0, 1]);
    let _cache = dns::start_cache(node, service.cluster_ip(V4));
    check("cache", 1, [1, 0]);
}

fn claim_maps(node: &Node) {
    let pins = load_guard(node);
    let grant = Array::<_, [u8; 328]>::try_from(open(&pins.join("grant_v1"), MapType::Array, 328, 1)).unwrap();
    // Sixteen IPv4 addresses start at 8, and sixteen IPv6 ones at 72. The second address is in the second slot.
    let mut expected = [0; 328];
    expected[..6].copy_from_slice(&MAC);
    expected[6..8].copy_from_slice(&1_u16.to_ne_bytes());
    expected[8..12].copy_from_slice(&[192, 168, 77, 4]);
    expected[88..104].copy_from_slice(&padded(GRANTED[1].parse().unwrap()));
    assert_eq!(grant.get(&0, 0).unwrap(), expected);

    let traffic = open(&pins.join("traffic_v1"), MapType::PerCpuArray, 40, 1);
    let mut traffic = PerCpuArray::<_, [u64; 5]>::try_from(traffic).unwrap();
    let mut cpus = traffic.get(&0, 0).unwrap().to_vec();
    cpus[0] = [1, 2, 3, 4, 5];
    traffic.set(0, PerCpuValues::try_from(cpus).unwrap(), 0).unwrap();
    let metrics = node.metrics();
    let value = |(name, label): (&str, &str)| {
        let prefix = format!("nodeweir_claim_{name}_total{{");
        metrics.lines().find(|line| line.starts_with(&prefix) && line.contains(label))?.rsplit(' ').next()?.parse().ok()
    };
    let fields = [
        ("packets", "sent"),
        ("bytes", "sent"),
        ("packets", "received"),
        ("bytes", "received"),
        ("dropped_packets", ""),
    ];
    assert_eq!(fields.map(value), [1.0, 2.0, 3.0, 4.0, 5.0].map(Some), "{metrics}");
}
