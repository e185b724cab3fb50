//! Counts each server's handshakes and their answers, so that the agent rarely has to search conntrack for stuck ones.
//!
//! A count that went wrong once stays wrong until the server has been unused for a day. That costs only a search,
//! unless a server has repeated exactly as many answers as it now owes. The next retry of a client then tips the counts.

use std::net::SocketAddr;

use nodeweir_link::packet_path::snat;
use nodeweir_model::{Family, Protocol};

use super::names::TABLE;
use crate::nft::Field::{self, Destination, Port, Server, ServerPort, Source, SourcePort};
use crate::nft::{Chain, Element, Holds, Hook, Rule, Set, TableId, Value, Verdict};
use crate::{Error, Nftables};

/// Each element takes memory on every core.
const LIMIT: Option<u32> = Some(1 << 14);
/// A rule that looks a server up here counts too.
pub const SENT: Set = Set { limit: LIMIT, ..Set::new("handshakes-sent", &[Destination, Port], Holds::Records) };
const ANSWERED: Set = Set { limit: LIMIT, ..Set::new("handshakes-answered", &[Source, SourcePort], Holds::Records) };
/// Holds TCP for a while after a handshake has found no room.
const UNCOUNTED: Set = Set::new("handshakes-uncounted", &[Field::Protocol], Holds::Records);
pub const SETS: [Set; 3] = [SENT, ANSWERED, UNCOUNTED];

/// By default, conntrack remembers an idle connection for as long.
pub const SECONDS: u32 = 24 * 60 * 60;
/// Longer than a client retries. Answers are forgotten this much sooner, so that no old one stands for a new one.
const HANDSHAKE_SECONDS: u32 = 10 * 60;

/// Before any chain that translates the source, since no later one sees the packet.
const PRIORITY: i32 = snat::CONNTRACK_SHARE + 1;

/// They count first packets, record their `frontends`, and record in `overflow` the servers that find no room.
pub fn chains(family: Family, frontends: &Set, overflow: &Set) -> [Chain; 2] {
    let tcp = || Rule::new(family).protocol(Protocol::Tcp);
    let rules = [
        Rule::new(family).untranslated().then(Verdict::Accept),
        tcp().record(frontends, &[Field::Addressed, Field::AddressedPort], SECONDS),
        tcp().count_in(&SENT, SENT.key, SECONDS).then(Verdict::Accept),
        tcp().record(&UNCOUNTED, UNCOUNTED.key, HANDSHAKE_SECONDS),
        tcp().record(overflow, SENT.key, SECONDS),
    ];
    [
        Chain::nat("count-postrouting", Hook::Postrouting, PRIORITY, rules.clone()),
        // For a server on the node itself.
        Chain::nat("count-input", Hook::Input, PRIORITY, rules),
    ]
}

/// `rule` must match only TCP packets of translated connections.
pub fn count_answer(rule: Rule) -> Rule {
    rule.unassured().in_reply_direction().count_in(&ANSWERED, ANSWERED.key, SECONDS - HANDSHAKE_SECONDS)
}

/// `rule` must match only later TCP packets of translated connections.
pub fn count_retry(rule: Rule) -> Rule {
    // What the node sends to itself was counted as it left.
    rule.unanswered().does_not_arrive_on("lo").count_in(&SENT, &[Server, ServerPort], SECONDS)
}

/// Whether the server has answered every translated handshake since the table was loaded.
pub fn has_answered_all(nftables: &Nftables, server: SocketAddr) -> Result<bool, Error> {
    let table = TableId { family: Family::of(server.ip()), name: TABLE };
    // In this order, a handshake that passes meanwhile cannot hide another.
    let answered = nftables.count_at(table, &ANSWERED, server.into())?;
    let sent = nftables.count_at(table, &SENT, server.into())?;
    let tcp = Element::key(Value::of(&[Protocol::Tcp.number()]));
    Ok(sent == answered && !nftables.has_element(table, &UNCOUNTED, &tcp)?)
}
