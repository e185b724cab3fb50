//! The plugin's input is refused, or all that ADD derives from it is usable.
#![no_main]

use nodeweir_cni::protocol::{Config, Version, read_input};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(config) = read_input(bytes).and_then(|input| Config::full(&input)) else { return };
    for pool in &config.details.ranges {
        let first = pool.candidates(None, &[]).next().unwrap();
        assert!(pool.range().contains(&first) && first != pool.gateway());
    }
    assert!(config.host_ports().iter().flatten().all(|(frontend, port)| frontend.port() > 0 && *port > 0));
    let limits = config.limits();
    assert!([limits.ingress, limits.egress].iter().flatten().all(|limit| limit.bytes_per_second > 0));
    if let Some(result) = config.details.prev_result {
        serde_json::to_string(&result.in_version(Version::V0_4_0)).unwrap();
    }
});
