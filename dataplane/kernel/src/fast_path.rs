//! The table that marks the packets from which the flow cache may learn.

use nodeweir_link::packet_path::{FAST_PATH_MARK, filter};
use nodeweir_model::Family;

use crate::nft::{Chain, Hook, Rule, TableId};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-fast-path";

pub fn write(nftables: &Nftables, family: Family) -> Result<(), Error> {
    nftables.replace(TableId { family, name: TABLE }, &[], &chains(family), |_| ()).map(drop)
}

/// Tries the rule, and changes nothing.
pub fn is_supported(nftables: &Nftables, family: Family) -> Result<(), Error> {
    nftables.try_chains(family, &chains(family))
}

fn chains(family: Family) -> [Chain; 1] {
    // The cache could not repeat another program's mark.
    let repeatable = Rule::new(family).plainly_established().unmarked();
    [Chain::filter("accepted", Hook::Forward, filter::FAST_PATH, [repeatable.replace_mark(FAST_PATH_MARK)])]
}
