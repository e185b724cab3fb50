//! The share of slow flows' packets that the fast path forwards, while things that do not concern them change.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

use crate::chart;
use crate::figure::Figure;
use crate::report::{Column, Table};

const FLOWS: usize = 20;
const ROUND_TRIPS_A_SECOND: u32 = 10;
const WARM_UP_SECONDS: u32 = 1;
const MEASURED_SECONDS: u32 = 4;

pub fn run() -> Vec<Table> {
    let cluster = chart::cluster();
    let [node, far_node] = ["a", "b"].map(|name| chart::node(&cluster, name, &[]));
    let client = chart::open_pod(&cluster, &node, "client");
    let server = chart::open_pod(&cluster, &far_node, "server");
    let to = cluster.service("server", json!({}), &[&server]).cluster_ip(V4);
    client.reaches(Tcp, to, &["server"]);
    let probe = Probe { node: &node, client: &client, to };

    let others = ["one", "two"].map(|name| chart::open_pod(&cluster, &node, name));
    let other_service = cluster.service("other", json!({"spec": {"ipFamilyPolicy": "SingleStack"}}), &[]);
    let replace_endpoint = |step: u32| {
        let endpoint = json!({"addresses": [others[step as usize % 2].address(V4)], "nodeName": node.name});
        let slice =
            format!("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/{}-main-ipv4", other_service.name);
        cluster.api.patch(&slice, json!({"endpoints": [endpoint]}));
    };

    let arp = ArpSender::open(&others[0], node.gateway(V4));
    // The kernel announces only a change of its neighbour entry, so requests from one MAC would cause no events.
    let ask_from_new_mac = |step: u32| arp.ask_from([2, 0, 0, 0, 0, step as u8]);

    let add_and_remove_pod = |step: u32| {
        let name = format!("passing{step}");
        chart::open_pod(&cluster, &node, &name).remove();
        cluster.api.delete(&format!("/api/v1/namespaces/default/pods/{name}"));
    };

    let rows = [
        probe.beside("Nothing", 1, |_| {}),
        probe.beside("17 endpoint changes a second of another Service", 17, replace_endpoint),
        probe.beside("50 ARP requests a second from a pod whose MAC keeps changing", 50, ask_from_new_mac),
        probe.beside("2 pods a second that come and go", 2, add_and_remove_pod),
    ];
    let title = "Packets that the fast path forwards, of flows with ten round trips a second";
    vec![Table::grid("hit-rates", title, "Beside", rows)]
}

struct Probe<'a> {
    /// The client's, which sees the packets of both directions.
    node: &'a Node,
    client: &'a Host,
    to: SocketAddr,
}

impl Probe<'_> {
    fn beside(&self, name: &str, changes_a_second: u32, change: impl Fn(u32)) -> Column {
        let mut row = Column::new(name);
        thread::scope(|scope| {
            let measuring = scope.spawn(|| [Tcp, Udp].map(|protocol| self.hit_rate(protocol)));
            let started = Instant::now();
            let mut changes = 0;
            for step in paced(changes_a_second).take_while(|_| !measuring.is_finished()) {
                change(step);
                changes += 1;
            }
            let reached = f64::from(changes) / started.elapsed().as_secs_f64();
            if reached < 0.9 * f64::from(changes_a_second) {
                eprintln!("{name}: this machine made only {reached:.1} changes a second");
            }
            let [tcp, udp] = measuring.join().unwrap();
            row.add("TCP", tcp);
            row.add("UDP", udp);
        });
        row
    }

    fn hit_rate(&self, protocol: Protocol) -> Figure {
        let flows: Vec<_> = (0..FLOWS).map(|_| self.client.flow(protocol, self.to)).collect();
        let ask_for = |seconds: u32| {
            // Evenly spread, so that the flows do not all meet a change at the same moment.
            let asks_a_second = ROUND_TRIPS_A_SECOND * FLOWS as u32;
            for step in paced(asks_a_second).take((seconds * asks_a_second) as usize) {
                assert_eq!(flows[step as usize % FLOWS].ask().label(), "server");
            }
        };
        let hits = || self.node.metric("nodeweir_fast_path_hits_total");
        ask_for(WARM_UP_SECONDS);
        let hits_before = hits();
        let packets_before = self.packets(protocol);
        ask_for(MEASURED_SECONDS);
        Figure::Share((hits() - hits_before) / (self.packets(protocol) - packets_before))
    }

    /// The client's own count, since the cache's misses leave out the packets that it never considers.
    fn packets(&self, protocol: Protocol) -> f64 {
        let (prefix, names) = match protocol {
            Tcp => ("Tcp:", ["InSegs", "OutSegs"]),
            _ => ("Udp:", ["InDatagrams", "OutDatagrams"]),
        };
        let text = self.client.enter(|| std::fs::read_to_string("/proc/thread-self/net/snmp")).unwrap();
        let mut lines = text.lines().filter(|line| line.starts_with(prefix));
        let headings = lines.next().unwrap().split(' ');
        let values = lines.next().unwrap().split(' ');
        let counters = headings.zip(values).filter(|(heading, _)| names.contains(heading));
        counters.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }
}

/// Counts from zero, and yields each number when it is due.
fn paced(steps_a_second: u32) -> impl Iterator<Item = u32> {
    let started = Instant::now();
    (0..=u32::MAX).inspect(move |&step| {
        let due = started + Duration::from_secs(step.into()) / steps_a_second;
        thread::sleep(due.saturating_duration_since(Instant::now()));
    })
}

/// Asks for a pod's gateway.
struct ArpSender {
    socket: Socket,
    link: LinkAddr,
    source: [u8; 4],
    gateway: [u8; 4],
}

impl ArpSender {
    fn open(pod: &Host, gateway: IpAddr) -> Self {
        let (IpAddr::V4(source), IpAddr::V4(gateway)) = (pod.address(V4), gateway) else { panic!("ARP is for IPv4") };
        pod.enter(|| {
            let mut addresses = getifaddrs().unwrap().filter(|it| it.interface_name == "eth0");
            let link = addresses.find_map(|it| it.address?.as_link_addr().copied()).unwrap();
            let socket = Socket::new(Domain::PACKET, Type::RAW, None).unwrap();
            Self { socket, link, source: source.octets(), gateway: gateway.octets() }
        })
    }

    fn ask_from(&self, mac: [u8; 6]) {
        const BROADCAST: [u8; 6] = [0xff; 6];
        const ETHER_TYPE: [u8; 2] = [8, 6];
        const REQUEST_FOR_IPV4: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
        let header = [&BROADCAST[..], &mac, &ETHER_TYPE].concat();
        let request = [&REQUEST_FOR_IPV4[..], &mac, &self.source, &[0; 6], &self.gateway].concat();
        sendto(self.socket.as_raw_fd(), &[header, request].concat(), &self.link, MsgFlags::empty()).unwrap();
    }
}
