//! Reads a part of the flow map in one call. The map is ordered by hash, so its first entries are a fair sample.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aya::maps::{HashMap, IterableMap, MapData};
use nodeweir_ebpf_common::fast_path::{Flow, MAX_FLOWS, Tuple};

const MOST_ENTRIES: u32 = 4096;
const BUCKETS: u32 = MAX_FLOWS.next_power_of_two();
const BPF_MAP_LOOKUP_BATCH: libc::c_int = 24;

/// The part of `union bpf_attr` for batches.
#[derive(Default)]
#[repr(C)]
struct Request {
    in_batch: u64,
    out_batch: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    element_flags: u64,
    flags: u64,
}

/// How many flows are `wanted`. The number is exact if the map fits into the sample.
pub fn estimate(map: &HashMap<MapData, Tuple, Flow>, wanted: impl Fn(&Flow) -> bool) -> io::Result<u64> {
    let mut keys = vec![0_u8; MOST_ENTRIES as usize * size_of::<Tuple>()];
    let mut flows = vec![Flow::default(); MOST_ENTRIES as usize];
    let mut next_bucket = 0_u32;
    let mut request = Request {
        out_batch: &raw mut next_bucket as u64,
        keys: keys.as_mut_ptr() as u64,
        values: flows.as_mut_ptr() as u64,
        count: MOST_ENTRIES,
        map: map.map().fd().as_fd().as_raw_fd() as u32,
        ..Request::default()
    };
    // SAFETY: aya has checked the sizes of the map's keys and values, each buffer has room for `count` of them, and any
    // bytes are a valid `Flow`. A hash map's position is a `u32`.
    let status = unsafe { libc::syscall(libc::SYS_bpf, BPF_MAP_LOOKUP_BATCH, &raw mut request, size_of::<Request>()) };
    let error = io::Error::last_os_error();
    let buckets_read = match status {
        0 => next_bucket.clamp(1, BUCKETS),
        // It has reached the map's end.
        _ if error.kind() == io::ErrorKind::NotFound => BUCKETS,
        _ => return Err(error),
    };
    let found = flows.iter().take(request.count as usize).filter(|flow| wanted(flow)).count() as u64;
    Ok((found * u64::from(BUCKETS) / u64::from(buckets_read)).min(MAX_FLOWS.into()))
}

#[test]
fn the_estimate_is_exact_for_a_small_map_and_close_for_a_full_one() {
    let mut object = super::programs::load(None).unwrap();
    let mut map: HashMap<MapData, Tuple, Flow> = crate::bpf::take_map(&mut object, "flows").unwrap();
    let mut stored = 0;
    for (size, tolerance) in [(0, 0), (4000, 0), (60_000, 3000)] {
        for number in stored..size {
            let source = (std::net::Ipv4Addr::from_bits(number), 1).into();
            let flow = Flow { dscp: number % 4, ..Flow::default() };
            map.insert(super::tuples::of_tcp(source, source), flow, 0).unwrap();
        }
        stored = size;
        let estimate = estimate(&map, |flow| flow.dscp == 0).unwrap();
        assert!(estimate.abs_diff((size / 4).into()) <= tolerance, "{estimate} of {size}");
    }
}
