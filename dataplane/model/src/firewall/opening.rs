//! The rules that we add to iptables, so that our traffic passes a firewall there.

use super::packet::{Condition, Field, Hook};
use super::ruleset::{Action, FirewallRule, Ruleset};
use crate::{POD_LINK_PREFIX, Protocol};

/// How the chains start in which other network plugins enforce NetworkPolicy. An opening above them would bypass it.
const POLICY_CHAINS: [&str; 3] = ["cali-", "KUBE-ROUTER-", "WEAVE-NPC"];

/// One rule that accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Opening {
    Established,
    Marked(u32),
    /// What arrives on the links whose names start like this.
    From(&'static str),
    To(&'static str),
    Port(Protocol, u16),
}

impl Opening {
    pub const FROM_PODS: Self = Self::From(POD_LINK_PREFIX);
    pub const TO_PODS: Self = Self::To(POD_LINK_PREFIX);

    pub fn conditions(self) -> Vec<Condition> {
        let mark = |bits: u32| Condition::masked(Field::Mark, &bits.to_ne_bytes(), &bits.to_ne_bytes());
        match self {
            Self::Established => vec![Condition::any_bit(Field::State, Field::ESTABLISHED | Field::RELATED)],
            Self::Marked(bits) => vec![mark(bits)],
            Self::From(links) => vec![Condition::equals(Field::ArrivesOn, links.as_bytes())],
            Self::To(links) => vec![Condition::equals(Field::LeavesOn, links.as_bytes())],
            Self::Port(protocol, port) => vec![
                Condition::equals(Field::Protocol, &[protocol.number()]),
                Condition::equals(Field::Port, &port.to_be_bytes()),
            ],
        }
    }
}

/// A chain of ours in the filter table, and where a built-in chain jumps to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpeningChain {
    pub name: &'static str,
    pub hook: Hook,
    pub place: JumpPosition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JumpPosition {
    /// Where kube-proxy has its openings: at the top, until another program puts rules above them.
    First,
    /// Just before the firewall's default, so that every rule that refuses something in particular still holds.
    Last,
}

/// Writes the chain anew, with one jump to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    /// The jump goes before the built-in chain's rule with this index, or at the end if there is no such rule.
    Write {
        jump_at: usize,
    },
    Remove,
}

impl OpeningChain {
    /// What `filter` needs so that it has these openings. A firewall that would refuse nothing gets none.
    pub fn plan(self, filter: &Ruleset, openings: &[Opening]) -> Option<Edit> {
        let built_in = self.hook.built_in();
        let exists = filter.chains.contains_key(self.name);
        let rules = filter.rules(built_in);
        let catch_all = rules.iter().position(|rule| filter.refuses_all(rule));
        let is_needed = filter.chains.get(built_in).is_some_and(|chain| chain.drops_by_policy)
            || if self.place == JumpPosition::First { filter.has_refusal(built_in) } else { catch_all.is_some() };
        if openings.is_empty() || !is_needed {
            return exists.then_some(Edit::Remove);
        }

        let leads_to =
            |rule: &FirewallRule, prefix: &str| rule.action.chain().is_some_and(|chain| chain.starts_with(prefix));
        let end = catch_all.unwrap_or(rules.len());
        let present = rules[..end].iter().position(|rule| rule.action.chain() == Some(self.name));
        let (present, wanted) = match self.place {
            JumpPosition::First => {
                let is_policy = |rule: &&FirewallRule| POLICY_CHAINS.iter().any(|prefix| leads_to(rule, prefix));
                let policies = rules[..end].iter().take_while(is_policy).count();
                let replaced = |rule| leads_to(rule, "KUBE-FORWARD") || leads_to(rule, "KUBE-NODE");
                (present, rules[..end].iter().position(replaced).unwrap_or(policies))
            }
            JumpPosition::Last => {
                (present.filter(|&at| rules[at..end].iter().all(|it| leads_to(it, "NODEWEIR-"))), end)
            }
        };
        let has = |(rule, opening): (&FirewallRule, &Opening)| {
            rule.action == Action::Accept && rule.conditions == opening.conditions()
        };
        let own = filter.rules(self.name);
        let is_right = present.is_some() && own.len() == openings.len() && own.iter().zip(openings).all(has);
        (!is_right).then_some(Edit::Write { jump_at: present.unwrap_or(wanted) })
    }
}
