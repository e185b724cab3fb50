//! What long tiers have said lately, so that a packet's cost does not grow with their rules. See [`Memo`].

use nodeweir_model::Family;
use nodeweir_model::policy::{Direction, Memo, Mode, Tier};

use crate::nft::Field::{self, Client, ConnectionProtocol, Server, ServerPort};
use crate::nft::{Batch, Chain, Holds, Rule, Set, Verdict};

const KEY: &[Field] = &[Client, Server, ConnectionProtocol, ServerPort];
const SECONDS: u32 = 1;
/// When a set is full, packets go through all the rules. The limit also bounds the time that emptying it takes.
const LIMIT: u32 = 16_384;

/// What a tier has said of a connection. Denials are not remembered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Allow,
    /// The tier leaves it undecided.
    Pass,
}

/// One outcome of one tier at one gate. It has a set, and a chain of the same name that fills the set.
pub struct MemoSet {
    name: String,
    verdict: Verdict,
}

impl MemoSet {
    fn new(direction: Direction, mode: Mode, tier: Tier, outcome: Outcome) -> Self {
        let (outcome, verdict) = match outcome {
            Outcome::Allow => ("allows", Verdict::Accept),
            Outcome::Pass => ("passes", Verdict::Return),
        };
        Self { name: format!("{}-{}-{}-{outcome}", mode.name(), direction.name(), tier.name().to_lowercase()), verdict }
    }

    /// `None` if that outcome is not remembered.
    pub fn of(direction: Direction, Memo { tier, mode, has_passes, .. }: Memo, outcome: Outcome) -> Option<Self> {
        (outcome == Outcome::Allow || has_passes).then(|| Self::new(direction, mode, tier, outcome))
    }

    fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for direction in Direction::ALL {
            for mode in Mode::ALL {
                for tier in [Tier::Admin, Tier::Baseline] {
                    all.push(Self::new(direction, mode, tier, Outcome::Allow));
                    all.push(Self::new(direction, mode, tier, Outcome::Pass));
                }
            }
        }
        all
    }

    pub fn recall(&self, family: Family) -> Rule {
        Rule::new(family).in_set(&self.set(), KEY).then(self.verdict.clone())
    }

    /// Takes the place of the outcome's own verdict.
    pub fn remember(&self) -> Verdict {
        Verdict::Goto(self.name.clone())
    }

    fn set(&self) -> Set<'_> {
        Set { limit: Some(LIMIT), ..Set::new(&self.name, KEY, Holds::Records) }
    }
}

pub fn add(batch: &mut Batch, family: Family) {
    for memo in MemoSet::all() {
        batch.add_set(&memo.set());
        // The verdict has a rule of its own, since the first rule fails if the set is full.
        let rules = [Rule::new(family).record(&memo.set(), KEY, SECONDS), Rule::new(family).then(memo.verdict)];
        batch.add_chains(&[Chain::plain(memo.name, rules)]);
    }
}

/// That changes no verdict, once the rules that the memos repeat are in force.
pub fn forget(batch: &mut Batch) {
    for memo in MemoSet::all() {
        batch.harmless(|batch| batch.flush_set(&memo.name));
    }
}
