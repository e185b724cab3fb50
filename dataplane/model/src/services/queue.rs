//! The Services that wait to be planned. A tenant's large changes take turns with everyone else's small ones.

use ahash::{HashMap, HashSet};

use super::Name;

/// What one namespace may cost in a turn. A Service that costs more is large.
const SHARE: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Queue {
    waiting: Vec<Name>,
    members: HashSet<Name>,
    last_turn_was_large: bool,
}

impl Queue {
    pub fn push(&mut self, service: &Name) {
        if self.members.insert(service.clone()) {
            self.waiting.push(service.clone());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn take_all(&mut self) -> Vec<Name> {
        std::mem::take(self).waiting
    }

    /// Takes the small Services, up to `SHARE` for each namespace, or else one large Service. The two kinds of turn
    /// alternate, so small changes never wait for two large ones in a row.
    pub fn take_turn(&mut self, cost: impl Fn(&Name) -> usize) -> Vec<Name> {
        let mut spent = HashMap::default();
        let mut small = Vec::new();
        let mut large = None;
        for service in &self.waiting {
            let spent = spent.entry(service.namespace()).or_insert(0);
            match (*spent < SHARE).then(|| cost(service)) {
                Some(cost) if cost <= SHARE => {
                    *spent += cost;
                    small.push(service.clone());
                }
                Some(_) => large = large.or_else(|| Some(service.clone())),
                None => {}
            }
        }
        let large = large.filter(|_| small.is_empty() || !self.last_turn_was_large);
        self.last_turn_was_large = large.is_some();
        let taken = large.map_or(small, |large| vec![large]);
        for service in &taken {
            self.members.remove(service);
        }
        self.waiting.retain(|service| self.members.contains(service));
        taken
    }
}
