//! Sets the process limits and node sysctls that kube-proxy also sets, and reads how full conntrack is.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeweir_kernel::conntrack;
use nodeweir_link::sysctl;
use tracing::{debug, warn};

use crate::options::{Conntrack, Options};
use crate::runtime::metrics::Sample;

const MAX: &str = "net/netfilter/nf_conntrack_max";
const HASH_SIZE: &str = "/sys/module/nf_conntrack/parameters/hashsize";

pub fn prepare(options: &Options) -> Result<()> {
    let score = options.configuration.oom_score_adj.unwrap_or(-999);
    if let Err(error) = fs::write("/proc/self/oom_score_adj", score.to_string()) {
        debug!(%error, score, "cannot set the OOM score");
    }
    // The localhost proxy needs a descriptor for each NodePort and two for each session.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).context("cannot raise the limit on open files")?;
    // Without them, the sysctls do not exist.
    conntrack::Conntrack::open()?.load_modules()?;
    if options.flags.services { tune_conntrack(&options.configuration.conntrack) } else { Ok(()) }
}

pub fn conntrack_samples() -> Vec<Sample> {
    let read = |name, help, sysctl| Some(Sample::gauge(name, help, sysctl::get(sysctl).ok()?.unsigned_abs()));
    let entries = read("conntrack_entries", "The entries in conntrack's table", "net/netfilter/nf_conntrack_count");
    let limit = read("conntrack_limit", "The most that it takes, or 0 for no limit", MAX);
    entries.into_iter().chain(limit).collect()
}

fn tune_conntrack(wanted: &Conntrack) -> Result<()> {
    let settings = [
        ("tcp_timeout_established", wanted.tcp_established_timeout.0.as_secs()),
        ("tcp_timeout_close_wait", wanted.tcp_close_wait_timeout.0.as_secs()),
        ("udp_timeout", wanted.udp_timeout.0.as_secs()),
        ("udp_timeout_stream", wanted.udp_stream_timeout.0.as_secs()),
        ("tcp_be_liberal", wanted.tcp_be_liberal.into()),
    ];
    for (name, value) in settings.into_iter().filter(|&(_, value)| value > 0) {
        sysctl::set(&format!("net/netfilter/nf_conntrack_{name}"), value as i64)?;
    }
    let Some(size) = table_size(wanted, machine_cpus()) else { return Ok(()) };
    // Only the machine's first network namespace has this file.
    if !Path::new("/proc/sys/net/core/netdev_max_backlog").exists() {
        warn!(
            size,
            "leaving the conntrack table's size alone: it belongs to the machine, and this node is a container"
        );
        return Ok(());
    }
    sysctl::set(MAX, raised(sysctl::get(MAX)?, size))?;
    let buckets = fs::read_to_string(HASH_SIZE).ok().and_then(|text| text.trim().parse::<i64>().ok());
    if buckets.is_some_and(|buckets| buckets < size / 4) {
        fs::write(HASH_SIZE, (size / 4).to_string()).with_context(|| format!("cannot write {HASH_SIZE}"))?;
    }
    Ok(())
}

fn table_size(wanted: &Conntrack, cpus: i64) -> Option<i64> {
    let scaled = i64::from(wanted.max_per_core) * cpus;
    (scaled > 0).then(|| if scaled > 1 << 20 { 1 << 20 } else { scaled.max(wanted.min.into()) })
}

/// A lower limit would drop the new connections of a node that was tuned for more. Zero is no limit.
fn raised(limit: i64, wanted: i64) -> i64 {
    if limit == 0 { 0 } else { limit.max(wanted) }
}

/// Counts all the machine's CPUs, not only those that this process may use.
fn machine_cpus() -> i64 {
    use procfs::CurrentSI;
    procfs::KernelStats::current().map_or(1, |stats| stats.cpu_time.len() as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_grows_with_the_cpus_between_its_bounds() {
        let sizes = [2, 8, 64].map(|cpus| table_size(&Conntrack::default(), cpus));
        assert_eq!(sizes, [Some(131_072), Some(262_144), Some(1_048_576)]);
        assert_eq!(table_size(&Conntrack { max_per_core: 0, ..Conntrack::default() }, 8), None);
    }

    #[test]
    fn the_limit_is_never_lowered() {
        assert_eq!(
            [65_536, 131_072, 4_000_000, 0].map(|limit| raised(limit, 131_072)),
            [131_072, 131_072, 4_000_000, 0]
        );
    }
}
