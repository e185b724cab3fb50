//! Holds the DNS cache's pod back until the agent has put its addresses on the node. A server that cannot bind them
//! would crash, and the kubelet would wait ever longer to restart it.

use std::io::ErrorKind::AddrNotAvailable;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};

const PERIOD: Duration = Duration::from_millis(200);

pub fn run(addresses: &[IpAddr]) -> Result<()> {
    for &address in addresses {
        eprintln!(
            "waiting until the agent has put {address} on the node; see --node-local-dns (the chart's dns.addresses)"
        );
        while !is_present(address)? {
            std::thread::sleep(PERIOD);
        }
    }
    Ok(())
}

fn is_present(address: IpAddr) -> Result<bool> {
    match UdpSocket::bind((address, 0)) {
        Err(error) if error.kind() == AddrNotAvailable => Ok(false),
        outcome => outcome.map(|_| true).with_context(|| format!("cannot bind {address}")),
    }
}
