//! Kernel settings, named by their path under `/proc/sys`, since link names may hold dots.

use std::fs;
use std::ops::RangeInclusive;

use nodeweir_model::Family;

use crate::Error;

pub fn get(name: &str) -> Result<i64, Error> {
    let value = fs::read_to_string(format!("/proc/sys/{name}"))
        .and_then(|text| text.trim().parse().map_err(std::io::Error::other));
    value.map_err(Error::during(format_args!("read sysctl {name}")))
}

/// The ports from which the kernel chooses for a socket that names none.
pub fn local_ports() -> Result<RangeInclusive<u16>, Error> {
    let parse = |text: String| {
        let (lowest, highest) = text.trim().split_once('\t')?;
        Some(lowest.parse().ok()?..=highest.parse().ok()?)
    };
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")
        .and_then(|text| parse(text).ok_or_else(|| std::io::Error::other("it is not two ports")));
    range.map_err(Error::during("read sysctl net/ipv4/ip_local_port_range"))
}

/// Skips the write if the value is already right, so that it succeeds on a read-only `/proc/sys`.
pub fn set(name: &str, value: i64) -> Result<(), Error> {
    if get(name)? == value {
        return Ok(());
    }
    fs::write(format!("/proc/sys/{name}"), value.to_string())
        .map_err(Error::during(format_args!("set sysctl {name} to {value}")))
}

pub fn enable_ipv6(link: &str) -> Result<(), Error> {
    set(&format!("net/ipv6/conf/{link}/disable_ipv6"), 0)
}

pub fn enable_forwarding(family: Family) -> Result<(), Error> {
    const IPV6: &str = "net/ipv6/conf/all/forwarding";
    if family == Family::V4 {
        return set("net/ipv4/ip_forward", 1);
    }
    enable_ipv6_forwarding(IPV6)
}

pub fn enable_forwarding_on(link: &str, family: Family) -> Result<(), Error> {
    match family {
        Family::V4 => set(&format!("net/ipv4/conf/{link}/forwarding"), 1),
        Family::V6 => enable_ipv6_forwarding(&format!("net/ipv6/conf/{link}/forwarding")),
    }
}

fn enable_ipv6_forwarding(name: &str) -> Result<(), Error> {
    if get(name)? != 0 {
        return Ok(());
    }
    // With forwarding on, the kernel ignores router advertisements unless `accept_ra` is 2. It also drops the default
    // routes that they have brought, on every link.
    let links = fs::read_dir("/proc/sys/net/ipv6/conf").map_err(Error::during("list IPv6 settings"))?;
    for link in links.flatten().filter_map(|link| link.file_name().into_string().ok()) {
        let is = |setting: &str, value| get(&format!("net/ipv6/conf/{link}/{setting}")).is_ok_and(|it| it == value);
        let ours = link.starts_with(nodeweir_model::POD_LINK_PREFIX);
        if !ours && !["all", "default"].contains(&&*link) && is("accept_ra", 1) && is("forwarding", 0) {
            set(&format!("net/ipv6/conf/{link}/accept_ra"), 2)?;
        }
    }
    set(name, 1)
}

/// A strict filter would drop the requests of clients whose route uses another link.
pub fn loosen_reverse_path(link: &str) -> Result<(), Error> {
    const STRICT: i64 = 1;
    const LOOSE: i64 = 2;
    let own = format!("net/ipv4/conf/{link}/rp_filter");
    if get("net/ipv4/conf/all/rp_filter")?.max(get(&own)?) == STRICT { set(&own, LOOSE) } else { Ok(()) }
}
