//! What a pod does to its own neighbour entry ends no other pod's flows.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::thread::sleep;
use std::time::Duration;

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{MsgFlags, sendto};
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

use super::{cached_flow, node};

const ROUNDS: u8 = 30;
const REQUESTS_PER_ROUND: u8 = 5;

fn arp_request(mac: [u8; 6], from: IpAddr, about: IpAddr) -> Vec<u8> {
    let (IpAddr::V4(from), IpAddr::V4(about)) = (from, about) else { panic!("ARP is for IPv4") };
    [&[0xff; 6][..], &mac, &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &mac, &from.octets(), &[0; 6], &about.octets()].concat()
}

#[test]
fn a_pods_arp_requests_leave_other_flows_in_the_cache() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let [client, web, noisy] = ["client", "web", "noisy"].map(|name| node.pod(name));
    let flows = Family::ALL.map(|family| cached_flow(&client, Udp, web.at(family, PORT), &web, &[&node]));
    let socket = noisy.enter(|| Socket::new(Domain::PACKET, Type::RAW, None)).unwrap();
    let addresses = noisy.enter(getifaddrs).unwrap().filter(|it| it.interface_name == "eth0");
    let link = addresses.filter_map(|it| it.address?.as_link_addr().copied()).next().unwrap();

    for macs in [1, REQUESTS_PER_ROUND] {
        within(Duration::from_secs(20), || {
            let before = node.counted("forwarded");
            for _ in 0..ROUNDS {
                for request in 0..REQUESTS_PER_ROUND {
                    let frame = arp_request([2, 0, 0, 0, 0, request % macs], noisy.address(V4), node.gateway(V4));
                    sendto(socket.as_raw_fd(), &frame, &link, MsgFlags::empty()).unwrap();
                    sleep(Duration::from_millis(20));
                }
                flows.iter().for_each(|flow| assert_eq!(flow.ask().label(), "web"));
            }
            let packets = 2 * flows.len() as u64 * u64::from(ROUNDS);
            let seen = node.counted("forwarded") - before;
            if seen * 10 < packets { Ok(()) } else { Err(format!("the stack saw {seen} of {packets} packets")) }
        });
        let entry = node.ip(&format!("neighbour show {}", noisy.address(V4)));
        assert!(entry.contains(&format!("02:00:00:00:00:0{}", macs - 1)), "{entry}");
    }
}
