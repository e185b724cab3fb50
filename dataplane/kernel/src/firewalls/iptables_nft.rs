//! Our openings in iptables-nft, encoded as iptables encodes them. Its tools refuse a table with any other rule.

use nodeweir_model::Family;
use nodeweir_model::firewall::{Edit, Opening, OpeningChain, Ruleset};

use crate::nft::{Batch, Chain, Rule, TableId, Verdict};
use crate::xtables::Extension;

/// The table's name, in both backends.
pub const FILTER: &str = "filter";

pub fn batch(family: Family, filter: &Ruleset, chain: OpeningChain, openings: &[Opening], edit: Edit) -> Batch {
    let mut batch = Batch::new(TableId { family, name: FILTER });
    let built_in = chain.hook.built_in();
    if filter.chains.contains_key(chain.name) {
        batch.flush_chain(chain.name);
    }
    if let Edit::Write { jump_at } = edit {
        batch.add_chains(&[Chain::plain(chain.name, openings.iter().map(|&opening| rule(family, opening)))]);
        let jump = Rule::new(family).count().then(Verdict::Jump(chain.name.into()));
        batch.add_rule(built_in, &jump, filter.rules(built_in).get(jump_at).map(|next| next.id));
    }
    let old_jumps = filter.rules(built_in).iter().filter(|rule| rule.action.chain() == Some(chain.name));
    for jump in old_jumps {
        batch.delete_rule(built_in, jump.id);
    }
    if edit == Edit::Remove {
        batch.delete_chain(chain.name);
    }
    batch
}

fn rule(family: Family, opening: Opening) -> Rule {
    let rule = Rule::new(family);
    let mut rule = match opening {
        Opening::From(links) => rule.arrives_on(&format!("{links}*")),
        Opening::To(links) => rule.leaves_on(&format!("{links}*")),
        Opening::Port(protocol, _) => rule.iptables_protocol(protocol),
        Opening::Established | Opening::Marked(_) => rule,
    };
    if let Some(extension) = Extension::of(opening) {
        rule = rule.iptables_match(&extension.name, extension.revision, &extension.data);
    }
    rule.count().then(Verdict::Accept)
}
