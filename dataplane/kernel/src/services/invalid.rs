//! Drops the TCP packets of translated connections that conntrack finds invalid.
//!
//! Such a packet is not translated. It would show a pod's address to the outside, or draw a reset that ends the
//! connection. Other programs' asymmetric traffic is invalid too, and must pass. An invalid packet has no conntrack
//! entry that would tell the two apart, so the kernel records the servers and frontends of translated connections.

use nodeweir_link::packet_path::INVALID_CHECK;
use nodeweir_model::drops::Cause;
use nodeweir_model::{Family, Protocol};

use crate::drops::Drops;
use crate::nft::Field::{Destination, Port, Source, SourcePort};
use crate::nft::{Chain, Holds, Hook, Rule, Set, Verdict};

pub const DROP: &str = "drop-invalid";
const CHECK: &str = "check-invalid";
const RECORD: &str = "record-translated";

const LIMIT: Option<u32> = Some(1 << 18);
pub const SERVERS: Set = Set { limit: LIMIT, ..Set::new("recent-servers", &[Source, SourcePort], Holds::Records) };
pub const FRONTENDS: Set = Set { limit: LIMIT, ..Set::new("recent-frontends", &[Destination, Port], Holds::Records) };

/// By default, conntrack remembers an idle connection for as long.
const SECONDS: u32 = 24 * 60 * 60;

/// After the handshake, one packet in this many renews the records. That covers long connections, and those that
/// kube-proxy translated.
const SAMPLE: u32 = 16;

pub fn chains(family: Family) -> [Chain; 5] {
    let rule = || Rule::new(family);
    let tcp = || rule().protocol(Protocol::Tcp);
    let sort = [
        rule().untranslated().then(Verdict::Accept),
        rule().assured().except_one_in(SAMPLE).then(Verdict::Accept),
        tcp().translated().then(Verdict::Goto(RECORD.into())),
        tcp().invalid().then(Verdict::Goto(CHECK.into())),
    ];
    let record = |rule: Rule, set: Set| rule.record(&set, set.key, SECONDS);
    let check = |set: Set| tcp().in_set(&set, set.key).then(Verdict::Goto(DROP.into()));
    [
        Chain::filter("invalid-prerouting", Hook::Prerouting, INVALID_CHECK, sort.clone()),
        Chain::filter("invalid-output", Hook::Output, INVALID_CHECK, sort),
        Chain::plain(
            RECORD,
            [record(tcp().in_reply_direction(), SERVERS), record(tcp().in_original_direction(), FRONTENDS)],
        ),
        Chain::plain(CHECK, [SERVERS, FRONTENDS].map(check)),
        Drops::chain(family, DROP, Cause::INVALID_PACKET),
    ]
}
