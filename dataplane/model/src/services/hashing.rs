//! Consistent hashing: a connection's hash selects a slot of a table, and the slot holds an endpoint.
//!
//! Nodes of different versions serve the same clients, so no result of this file may ever change.

use std::collections::HashSet;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};

use crate::Frontend;
use crate::mix::{mix, mix_address};

/// Without a seed, each node's kernel would draw its own.
pub const SEED: u32 = 0x6e77;

const BUCKETS_PER_ENDPOINT: usize = 32;
const FEWEST_BUCKETS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct HashInput {
    pub client: SocketAddr,
    pub frontend: Frontend,
}

impl HashInput {
    pub(super) fn source_hash(self) -> u32 {
        jhash(&words(self.client.ip()))
    }

    /// A NodePort's address is left out, so that all nodes agree.
    pub(super) fn tuple_hash(self) -> u32 {
        let Self { client, frontend } = self;
        let addresses = [Some(client.ip()), frontend.ip()].into_iter().flatten().flat_map(words);
        let ports = [client.port(), frontend.port()].map(|port| port.swap_bytes().into());
        jhash(&addresses.chain([frontend.protocol().number().into()]).chain(ports).collect::<Vec<_>>())
    }
}

/// As the registers of a little-endian kernel hold it.
fn words(ip: IpAddr) -> Vec<u32> {
    let words = |octets: &[u8]| octets.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    match ip {
        IpAddr::V4(ip) => words(&ip.octets()),
        IpAddr::V6(ip) => words(&ip.octets()),
    }
}

/// Bob Jenkins's lookup3, which nftables calls `jhash`.
fn jhash(words: &[u32]) -> u32 {
    let mut state = [0xdead_beef_u32.wrapping_add(4 * words.len() as u32).wrapping_add(SEED); 3];
    for (block, words) in words.chunks(3).enumerate() {
        for (step, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate().filter(|_| block > 0) {
            let [this, next, last] = [0, 1, 2].map(|offset| (step + offset) % 3);
            state[this] = state[this].wrapping_sub(state[last]) ^ state[last].rotate_left(bits);
            state[last] = state[last].wrapping_add(state[next]);
        }
        for (part, word) in state.iter_mut().zip(words) {
            *part = part.wrapping_add(*word);
        }
    }
    for (step, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [this, last] = [2, 1].map(|offset| (step + offset) % 3);
        state[this] = (state[this] ^ state[last]).wrapping_sub(state[last].rotate_left(bits));
    }
    state[2]
}

fn buckets(endpoints: usize) -> usize {
    if endpoints < 2 { endpoints } else { (BUCKETS_PER_ENDPOINT * endpoints).max(FEWEST_BUCKETS) }
}

pub(super) fn table_size(endpoints: usize) -> usize {
    if endpoints == 0 { 0 } else { buckets(endpoints).next_power_of_two() }
}

/// For each slot, the index of its endpoint.
#[derive(Debug)]
pub struct Table(pub(super) Vec<u32>);

impl Table {
    /// As in Maglev, the endpoints take turns, and each has its own sequence of preferred buckets. Unlike there, an
    /// endpoint loses its turn if the bucket is taken. So no endpoint's sequence depends on the others, and one that
    /// leaves gives up only its own buckets.
    ///
    /// A bucket is one slot or two neighbours. Each further endpoint splits a few buckets, and the table doubles when
    /// all are single. A table that doubled all at once would move half of the clients.
    pub fn of(sorted_endpoints: &[SocketAddr]) -> Self {
        const FREE: u32 = u32::MAX;
        if sorted_endpoints.is_empty() {
            return Self(Vec::new());
        }
        let size = table_size(sorted_endpoints.len());
        let single_slots = 2 * buckets(sorted_endpoints.len()) - size;
        // Ports are left out, so that a client gets the same pod on each port of a Service.
        let seeds = fingerprints(sorted_endpoints.iter().map(|endpoint| (endpoint.ip(), 0)), |bits| bits);
        let turn = |round| (0..).zip(&seeds).map(move |(owner, seed)| (owner, mix(seed ^ mix(round))));
        let turns = (0..).flat_map(turn);
        let mut owners = vec![FREE; size];
        let mut free = size;
        for (owner, preferred) in turns {
            let slot = scale((preferred >> 32) as u32, size);
            let bucket = &mut owners[if slot < single_slots { slot..=slot } else { slot & !1..=slot | 1 }];
            if bucket[0] == FREE {
                bucket.fill(owner);
                free -= bucket.len();
            }
            if free == 0 {
                break;
            }
        }
        Self(owners)
    }

    pub fn owner_of(&self, hash: u32) -> Option<usize> {
        self.0.get(scale(hash, self.0.len())).map(|&owner| owner as usize)
    }
}

/// What `jhash … mod size` does in the kernel. It keeps the high bits, so a table that doubles splits each slot in two.
fn scale(hash: u32, size: usize) -> usize {
    ((u64::from(hash) * size as u64) >> 32) as usize
}

/// A different number for each address and port, cut to size by `cut`.
///
/// A tenant can choose addresses whose first hashes are equal. Their second ones then differ.
pub(super) fn fingerprints<T: Copy + Eq + Hash>(all: impl Iterator<Item = (IpAddr, u16)>, cut: fn(u64) -> T) -> Vec<T> {
    let mut taken = HashSet::with_capacity(all.size_hint().0);
    let mut previous = None;
    let mut attempt = 0_u64;
    let fingerprint = |(ip, port): (IpAddr, u16)| {
        // A repeated address continues with the next attempt, so that repeats do not take quadratic time.
        if previous.replace((ip, port)) != Some((ip, port)) {
            attempt = 0;
        }
        loop {
            let salt = attempt << 16 | u64::from(port);
            let number = cut(mix_address(salt, ip));
            attempt += 1;
            if taken.insert(number) {
                return number;
            }
        }
    };
    all.map(fingerprint).collect()
}

#[test]
fn addresses_that_were_chosen_to_collide_get_a_table_in_which_all_have_slots() {
    let forged = |high: u64| std::net::Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(mix(mix(0) ^ high)));
    let endpoints = Vec::from_iter((0..2000).map(|high| SocketAddr::from((forged(high), 80))));
    assert_eq!(HashSet::<u32>::from_iter(Table::of(&endpoints).0).len(), endpoints.len());
}
