//! How long a flow may pass conntrack by, given conntrack's time-outs.

use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::Lifetimes;
use nodeweir_link::sysctl;

/// Any of these can be running for an established connection.
const TCP_TIMEOUTS: &[&str] = &["tcp_timeout_established", "tcp_timeout_unacknowledged", "tcp_timeout_max_retrans"];
const UDP_TIMEOUTS: &[&str] = &["udp_timeout", "udp_timeout_stream"];

/// Cached packets do not renew a conntrack entry, so a lifetime is the most by which the cache shortens its time-out.
pub fn read() -> Result<Lifetimes> {
    let Lifetimes { tcp, udp } = Lifetimes::LONGEST;
    Ok(Lifetimes { tcp: tcp.min(least(TCP_TIMEOUTS)? / 3), udp: udp.min(least(UDP_TIMEOUTS)? / 15) })
}

fn least(timeouts: &[&str]) -> Result<Duration> {
    timeouts.iter().try_fold(Duration::MAX, |least, name| {
        let seconds = sysctl::get(&format!("net/netfilter/nf_conntrack_{name}"))?;
        Ok(least.min(Duration::from_secs(seconds.try_into().unwrap_or(0))))
    })
}
