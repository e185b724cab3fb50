//! One table of a firewall, in iptables or nftables, and a packet's way through it.

use std::collections::{BTreeMap, BTreeSet};

use super::packet::{Condition, Hook, Packet};

/// The kernel allows no loop of jumps, but a table that changed while we read it can show one.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruleset {
    pub chains: BTreeMap<String, FirewallChain>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FirewallChain {
    /// `None` unless it is a base chain of one of these hooks.
    pub hook: Option<Hook>,
    pub drops_by_policy: bool,
    pub rules: Vec<FirewallRule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FirewallRule {
    /// The rule's handle in nftables, and its number in legacy iptables.
    pub id: u64,
    pub conditions: Vec<Condition>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Accept,
    /// Drop or reject.
    Refuse,
    Return,
    Jump(String),
    Goto(String),
    Continue,
}

impl Action {
    pub fn chain(&self) -> Option<&str> {
        if let Self::Jump(chain) | Self::Goto(chain) = self { Some(chain) } else { None }
    }
}

/// What stops a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block<'a> {
    pub base_chain: &'a str,
    pub chain: &'a str,
    /// The rule's index in `chain`, or `None` for the policy.
    pub rule: Option<usize>,
    /// No earlier rule that we cannot read may have let the packet pass.
    pub is_certain: bool,
}

enum Outcome<'a> {
    Accepted,
    Refused(&'a str, usize),
    Returned,
}

impl Ruleset {
    /// A rule that we cannot read counts as not matching.
    pub fn blocks(&self, packet: &Packet) -> Option<Block<'_>> {
        self.chains.iter().filter(|(_, chain)| chain.hook == Some(packet.hook)).find_map(|(base_chain, base)| {
            let mut is_certain = true;
            let (chain, rule) = match self.run(base_chain, packet, &mut is_certain, 0) {
                Outcome::Refused(chain, index) => (chain, Some(index)),
                Outcome::Returned if base.drops_by_policy => (&**base_chain, None),
                Outcome::Returned | Outcome::Accepted => return None,
            };
            Some(Block { base_chain, chain, rule, is_certain })
        })
    }

    fn run<'a>(&'a self, chain: &'a str, packet: &Packet, is_certain: &mut bool, depth: usize) -> Outcome<'a> {
        for (index, FirewallRule { conditions, action, .. }) in self.rules(chain).iter().enumerate() {
            let results = || conditions.iter().map(|condition| condition.holds_for(packet));
            if results().any(|it| it == Some(false)) {
                continue;
            }
            if results().any(|it| it.is_none()) || depth == MAX_DEPTH {
                *is_certain &= matches!(action, Action::Refuse | Action::Continue);
                continue;
            }
            match action {
                Action::Accept => return Outcome::Accepted,
                Action::Refuse => return Outcome::Refused(chain, index),
                Action::Return => break,
                Action::Goto(next) => return self.run(next, packet, is_certain, depth + 1),
                Action::Jump(next) => match self.run(next, packet, is_certain, depth + 1) {
                    Outcome::Returned => {}
                    decided => return decided,
                },
                Action::Continue => {}
            }
        }
        Outcome::Returned
    }

    pub fn rules(&self, chain: &str) -> &[FirewallRule] {
        self.chains.get(chain).map_or(&[], |chain| &chain.rules)
    }

    /// Whether any rule of `chain`, or of a chain that it leads to, refuses some packets. The chains of kube-proxy
    /// and the kubelet are no firewall, and do not count.
    pub(super) fn has_refusal(&self, chain: &str) -> bool {
        let mut seen = BTreeSet::from([chain]);
        let mut pending = vec![chain];
        while let Some(chain) = pending.pop() {
            for FirewallRule { action, .. } in self.rules(chain) {
                if *action == Action::Refuse {
                    return true;
                }
                pending.extend(action.chain().filter(|next| !next.starts_with("KUBE-") && seen.insert(next)));
            }
        }
        false
    }

    /// Whether the rule refuses every packet, itself or in a chain that does nothing else, as ufw's last one does.
    pub(super) fn refuses_all(&self, rule: &FirewallRule) -> bool {
        let refuses = |rule: &FirewallRule| rule.conditions.is_empty() && rule.action == Action::Refuse;
        let first = |chain| self.rules(chain).iter().find(|rule| rule.action != Action::Continue);
        refuses(rule) || rule.conditions.is_empty() && rule.action.chain().and_then(first).is_some_and(refuses)
    }
}
