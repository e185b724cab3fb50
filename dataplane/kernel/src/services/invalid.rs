//! Drops the TCP packets of translated connections that conntrack finds invalid.
//!
//! Such a packet is not translated. It would show a pod's address to the outside, or draw a reset that ends the
//! connection. Other programs' asymmetric traffic is invalid too, and must pass. An invalid packet has no conntrack
//! entry that would tell the two apart, so the kernel records the servers and frontends of translated connections.

use nodeweir_link::packet_path::INVALID_CHECK;
use nodeweir_model::drops::Cause;
use nodeweir_model::{Family, Protocol};

use super::handshakes::{self, SECONDS};
use crate::drops::Drops;
use crate::nft::Field::{Destination, Port, Source, SourcePort};
use crate::nft::{Chain, Holds, Hook, Rule, Set, Verdict};

pub const DROP: &str = "drop-invalid";
const CHECK: &str = "check-invalid";
const RECORD: &str = "record-translated";

const LIMIT: Option<u32> = Some(1 << 18);
pub const SERVERS: Set = Set { limit: LIMIT, ..Set::new("recent-servers", &[Source, SourcePort], Holds::Records) };
pub const FRONTENDS: Set = Set { limit: LIMIT, ..Set::new("recent-frontends", &[Destination, Port], Holds::Records) };

/// A [handshake](handshakes) leaves a record of its frontend and its server. After that, one packet in this many renews
/// them. That covers long connections, and those that kube-proxy translated.
const SAMPLE: u32 = 16;

pub fn chains(family: Family) -> [Chain; 5] {
    let rule = || Rule::new(family);
    let tcp = || rule().protocol(Protocol::Tcp);
    let sort = [
        rule().untranslated().then(Verdict::Accept),
        rule().assured().except_one_in(SAMPLE).then(Verdict::Accept),
        rule().other_protocol_than(Protocol::Tcp).then(Verdict::Accept),
        handshakes::count_answer(rule()).then(Verdict::Accept),
        rule().translated().then(Verdict::Goto(RECORD.into())),
        rule().invalid().then(Verdict::Goto(CHECK.into())),
    ];
    let record = |rule: Rule, set: Set| rule.record(&set, set.key, SECONDS);
    let check = |set: Set, key| tcp().in_set(&set, key).then(Verdict::Goto(DROP.into()));
    [
        Chain::filter("invalid-prerouting", Hook::Prerouting, INVALID_CHECK, sort.clone()),
        Chain::filter("invalid-output", Hook::Output, INVALID_CHECK, sort),
        Chain::plain(
            RECORD,
            [
                record(tcp().in_reply_direction(), SERVERS),
                record(tcp().in_original_direction(), FRONTENDS),
                handshakes::count_retry(tcp()),
            ],
        ),
        // The counted servers come last, since a match there spoils their count.
        Chain::plain(
            CHECK,
            [check(SERVERS, SERVERS.key), check(FRONTENDS, FRONTENDS.key), check(handshakes::SENT, SERVERS.key)],
        ),
        Drops::chain(family, DROP, Cause::INVALID_PACKET),
    ]
}
