//! One test of encryption on Debian's kernel under QEMU, since the machine's own may have no WireGuard.

use std::process::Command;

use nodeweir_lab::*;

const TEST: &str = "encryption::underlays::ipv6_carries_both_families_where_vxlan_is_forced";

#[test]
fn packets_between_two_nodes_are_encrypted() {
    // The script makes the namespaces, and the test inside makes its own.
    let mut guest = Command::new(project().join("scripts/lab/guest"));
    guest.arg("6.12").arg(std::env::current_exe().unwrap()).args(["--ignored", "--exact", TEST]);
    let log = run(&mut guest);
    assert!(log.contains("test result: ok. 1 passed"), "{log}");
}
