//! Looks for state by which verdicts can change without an event, and which is too costly to compare.

use anyhow::{Result, bail, ensure};
use nodeweir_kernel::{ForeignTables, Ipsets, TableSurvey, recent_list};
use nodeweir_link::sysctl;

const EVENTS: &str = "net/netfilter/nf_conntrack_events";
const NEVER: i64 = 0;
const ALWAYS: i64 = 1;
const WHILE_ANYONE_LISTENS: i64 = 2;

pub struct BlindSpots {
    ipsets: Ipsets,
    tables: ForeignTables,
}

impl BlindSpots {
    pub fn open() -> Result<Self> {
        Ok(Self { ipsets: Ipsets::open()?, tables: ForeignTables::open()? })
    }

    /// The error names the first that it finds.
    pub fn rule_out(&mut self) -> Result<()> {
        make_conntrack_events_unconditional();
        ensure!(
            sysctl::get(EVENTS).is_ok_and(|setting| setting != NEVER),
            "conntrack reports no deletions while net.netfilter.nf_conntrack_events is off"
        );
        if let Some(list) = recent_list()? {
            bail!("the xt_recent list {list:?} changes without notice");
        }
        if let Some(set) = self.ipsets.one_in_use()? {
            bail!("the ipset {set:?} can change without notice");
        }
        match self.tables.survey()? {
            TableSurvey::Steady => Ok(()),
            TableSurvey::Changing { table, cause } => bail!("the nftables table {table:?} {cause}"),
            TableSurvey::TooLarge => bail!("other programs have too many nftables sets and rules to watch"),
        }
    }
}

/// The kernel forgets our listener when the last one of any other namespace leaves, and no agent listens during a
/// restart. A failure does no harm, since each connection is asked whether it has events.
fn make_conntrack_events_unconditional() {
    if sysctl::get(EVENTS).is_ok_and(|setting| setting == WHILE_ANYONE_LISTENS) {
        let _ = sysctl::set(EVENTS, ALWAYS);
    }
}
