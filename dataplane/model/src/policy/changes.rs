//! What a plan changes, beyond the pods' chains.

use std::collections::HashSet;
use std::sync::Arc;

use super::member_index::MemberIndex;
use super::owners::{Owners, Touched};
use super::{Member, Record, Set};
use crate::Refusal;

#[derive(Debug, Default)]
pub struct PolicyChanges {
    /// This and `removed` are of the sets that were already in force.
    pub added: Vec<(Arc<Set>, Member)>,
    pub removed: Vec<(Arc<Set>, Member)>,
    /// The members to remove in an earlier transaction than the other changes.
    pub withdrawn: Vec<(Arc<Set>, Member)>,
    /// The records that no rule needs any more.
    pub forgotten: Vec<Record>,
    /// Only the refusals that are new in this plan.
    pub refusals: Vec<Refusal>,
}

impl PolicyChanges {
    /// The changes to `sets`, among which the cluster tiers have used those `of_tiers`.
    ///
    /// A packet that straddles a commit sees a pod's old sets in some rules and its new sets in others, and so could
    /// slip between two denials. So a pod that moves in the tiers first leaves the known pods, and is denied meanwhile.
    pub(super) fn of_members(
        sets: &[&Arc<Set>],
        of_tiers: &HashSet<Arc<Set>>,
        owners: &Owners,
        touched: &Touched,
    ) -> Self {
        let membership = MembershipChange::new(sets, owners, touched);
        let mut changes = Self::default();
        for &set in sets {
            let old = membership.before.members(set);
            let new = membership.after.members(set);
            changes.removed.extend(old.difference(&new).map(|&member| (set.clone(), member)));
            changes.added.extend(new.difference(&old).map(|&member| (set.clone(), member)));
        }
        let Some(known) = of_tiers.get(&Set::known_pods()) else { return changes };
        let in_tiers = changes.added.iter().chain(&changes.removed).filter(|(set, _)| of_tiers.contains(set));
        let moved: HashSet<_> = in_tiers.map(|(_, (ip, _))| *ip).collect();
        changes.added.retain(|(set, _)| set != known);
        changes.removed.retain(|(set, _)| set != known);
        for (ip, old) in touched.iter().filter(|(ip, _)| moved.contains(ip)) {
            let member = (*ip, 0);
            if known.contains(member, old.as_ref()) {
                changes.withdrawn.push((known.clone(), member));
            }
            if known.contains(member, owners.owner(*ip)) {
                changes.added.push((known.clone(), member));
            }
        }
        changes
    }
}

/// What the touched addresses were to some sets, and what they are now.
pub(super) struct MembershipChange<'a> {
    before: MemberIndex<'a>,
    after: MemberIndex<'a>,
}

impl<'a> MembershipChange<'a> {
    pub fn new(sets: &[&'a Arc<Set>], owners: &'a Owners, touched: &'a Touched) -> Self {
        let old: Vec<_> = touched.iter().filter_map(|(ip, old)| Some((*ip, old.as_ref()?))).collect();
        let new: Vec<_> = touched.iter().filter_map(|(ip, _)| Some((*ip, owners.owner(*ip)?))).collect();
        Self { before: MemberIndex::new(sets, &old), after: MemberIndex::new(sets, &new) }
    }

    /// How many members the set had among the touched addresses, and how many it has.
    pub fn counts(&self, set: &Set) -> (usize, usize) {
        (self.before.count(set), self.after.count(set))
    }
}
