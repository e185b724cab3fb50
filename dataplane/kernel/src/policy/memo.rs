//! What long tiers have said lately, so that a packet's cost does not grow with their rules. See [`Memo`].

use nodeweir_model::Family;
use nodeweir_model::policy::{Direction, Memo, Mode, Tier};

use crate::nft::Field::{self, Client, ConnectionProtocol, Server, ServerPort};
use crate::nft::{Chain, Holds, Rule, Set, Verdict};

/// When it is full, packets go through all the rules. The limit also bounds the time that emptying it takes.
pub const SET: Set = Set { limit: Some(16_384), ..Set::new("tier-verdicts", &key(0), Holds::Records) };
const SECONDS: u32 = 1;

const fn key(slot: u32) -> [Field; 5] {
    [Client, Server, ConnectionProtocol, ServerPort, Field::constant(slot)]
}

/// One outcome of one tier at one gate.
#[derive(Clone, Copy)]
pub struct Slot {
    direction: Direction,
    mode: Mode,
    tier: Tier,
    /// If not, the tier has left the connection undecided.
    allows: bool,
}

impl Slot {
    /// `None` if that outcome is not remembered.
    pub fn of(direction: Direction, Memo { tier, mode, has_passes, .. }: Memo, allows: bool) -> Option<Self> {
        (allows || has_passes).then_some(Self { direction, mode, tier, allows })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let gates = Direction::ALL.into_iter().flat_map(|direction| Mode::ALL.map(|mode| (direction, mode)));
        let outcomes = [(Tier::Admin, true), (Tier::Admin, false), (Tier::Baseline, true), (Tier::Baseline, false)];
        gates.flat_map(move |(direction, mode)| outcomes.map(|(tier, allows)| Self { direction, mode, tier, allows }))
    }

    pub fn recall(self, family: Family) -> Rule {
        Rule::new(family).member(&SET, &self.key(), true).then(self.verdict())
    }

    /// Takes the place of the outcome's own verdict.
    pub fn remember(self) -> Verdict {
        Verdict::Goto(self.name())
    }

    /// The verdict has a rule of its own, since the first rule fails if the set is full.
    pub fn chain(self, family: Family) -> Chain {
        Chain::plain(
            self.name(),
            [Rule::new(family).record(&SET, &self.key(), SECONDS), Rule::new(family).then(self.verdict())],
        )
    }

    fn verdict(self) -> Verdict {
        if self.allows { Verdict::Accept } else { Verdict::Return }
    }

    fn key(self) -> [Field; 5] {
        key(u32::from_be_bytes([self.direction as u8, self.mode as u8, self.tier as u8, self.allows.into()]))
    }

    fn name(self) -> String {
        let outcome = if self.allows { "allows" } else { "passes" };
        format!("{}-{}-{}-{outcome}", self.mode.name(), self.direction.name(), self.tier.name().to_lowercase())
    }
}
