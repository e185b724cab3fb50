//! Probes each machine that answers without an agent. One probe stands for all of that machine's addresses.

use std::collections::BTreeMap;
use std::time::Duration;

use super::candidacy::{Candidacy, Role};
use super::message::Action;
use super::timing::{PROBE_PERIOD, PROBE_TIMEOUT, PROBES, SILENCE};
use super::turn::Turn;
use crate::Mac;

/// An eviction may be lost, so it is repeated for as long as the machine answers.
const EVICTION_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Lookouts(BTreeMap<Mac, Lookout>);

#[derive(Default)]
struct Lookout {
    last_probe: Option<Duration>,
    /// The probes since the machine's last answer.
    unanswered: u8,
    /// The probes ask for its addresses in turn.
    probes: usize,
}

impl Lookouts {
    pub fn note_answer(&mut self, answerer: Mac) {
        if let Some(lookout) = self.0.get_mut(&answerer) {
            lookout.unanswered = 0;
        }
    }

    /// A node that has had no agent for `grace` is evicted, since its rules are stale.
    pub fn advance<'a>(&mut self, all: impl Iterator<Item = &'a mut Candidacy>, grace: Duration, turn: &mut Turn) {
        let mut by_answerer: BTreeMap<Mac, Vec<&mut Candidacy>> = BTreeMap::new();
        for candidacy in all {
            let Role::Standby(standby) = &mut candidacy.role else { continue };
            if turn.now >= standby.since + grace {
                standby.since = turn.now.saturating_sub(grace.saturating_sub(EVICTION_PERIOD));
                turn.actions.push(Action::Evict { address: candidacy.address, node: standby.answerer });
            }
            by_answerer.entry(standby.answerer).or_default().push(candidacy);
        }
        self.0.retain(|answerer, _| by_answerer.contains_key(answerer));
        for (answerer, addresses) in by_answerer {
            self.0.entry(answerer).or_default().advance(answerer, addresses, turn);
        }
    }
}

impl Lookout {
    fn advance(&mut self, answerer: Mac, mut addresses: Vec<&mut Candidacy>, turn: &mut Turn) {
        let pause = if self.unanswered == 0 { PROBE_PERIOD } else { PROBE_TIMEOUT };
        if self.last_probe.is_some_and(|last| turn.now < last + pause) {
            return;
        }
        if self.unanswered >= PROBES {
            *self = Self::default();
            for candidacy in addresses {
                if candidacy.last_holder == Some(answerer) && !turn.peers.is_alive(answerer) {
                    candidacy.take(turn);
                } else {
                    // The machine may have given up only the addresses that we have asked for.
                    candidacy.role = Role::UNCHECKED;
                }
            }
            return;
        }
        if let Some(last) = self.last_probe.filter(|&last| !turn.may_probe_after(last)) {
            turn.needs_contact = true;
            if turn.now >= last + SILENCE {
                // By the time that we hear again, the addresses may be anywhere.
                addresses.into_iter().for_each(|it| it.role = Role::Checking { probes: 0, last_probe: last });
            }
            return;
        }
        let place = self.probes % addresses.len();
        let candidacy = &mut *addresses[place];
        let Role::Standby(standby) = &mut candidacy.role else { return };
        self.probes += 1;
        if standby.is_unanswered && self.unanswered == 0 {
            // The machine answers, but not for this address.
            candidacy.role = Role::UNCHECKED;
            return;
        }
        standby.is_unanswered = true;
        turn.actions.push(Action::ProbeMachine { address: candidacy.address, machine: answerer });
        turn.needs_contact |= self.unanswered > 0 || self.last_probe.is_none();
        self.unanswered += 1;
        self.last_probe = Some(turn.now);
    }
}
