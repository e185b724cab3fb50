//! A link through which the agent speaks on a device's network, for DHCP and for probes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_link::{AddressProbe, Link, Mac, Namespace, Netlink};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WireKind {
    /// The device itself, with its addresses.
    InPod,
    /// The NIC, or its VLAN link.
    OnNode,
    /// A child that has no address, and is deleted after its use.
    Temporary,
}

pub struct Wire {
    pub namespace: Namespace,
    pub link: Link,
    pub kind: WireKind,
    netlink: Netlink,
}

impl Wire {
    pub fn new(namespace: Namespace, link: Link, kind: WireKind) -> Result<Self> {
        Ok(Self { netlink: namespace.run(Netlink::open)?, namespace, link, kind })
    }

    /// A NIC that has just come up needs seconds for it. Returns whether it has one by the deadline.
    pub fn wait_for_carrier(&mut self, deadline: Instant) -> Result<bool> {
        while !self.netlink.link_at(self.link.index)?.is_some_and(|link| link.carrier) {
            if Instant::now() > deadline {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(true)
    }

    pub fn announce(&self, addresses: &[IpAddr]) -> Result<()> {
        Ok(self.namespace.run(|| AddressProbe::open(&self.link))?.announce(addresses)?)
    }
}

impl Drop for Wire {
    /// The kernel would delete the link with its namespace, but too late for the pod's device, which has the same MAC.
    fn drop(&mut self) {
        if self.kind == WireKind::Temporary {
            let _ = self.netlink.delete_link(&self.link.name);
        }
    }
}

/// Finds out whether other machines have a device's addresses.
pub struct Prober {
    pub wire: Wire,
    /// The node's own on that network. It does not hear the probes of its own NIC.
    pub taken: BTreeMap<IpAddr, Mac>,
    /// Those that the node has on a NIC that it gives away whole. It may answer for them on its other NICs.
    pub passed_on: Vec<IpAddr>,
}

impl Prober {
    /// A pod does not wait long for a carrier. Its device is probed again once it has one.
    const CARRIER_TIMEOUT: Duration = Duration::from_secs(2);

    /// Each of the addresses that another machine has, with that machine. This blocks.
    pub fn find_holders(mut self, mut addresses: Vec<IpAddr>) -> Result<BTreeMap<IpAddr, Mac>> {
        addresses.retain(|ip| !self.passed_on.contains(ip));
        self.taken.retain(|ip, _| addresses.contains(ip));
        if !addresses.is_empty() && self.wire.wait_for_carrier(Instant::now() + Self::CARRIER_TIMEOUT)? {
            let probe = self.wire.namespace.run(|| AddressProbe::open(&self.wire.link))?;
            self.taken.extend(probe.find_holders(&addresses)?);
        }
        Ok(self.taken)
    }
}
