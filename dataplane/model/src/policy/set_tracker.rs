//! Follows the size of each set as pods come and go, and with it which policies are within the limits.
//!
//! Members are counted before any is listed, so a policy that is too large is never built.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::directory::{Directory, Owner};
use super::limits::{self, Admission};
use super::member_index::MemberIndex;
use super::tenant::{Candidate, Tenants};
use super::{Member, Set};
use crate::services::Name;
use crate::{Family, Refusal};

#[derive(Debug, Default)]
pub struct PolicyChanges {
    /// The members added (`true`) to or removed from the sets that were already in force.
    pub members: Vec<(Arc<Set>, Member, bool)>,
    /// Only the refusals that are new in this plan.
    pub refusals: Vec<Refusal>,
    /// The policies that were refused, and no longer are.
    pub(super) lifted: Vec<Name>,
}

#[derive(Debug, Default)]
pub(super) struct SetTracker {
    /// The policies that are too large whatever their selectors match. Their sets are never looked at.
    oversized: BTreeMap<Name, String>,
    /// The size of each set of pods that a policy outside `oversized` uses.
    sizes: HashMap<Arc<Set>, usize>,
    /// The sets in `sizes` that at least one admitted policy uses.
    in_force: HashSet<Arc<Set>>,
    pub admission: Admission,
}

impl SetTracker {
    /// `touched` has the addresses whose owner may have changed, each with its previous owner.
    pub fn update(
        &mut self,
        tenants: &Tenants,
        tenants_changed: bool,
        directory: &Directory,
        touched: &[(IpAddr, Option<Owner>)],
    ) -> PolicyChanges {
        let tracked: Vec<_> = self.sizes.keys().filter(|_| !touched.is_empty()).cloned().collect();
        let sets: Vec<_> = tracked.iter().collect();
        let old: Vec<_> = touched.iter().filter_map(|(ip, old)| Some((*ip, old.as_ref()?))).collect();
        let new: Vec<_> = touched.iter().filter_map(|(ip, _)| Some((*ip, directory.owner(*ip)?))).collect();
        let (before, after) = (MemberIndex::new(&sets, &old), MemberIndex::new(&sets, &new));
        let (mut affected, mut sizes_changed) = (Vec::new(), false);
        for &set in &sets {
            let (old, new) = (before.count(set), after.count(set));
            self.sizes.entry(set.clone()).and_modify(|size| *size = *size + new - old);
            sizes_changed |= old != new;
            affected.extend((old + new > 0 && self.in_force.contains(set)).then_some(set));
        }

        if tenants_changed {
            self.oversized = limits::admit(tenants, |_| true, |_| 0).refused;
            self.track_sets(tenants, directory);
        }
        let mut changes = if tenants_changed || sizes_changed { self.admit(tenants) } else { PolicyChanges::default() };
        for set in affected.into_iter().filter(|set| self.in_force.contains(*set)) {
            let (old, new) = (before.members(set), after.members(set));
            changes.members.extend(old.difference(&new).map(|&member| (set.clone(), member, false)));
            changes.members.extend(new.difference(&old).map(|&member| (set.clone(), member, true)));
        }
        changes
    }

    fn track_sets(&mut self, tenants: &Tenants, directory: &Directory) {
        let wanted: HashSet<_> = pod_sets(tenants, &self.oversized).collect();
        self.sizes.retain(|set, _| wanted.contains(set));
        let new: Vec<_> = wanted.into_iter().filter(|set| !self.sizes.contains_key(*set)).collect();
        let index = MemberIndex::new(&new, &directory.candidates(&new, &Family::ALL));
        self.sizes.extend(new.iter().map(|&set| (set.clone(), index.count(set))));
    }

    fn admit(&mut self, tenants: &Tenants) -> PolicyChanges {
        let is_eligible = |it: &Candidate| !self.oversized.contains_key(&it.policy.name);
        let mut admission = limits::admit(tenants, is_eligible, |set| self.sizes.get(set).copied().unwrap_or(0));
        admission.refused.extend(self.oversized.clone());
        self.in_force = pod_sets(tenants, &admission.refused).cloned().collect();
        let known = std::mem::replace(&mut self.admission, admission).refused;
        PolicyChanges {
            members: Vec::new(),
            refusals: self.refusals().filter(|refusal| !known.contains_key(&refusal.object)).collect(),
            lifted: known.into_keys().filter(|name| !self.admission.refused.contains_key(name)).collect(),
        }
    }

    pub fn refusals(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.admission.refused.iter().map(|(name, cause)| Refusal { object: name.clone(), cause: cause.clone() })
    }
}

fn pod_sets<'a>(tenants: &'a Tenants, except: &'a BTreeMap<Name, String>) -> impl Iterator<Item = &'a Arc<Set>> {
    let policies = tenants.values().flat_map(|tenant| &tenant.candidates).map(|it| &it.policy);
    policies.filter(|it| !except.contains_key(&it.name)).flat_map(|it| &it.sets).filter(|set| set.follows_pods())
}
