//! Whatever a DHCP server sends, an accepted lease is one that a pod can have, and that `dra.db` gives back unchanged.
//!
//! Build without debug assertions: dhcproto asserts the lengths of options, which a release build does not.
#![no_main]

use std::net::IpAddr;

use nodeweir_model::Mac;
use nodeweir_model::dra::dhcp::{Lease, next_attempt};

/// Where a message has the address that it grants.
const YIADDR: std::ops::Range<usize> = 16..20;

fn is_unicast(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_loopback() && !ip.is_multicast() && ip != IpAddr::from([255; 4])
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let asked = "2026-01-01T00:00:00Z".parse().unwrap();
    let Ok(lease) = Lease::decode(bytes, Mac([2; 6]), asked) else { return };

    let address = lease.address.addr();
    assert_eq!(address.octets(), bytes[YIADDR]);
    assert!(is_unicast(address.into()));
    assert!(lease.address.prefix_len() > 0);
    assert!(lease.mtu.is_none_or(|mtu| (576..=65535).contains(&mtu)));

    // A server cannot make the agent ask without pause.
    assert!(lease.renews.duration_since(asked).as_secs() >= 2);
    assert!([lease.renews, lease.rebinds, lease.expires].is_sorted());
    for now in [lease.renews, lease.rebinds, lease.expires] {
        assert!(next_attempt(Some(&lease), 1, now).duration_since(now).as_secs() >= 2);
    }

    assert!(lease.routes.len() <= 64);
    for route in &lease.routes {
        assert!(route.destination.addr().is_ipv4());
        assert_eq!(route.destination, route.destination.trunc());
        assert_eq!(route.table, None);
        assert!(route.gateway.is_none_or(|gateway| is_unicast(gateway) && gateway != address));
    }

    let stored = serde_json::to_string(&lease).unwrap();
    assert_eq!(serde_json::from_str::<Lease>(&stored).unwrap(), lease);
});
