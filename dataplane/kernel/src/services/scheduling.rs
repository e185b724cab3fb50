//! The rules of Service ports that have a scheduler or affinity. They hand numbers on in the packet's scratch space.
//!
//! A packet in flight during a commit can miss in any lookup. It falls through to the guard chain, which retries.

use nodeweir_model::Family;
use nodeweir_model::services::{Draw, Lookup, Policy, SEED, Scope};

use super::sets::{self, CLIENTS};
use crate::nft::Field::{self, Destination, Held, Port, Protocol, Scratch, Source, SourcePort};
use crate::nft::{Nftables, Rule, Verdict};

/// A record starts with the longest timeout that the API allows. `nft` could not restore one that outlasts its first.
pub const LONGEST_AFFINITY: u32 = 24 * 60 * 60;

/// Leaves a slot's index.
pub fn draw(nftables: &Nftables, family: Family, draw: Draw, slots: u32) -> Rule {
    let rule = Rule::new(family);
    let any_slot = Field::Number { from: 0, count: slots };
    match draw {
        Draw::Random => rule.scratch(any_slot),
        // Affinity must work on a kernel that cannot hash.
        Draw::Overflow if !nftables.can_hash() => rule.scratch(any_slot),
        Draw::Turn(_) => rule.scratch_turn(slots),
        Draw::SourceHash | Draw::Overflow => rule.scratch_hash(&[Source], SEED, slots),
        Draw::TupleHash(Scope::Address) => {
            rule.scratch_hash(&[Source, Destination, Protocol, SourcePort, Port], SEED, slots)
        }
        Draw::TupleHash(Scope::NodePort) => rule.scratch_hash(&[Source, Protocol, SourcePort, Port], SEED, slots),
    }
}

/// `Translate` and `Remember` take a slot's index. `Recall` and `Remember` leave the port's number if the client has a
/// record, and else zero. `Follow` takes that number.
pub fn lookup(family: Family, lookup: Lookup, scope: Scope, policy: Policy) -> Vec<Rule> {
    const INDEX: u8 = 0;
    const PORT: u8 = 1;
    let ports = sets::ports(scope);
    let slots = sets::slots(policy);
    let members = sets::members(policy);
    let client = [Source, Held(PORT)];
    let member = [Protocol, Held(PORT), Scratch];
    let rule = || Rule::new(family);
    let find_port = |rule: Rule| rule.scratch_from(ports, ports.key).hold(PORT);
    let drawn_tag = || find_port(rule().hold(INDEX)).scratch_from(slots, &[Held(PORT), Held(INDEX)]);
    let succeed = |rule: Rule| rule.scratch(Held(PORT)).then(Verdict::Return);
    match lookup {
        Lookup::Translate => vec![drawn_tag().translate_by_scratch(members, &member)],
        Lookup::Recall => vec![
            succeed(find_port(rule()).scratch_from(&CLIENTS, &client).found_in(members, &member)),
            find_port(rule()).forget(&CLIENTS, &client),
            rule().clear_scratch(),
        ],
        Lookup::Remember => vec![
            succeed(drawn_tag().record_with(&CLIENTS, &client, &[Scratch], LONGEST_AFFINITY)),
            rule().clear_scratch(),
        ],
        Lookup::Follow => {
            vec![rule().hold(PORT).scratch_from(&CLIENTS, &client).translate_by_scratch(members, &member)]
        }
    }
}

/// Takes the names of the chains that it leads to.
pub fn sticky(
    family: Family,
    seconds: u32,
    draw: &str,
    overflow: &str,
    [translate, recall, remember, follow]: [String; 4],
) -> Vec<Rule> {
    let jump = |chain: &str| Rule::new(family).then(Verdict::Jump(chain.into()));
    // An update sets a record's timeout, and leaves its tag.
    let renew = Rule::new(family).has_scratch().record_with(&CLIENTS, CLIENTS.key, &[Scratch], seconds);
    let keep = renew.then(Verdict::Goto(follow));
    // Any Service's clients can fill the map. The last two rules then keep a client with its endpoint by a hash.
    let unrecorded = Rule::new(family).then(Verdict::Goto(translate));
    vec![jump(&recall), keep.clone(), jump(draw), jump(&remember), keep, jump(overflow), unrecorded]
}
