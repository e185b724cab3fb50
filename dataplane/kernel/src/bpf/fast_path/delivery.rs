//! How cached packets get into a pod.

use aya::util::KernelVersion;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Direct,
    /// Through the queue of its link, as the stack sends them. A bandwidth limit is there.
    Queued,
}

/// `bpf_redirect_peer` must count the packet on the pod's link (commit 024ee930cb3c), and must take the node's
/// conntrack entry and IPsec state off it (c43272299488). These are the first releases of each series that have both.
const STABLE_RELEASES: [(u8, u8, u16); 3] = [(6, 1, 139), (6, 6, 91), (6, 12, 29)];
const MAINLINE: KernelVersion = KernelVersion::new(6, 15, 0);

impl Delivery {
    /// The quickest that this kernel gets right.
    pub fn best() -> Self {
        KernelVersion::current().map_or(Self::Queued, Self::best_on)
    }

    fn best_on(version: KernelVersion) -> Self {
        let has_backports = STABLE_RELEASES.iter().any(|&(major, minor, patch)| {
            (KernelVersion::new(major, minor, patch)..KernelVersion::new(major, minor + 1, 0)).contains(&version)
        });
        if version >= MAINLINE || has_backports { Self::Direct } else { Self::Queued }
    }
}

#[test]
fn a_backport_says_nothing_of_the_next_series() {
    let best_on = |(major, minor, patch)| Delivery::best_on(KernelVersion::new(major, minor, patch));
    assert_eq!([(5, 10, 250), (6, 1, 138), (6, 2, 0), (6, 8, 12), (6, 12, 28)].map(best_on), [Delivery::Queued; 5]);
    assert_eq!([(6, 1, 139), (6, 6, 200), (6, 12, 29), (6, 15, 0), (7, 0, 0)].map(best_on), [Delivery::Direct; 5]);
}
