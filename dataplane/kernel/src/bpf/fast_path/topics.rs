//! The programs' topics for each concern.

use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_ebpf_common::fast_path::topic::{BLOCK_LENGTHS, Topic};
use nodeweir_model::{Concern, Family, Mac};

use super::tuples;
use crate::bpf::words;

/// A range of more blocks than two to this power concerns everything.
const MOST_BLOCK_BITS: u8 = 8;

/// Each entry that is concerned has one of these.
pub(super) fn of(concern: Concern) -> Vec<Topic> {
    match concern {
        Concern::Everything => vec![Topic::EVERYTHING],
        Concern::Address(address) => vec![Topic::address(words(address))],
        Concern::Range(range) => of_range(range),
        Concern::Link(index) => vec![Topic::link(index)],
        Concern::Neighbour { link, mac: Mac(bytes) } => vec![Topic::neighbour(link, bytemuck::cast(bytes))],
        Concern::Flow { source, destination } => {
            let tuple = tuples::of_tcp(source, destination);
            vec![Topic::flow(Topic::address(tuple.source), Topic::address(tuple.destination), tuple.ports)]
        }
    }
}

/// The topics whose change can give an address another route.
pub(super) fn of_route_to(address: IpAddr) -> [Topic; 3] {
    [Topic::EVERYTHING, Topic::address(words(address)), block(address)]
}

fn of_range(range: IpNet) -> Vec<Topic> {
    let block_length = BLOCK_LENGTHS[Family::of(range.addr()) as usize];
    match range.subnets(block_length) {
        Err(_) if range.prefix_len() == range.max_prefix_len() => vec![Topic::address(words(range.addr()))],
        Err(_) => vec![block(range.addr())],
        Ok(_) if range.prefix_len() < block_length - MOST_BLOCK_BITS => vec![Topic::EVERYTHING],
        Ok(blocks) => blocks.map(|it| block(it.addr())).collect(),
    }
}

fn block(address: IpAddr) -> Topic {
    if address.is_ipv4() { Topic::ipv4_block(words(address)) } else { Topic::ipv6_block(words(address)) }
}

#[test]
fn a_range_of_any_length_reaches_its_addresses_and_few_others() {
    let reaches = |range: IpNet, address: IpAddr| of_range(range).iter().any(|it| of_route_to(address).contains(it));
    for (address, far) in [("10.244.201.77", "10.245.201.77"), ("fd00:244:0:c9::4d", "fd00:244:0:1c9::4d")] {
        let [address, far] = [address, far].map(|text| text.parse::<IpAddr>().unwrap());
        let widest = BLOCK_LENGTHS[Family::of(address) as usize] - MOST_BLOCK_BITS;
        for length in 0..=IpNet::from(address).max_prefix_len() {
            let range = IpNet::new(address, length).unwrap();
            assert!([address, range.network(), range.broadcast()].iter().all(|&it| reaches(range, it)), "{range}");
            assert_eq!(reaches(range, far), length < widest, "{range}");
        }
    }
}
