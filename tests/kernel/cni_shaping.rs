use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use crate::{DUAL, Rig};

/// Bits a second, after half a second for the burst and TCP's start.
fn throughput(from: &Host, to: &Host, family: Family) -> f64 {
    let listener = to.enter(|| TcpListener::bind(to.at(family, 0))).unwrap();
    let mut sender = from.enter(|| TcpStream::connect(listener.local_addr().unwrap())).unwrap();
    std::thread::spawn(move || while sender.write_all(&[0; 1 << 16]).is_ok() {});
    let mut receiver = listener.accept().unwrap().0;
    let mut buffer = vec![0; 1 << 16];
    let mut receive = |time| {
        let started = Instant::now();
        let mut bytes = 0;
        while started.elapsed() < Duration::from_millis(time) {
            bytes += receiver.read(&mut buffer).unwrap();
        }
        8.0 * bytes as f64 / started.elapsed().as_secs_f64()
    };
    receive(500);
    receive(1500)
}

#[test]
fn each_direction_is_held_to_its_rate() {
    let rig = Rig::new(&DUAL);
    let (free, _) = rig.add("free");
    let (mut pod, call) = rig.sandbox("limited");
    // As containerd sends them.
    let bandwidth =
        json!({"IngressRate": 20_000_000, "IngressBurst": u32::MAX, "EgressRate": 5_000_000, "EgressBurst": u32::MAX});
    pod.addresses = Call::addresses(&call.with(json!({"runtimeConfig": {"bandwidth": bandwidth}})).run("ADD").unwrap());
    for (from, to, family, limit) in [(&free, &pod, V4, 20e6), (&pod, &free, V6, 5e6)] {
        let rate = throughput(from, to, family);
        println!("{} to {}: {rate:.0} bit/s", from.name, to.name);
        assert!(rate < 1.1 * limit && rate > 0.4 * limit, "{rate} bit/s under a limit of {limit}");
    }
    call.run("DEL").unwrap();
    assert!(!rig.node.ip("link show").contains("nwb"));
}
