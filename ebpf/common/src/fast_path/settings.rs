//! What the agent tells the programs.

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Settings {
    /// The agent raises it after it has noted which topics have changed.
    pub generation: u32,
    /// How long an entry holds without the agent. All times are in the kernel's ticks.
    pub lifetime: u32,
    /// When the agent last knew that it had missed no change.
    pub vouched_at: u32,
    /// For how long that counts.
    pub vouched_for: u32,
    pub extensions: Extensions,
    /// The mark of a packet that the cache may learn from.
    pub mark: u32,
    /// nftables judges the datagrams to this port by their content, so they never become flows.
    pub tunnel_port: u32,
    /// The header that follows UDP's in the tunnels.
    pub vxlan_header: [u32; 2],
    /// The links of the tunnels over IPv4 and over IPv6, or zero.
    pub tunnels: [u32; 2],
    /// The lower of their MTUs.
    pub tunnel_mtu: u32,
    /// The lowest and the highest of the node's local ports, from which the tunnels take their source ports.
    pub local_ports: [u32; 2],
    /// Nonzero if every uplink's device can cut up the offloaded packets of a tunnel.
    pub uplinks_segment_tunnels: u32,
}

impl Settings {
    #[inline(always)]
    pub fn is_vouched(&self, now: u64) -> bool {
        (now as u32).wrapping_sub(self.vouched_at) < self.vouched_for
    }

    #[inline(always)]
    pub fn is_tunnel(&self, link: u32) -> bool {
        link == self.tunnels[0] || link == self.tunnels[1]
    }
}

/// How much longer each kind of new entry holds while the agent vouches for it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Extensions {
    pub tcp: u32,
    pub udp: u32,
    pub peer: u32,
}
