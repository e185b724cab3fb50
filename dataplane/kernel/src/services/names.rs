//! The names of the table, and of the chains and maps that the model's steps need.

use nodeweir_model::services::{Draw, EndpointMap, List, Lookup, Policy, Scope, Step};

use crate::nft::Verdict;

pub const TABLE: &str = "nodeweir";

pub const REFUSE: &str = "refuse";

pub const NO_LOCAL_ENDPOINTS: &str = "none";

pub fn verdict(step: &Step) -> Verdict {
    Verdict::Goto(chain(step))
}

/// The name of the chain that exists for this step alone, if it needs one.
pub fn own_chain(step: &Step) -> Option<String> {
    (!matches!(step, Step::Drop | Step::Reject)).then(|| chain(step))
}

/// Equal steps get equal names, and no name contains user-supplied text.
pub fn chain(step: &Step) -> String {
    match step {
        Step::Drop => NO_LOCAL_ENDPOINTS.into(),
        Step::Reject => REFUSE.into(),
        Step::Pick(list) => format!("pick{}", suffix(*list)),
        Step::PickShared { list, count } => format!("pick-{}-{count}", list.id),
        Step::Draw { draw: Draw::Random, slots } => format!("random-{slots}"),
        Step::Draw { draw: Draw::Turn(id), slots } => format!("turn-{id}-{slots}"),
        Step::Draw { draw: Draw::SourceHash, slots } => format!("source-hash-{slots}"),
        Step::Draw { draw: Draw::TupleHash(Scope::Address), slots } => format!("maglev-{slots}"),
        Step::Draw { draw: Draw::TupleHash(Scope::NodePort), slots } => format!("maglev-node-port-{slots}"),
        Step::Draw { draw: Draw::Overflow, slots } => format!("overflow-{slots}"),
        Step::Lookup(lookup, scope, policy) => {
            let verb = match lookup {
                Lookup::Translate => "translate",
                Lookup::Recall => "recall",
                Lookup::Remember => "remember",
                Lookup::Follow => "follow",
            };
            format!("{verb}{}", qualifiers(*scope, *policy))
        }
        Step::Schedule { draw, translate } => format!("{}-{}", chain(draw), chain(translate)),
        Step::Sticky { seconds, draw, lookups, .. } => {
            format!("sticky-{seconds}s-{}-{}", chain(draw), chain(&lookups[0]))
        }
        Step::Masquerade { spare_pods: false, then } => format!("masq-{}", chain(then)),
        Step::Masquerade { spare_pods: true, then } => format!("masq-unless-pod-{}", chain(then)),
        Step::Split { inside, outside } => format!("inside-{}-outside-{}", chain(inside), chain(outside)),
        Step::Allow { ranges, then } => format!("allow-{}-{}", ranges.id(), chain(then)),
    }
}

pub fn map(map: EndpointMap) -> String {
    match map {
        EndpointMap::Common(list) => format!("endpoints{}", suffix(list)),
        EndpointMap::Shared(list) => format!("endpoints-{}", list.id),
    }
}

/// The suffix in the names of a list's map and chain.
fn suffix(List { scope, policy, count }: List) -> String {
    format!("{}-{count}", qualifiers(scope, policy))
}

fn qualifiers(scope: Scope, policy: Policy) -> String {
    let scope = if scope == Scope::NodePort { "-node-port" } else { "" };
    let policy = if policy == Policy::Local { "-local" } else { "" };
    format!("{scope}{policy}")
}
