//! The table that marks the packets from which the flow cache may learn, and drops the cache's stand-ins.

use std::collections::BTreeSet;

use nodeweir_ebpf_common::fast_path::connection::STAND_IN_POINTER;
use nodeweir_link::packet_path::{FAST_PATH_MARK, fast_path};
use nodeweir_model::{Family, POD_LINK_PREFIX};

use crate::nft::{Chain, Hook, Rule, TableId, Verdict};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-fast-path";
const MARK: &str = "mark-on-our-links";

/// `uplinks` are the indexes of the links, beside the pods', that have the program which takes the mark off.
pub fn write(nftables: &Nftables, family: Family, uplinks: &BTreeSet<u32>) -> Result<(), Error> {
    nftables.replace(TableId { family, name: TABLE }, &[], &chains(family, uplinks), |_| ()).map(drop)
}

/// Tries the rules, and changes nothing.
pub fn is_supported(nftables: &Nftables, family: Family) -> Result<(), Error> {
    nftables.try_chains(family, &chains(family, &[1].into()))
}

fn chains(family: Family, uplinks: &BTreeSet<u32>) -> [Chain; 3] {
    let rule = || Rule::new(family);
    let stand_in = rule().bare_ack_with_urgent_pointer(STAND_IN_POINTER);
    // The cache could not repeat another program's mark. What IPsec encrypts comes through netfilter again.
    let repeatable = rule().plainly_established().forwarded().unmarked().outside_ipsec();
    // A new pod's link may still lack the program, but no mark gets into a pod.
    let to_pod = rule().leaves_on(&format!("{POD_LINK_PREFIX}*"));
    let on_our_links = uplinks.iter().map(|&link| rule().leaves_on_index(link)).chain([to_pod]);
    [
        Chain::filter("stand-ins", Hook::Prerouting, fast_path::STAND_INS, [stand_in.then(Verdict::Drop)]),
        Chain::filter("leaving", Hook::Postrouting, fast_path::MARK, [repeatable.then(Verdict::Goto(MARK.into()))]),
        Chain::plain(MARK, on_our_links.map(|rule| rule.replace_mark(FAST_PATH_MARK).then(Verdict::Accept))),
    ]
}
