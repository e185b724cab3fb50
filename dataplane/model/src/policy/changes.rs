//! What a plan changes, beyond the pods' chains.

use std::collections::HashSet;
use std::sync::Arc;

use super::directory::{Directory, Touched};
use super::member_index::MemberIndex;
use super::{Member, Record, Set};
use crate::Refusal;

#[derive(Debug, Default)]
pub struct PolicyChanges {
    /// The members added (`true`) to or removed from the sets that were already in force.
    pub members: Vec<(Arc<Set>, Member, bool)>,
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
        directory: &Directory,
        touched: &Touched,
    ) -> Self {
        let movement = Movement::new(sets, directory, touched);
        let mut members = Vec::from_iter(sets.iter().flat_map(|set| movement.members(set)));
        let mut withdrawn = Vec::new();
        if let Some(known) = of_tiers.get(&Set::known_pods()) {
            let moved: HashSet<_> =
                members.iter().filter(|it| of_tiers.contains(&it.0)).map(|(_, (ip, _), _)| *ip).collect();
            members.retain(|(set, ..)| set != known);
            for (ip, old) in touched.iter().filter(|(ip, _)| moved.contains(ip)) {
                let member = (*ip, 0);
                withdrawn.extend(known.contains(member, old.as_ref()).then(|| (known.clone(), member)));
                members.extend(known.contains(member, directory.owner(*ip)).then(|| (known.clone(), member, true)));
            }
        }
        Self { members, withdrawn, ..Self::default() }
    }
}

/// What the touched addresses were to some sets, and what they are now.
pub(super) struct Movement<'a> {
    before: MemberIndex<'a>,
    after: MemberIndex<'a>,
}

impl<'a> Movement<'a> {
    pub fn new(sets: &[&'a Arc<Set>], directory: &'a Directory, touched: &'a Touched) -> Self {
        let old: Vec<_> = touched.iter().filter_map(|(ip, old)| Some((*ip, old.as_ref()?))).collect();
        let new: Vec<_> = touched.iter().filter_map(|(ip, _)| Some((*ip, directory.owner(*ip)?))).collect();
        Self { before: MemberIndex::new(sets, &old), after: MemberIndex::new(sets, &new) }
    }

    /// How many members the set had among the touched addresses, and how many it has.
    pub fn counts(&self, set: &Set) -> (usize, usize) {
        (self.before.count(set), self.after.count(set))
    }

    /// The members added (`true`) and removed.
    fn members(&self, set: &Arc<Set>) -> Vec<(Arc<Set>, Member, bool)> {
        let old = self.before.members(set);
        let new = self.after.members(set);
        let went = old.difference(&new).map(|&member| (set.clone(), member, false));
        went.chain(new.difference(&old).map(|&member| (set.clone(), member, true))).collect()
    }
}
