//! DNS through faults of the cache, beside a plain translation to it.

use std::net::{SocketAddr, UdpSocket};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nodeweir_kernel::bpf::{DnsProgram, Logging};
use nodeweir_lab::dns::{FLAG, author, cache_address, query, start_cache, start_cluster_dns};
use nodeweir_lab::*;

use crate::figure::Figure;
use crate::report::{Column, Table};

const QUERIES: u32 = 4000;
const SECOND: Duration = Duration::from_secs(1);

/// Sends a query every millisecond while `fault` runs. Returns when each timely reply came, and from whom.
fn stream(client: &Host, to: SocketAddr, fault: impl FnOnce()) -> Vec<(Instant, &'static str)> {
    let socket = UdpSocket::from(client.flow(Udp, to).0);
    socket.set_read_timeout(Some(SECOND / 10)).unwrap();
    let started = Instant::now();
    let due = |id: u32| started + Duration::from_millis(id.into());
    thread::scope(|scope| {
        scope.spawn(|| {
            for id in 0..QUERIES {
                sleep(due(id).saturating_duration_since(Instant::now()));
                let _ = socket.send(&query(id as u16, "who", 0));
            }
        });
        let receiver = scope.spawn(|| {
            let mut replies = Vec::new();
            let mut buffer = [0; 512];
            while Instant::now() < due(QUERIES + 200) {
                if let Ok(length) = socket.recv(&mut buffer)
                    && due(u16::from_be_bytes([buffer[0], buffer[1]]).into()).elapsed() < SECOND / 2
                {
                    replies.push((Instant::now(), author(&buffer[..length])));
                }
            }
            replies
        });
        sleep(SECOND / 2);
        fault();
        receiver.join().unwrap()
    })
}

fn measure(name: &'static str, steered: bool) -> Column {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &[FLAG]);
    let client = node.pod("client");
    let server = node.pod("server");
    let (service, _server) = start_cluster_dns(&cluster, &server);
    let to = service.cluster_ip(V4);
    if !steered {
        let translation = format!("ip daddr {} dnat to {}", to.ip(), cache_address(V4));
        node.sh(&format!(
            "nft 'table ip plain {{ chain c {{ type nat hook prerouting priority -150; {translation}; }}; }}'"
        ));
    }

    let mut column = Column::new(name);
    let mut cache = start_cache(&node, to);
    for (labels, signal) in [
        (
            ["Killed for 1 s: queries lost", "Killed: longest gap", "Killed: from its new start to its first answer"],
            Signal::SIGKILL,
        ),
        (
            ["Hung for 1 s: queries lost", "Hung: longest gap", "Hung: from its waking to its first answer"],
            Signal::SIGSTOP,
        ),
        (
            [
                "Rolled out: queries lost",
                "Rolled out: longest gap",
                "Rolled out: from its new start to its first answer",
            ],
            Signal::SIGTERM,
        ),
    ] {
        eventually_eq(|| client.who(Udp, to), "cache");
        let mut returned = Instant::now();
        let replies = stream(&client, to, || {
            cache.signal(signal);
            sleep(if signal == Signal::SIGTERM { Duration::ZERO } else { SECOND });
            if signal == Signal::SIGSTOP {
                cache.signal(Signal::SIGCONT);
            } else {
                cache.exit();
                cache = start_cache(&node, to);
            }
            returned = Instant::now();
        });
        let last_of_cluster =
            replies.iter().rfind(|reply| reply.1 == "cluster").map_or(returned, |reply| reply.0.max(returned));
        let first_of_cache = replies.iter().find(|reply| reply.0 > last_of_cluster).expect("the cache to return").0;
        column.add(labels[0], Figure::Count(u64::from(QUERIES) - replies.len() as u64));
        column.add(labels[1], Figure::Time(replies.windows(2).map(|pair| pair[1].0 - pair[0].0).max().unwrap()));
        column.add(labels[2], Figure::Time(first_of_cache - returned));
    }
    if steered {
        // The agent's maps, so the program compares with a real address.
        let (mut program, _) = DnsProgram::load(&node.folder("bpf-dir"), Logging::Off).unwrap();
        for (label, kind) in [
            ("The program on another IPv4 packet", [8, 0, 0x45]),
            ("The program on another IPv6 packet", [0x86, 0xdd, 0x60]),
        ] {
            column.add(label, Figure::Time(program.time(&[&[2; 12][..], &kind, &[1; 100]].concat()).unwrap()));
        }
    }
    column
}

pub fn run() -> Vec<Table> {
    let columns = [("nodeweir", true), ("Plain DNAT", false)]
        .map(|it| thread::spawn(move || measure(it.0, it.1)).join().unwrap());
    vec![Table::contest("dns", "DNS at 1,000 queries a second, through faults of the cache", columns)]
}
