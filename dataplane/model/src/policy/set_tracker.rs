//! Follows the size of each set as pods come and go, and with it which policies are within the limits.
//!
//! Members are counted before any is listed, so a policy that is too large is never built.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::Set;
use super::changes::MembershipChange;
use super::limits::{self, Admission, Limits, PolicyDemand};
use super::member_index::MemberIndex;
use super::owners::{Owners, Touched};
use crate::services::Name;
use crate::{Family, Refusal};

/// What one update has found.
#[derive(Debug, Default)]
pub(super) struct SetUpdate {
    /// The sets that were in force, and that have or had one of the touched addresses.
    pub affected: Vec<Arc<Set>>,
    /// Only those that are new.
    pub refusals: Vec<Refusal>,
    /// The policies that were refused, and no longer are.
    pub lifted: Vec<Name>,
}

#[derive(Debug, Default)]
pub(super) struct SetTracker {
    /// The policies that are too large whatever their selectors match. Their sets are never looked at.
    oversized: BTreeMap<Name, String>,
    /// The size of each set of pods that a policy outside `oversized` uses.
    sizes: HashMap<Arc<Set>, usize>,
    /// The sets in `sizes` that at least one admitted policy uses.
    pub in_force: HashSet<Arc<Set>>,
    pub admission: Admission,
}

impl SetTracker {
    pub fn update<'a>(
        &mut self,
        (limits, groups): (&Limits, impl Fn() -> Vec<Vec<PolicyDemand<'a>>>),
        groups_changed: bool,
        owners: &Owners,
        touched: &Touched,
    ) -> SetUpdate {
        let tracked: Vec<_> = self.sizes.keys().filter(|_| !touched.is_empty()).cloned().collect();
        let sets: Vec<_> = tracked.iter().collect();
        let membership = MembershipChange::new(&sets, owners, touched);
        let mut affected = Vec::new();
        let mut sizes_changed = false;
        for &set in &sets {
            let (old, new) = membership.counts(set);
            self.sizes.entry(set.clone()).and_modify(|size| *size = *size + new - old);
            sizes_changed |= old != new;
            if old + new > 0 && self.in_force.contains(set) {
                affected.push(set.clone());
            }
        }

        if !groups_changed && !sizes_changed {
            return SetUpdate { affected, ..SetUpdate::default() };
        }
        let groups = groups();
        if groups_changed {
            self.oversized = limits::admit(&groups, limits, |_| true, |_| 0).refused;
            self.track_sets(&groups, owners);
        }
        SetUpdate { affected, ..self.admit(&groups, limits) }
    }

    fn track_sets(&mut self, groups: &[Vec<PolicyDemand>], owners: &Owners) {
        let wanted: HashSet<_> = pod_sets(groups, &self.oversized).collect();
        self.sizes.retain(|set, _| wanted.contains(set));
        let new: Vec<_> = wanted.into_iter().filter(|set| !self.sizes.contains_key(*set)).collect();
        let index = MemberIndex::new(&new, &owners.candidates(&new, &Family::ALL));
        self.sizes.extend(new.iter().map(|&set| (set.clone(), index.count(set))));
    }

    fn admit(&mut self, groups: &[Vec<PolicyDemand>], limits: &Limits) -> SetUpdate {
        let size = |set: &Set| self.sizes.get(set).copied().unwrap_or(0);
        let mut admission = limits::admit(groups, limits, |it| !self.oversized.contains_key(it), size);
        admission.refused.extend(self.oversized.clone());
        self.in_force = pod_sets(groups, &admission.refused).cloned().collect();
        let known = std::mem::replace(&mut self.admission, admission).refused;
        SetUpdate {
            affected: Vec::new(),
            refusals: self.refusals().filter(|refusal| !known.contains_key(&refusal.object)).collect(),
            lifted: known.into_keys().filter(|name| !self.admission.refused.contains_key(name)).collect(),
        }
    }

    pub fn refusals(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.admission.refused.iter().map(|(name, cause)| Refusal { object: name.clone(), cause: cause.clone() })
    }
}

fn pod_sets<'a>(
    groups: &'a [Vec<PolicyDemand>],
    except: &'a BTreeMap<Name, String>,
) -> impl Iterator<Item = &'a Arc<Set>> {
    let policies = groups.iter().flatten().filter(|it| !except.contains_key(it.name));
    policies.flat_map(|it| it.sets).filter(|set| set.follows_pods())
}
