//! What long tiers have said lately, so that a packet's cost does not grow with their rules. See [`Memo`].

use nodeweir_model::Family;
use nodeweir_model::policy::{Direction, Memo, Mode, Tier};

use crate::nft::Field::{self, Client, ConnectionProtocol, Server, ServerPort};
use crate::nft::{Batch, Chain, Holds, Rule, Set, Verdict};

const KEY: &[Field] = &[Client, Server, ConnectionProtocol, ServerPort];
const SECONDS: u32 = 1;
/// When a set is full, packets go through all the rules. The limit also bounds the time that emptying it takes.
const LIMIT: u32 = 16_384;

/// One outcome of one tier at one gate. It has a set, and a chain of the same name that fills the set.
pub struct Slot {
    name: String,
    verdict: Verdict,
}

impl Slot {
    /// The outcome is that the tier `allows` a connection, or else leaves it undecided.
    fn new(direction: Direction, mode: Mode, tier: Tier, allows: bool) -> Self {
        let (outcome, verdict) = if allows { ("allows", Verdict::Accept) } else { ("passes", Verdict::Return) };
        Self { name: format!("{}-{}-{}-{outcome}", mode.name(), direction.name(), tier.name().to_lowercase()), verdict }
    }

    /// `None` if that outcome is not remembered.
    pub fn of(direction: Direction, Memo { tier, mode, has_passes, .. }: Memo, allows: bool) -> Option<Self> {
        (allows || has_passes).then(|| Self::new(direction, mode, tier, allows))
    }

    fn all() -> impl Iterator<Item = Self> {
        let gates = Direction::ALL.into_iter().flat_map(|direction| Mode::ALL.map(|mode| (direction, mode)));
        let outcomes = [(Tier::Admin, true), (Tier::Admin, false), (Tier::Baseline, true), (Tier::Baseline, false)];
        gates.flat_map(move |(direction, mode)| outcomes.map(|(tier, allows)| Self::new(direction, mode, tier, allows)))
    }

    pub fn recall(&self, family: Family) -> Rule {
        Rule::new(family).member(&self.set(), KEY, true).then(self.verdict.clone())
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
    for slot in Slot::all() {
        batch.add_set(&slot.set());
        // The verdict has a rule of its own, since the first rule fails if the set is full.
        let rules = [Rule::new(family).record(&slot.set(), KEY, SECONDS), Rule::new(family).then(slot.verdict)];
        batch.add_chains(&[Chain::plain(slot.name, rules)]);
    }
}

pub fn forget(batch: &mut Batch) {
    Slot::all().for_each(|slot| batch.flush_set(&slot.name));
}
