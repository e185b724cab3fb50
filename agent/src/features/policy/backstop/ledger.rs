//! Which subjects have each need, so that one pod's change touches only its own.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use nodeweir_kernel::bpf::Need;
use nodeweir_model::policy::Path;

/// A way on which the table must see a pod's packets, and the pod's address.
pub type Subject = (Path, IpAddr);

#[derive(Default)]
pub struct Ledger {
    needs: BTreeMap<Subject, Need>,
    /// Several addresses may be behind one link.
    subjects: BTreeMap<Need, BTreeSet<Subject>>,
}

impl Ledger {
    pub fn need_of(&self, subject: Subject) -> Option<Need> {
        self.needs.get(&subject).copied()
    }

    /// The subject must have no need yet.
    pub fn insert(&mut self, subject: Subject, need: Need) {
        self.needs.insert(subject, need);
        self.subjects.entry(need).or_default().insert(subject);
    }

    /// Returns the subject's need, if no other has it.
    pub fn remove(&mut self, subject: Subject) -> Option<Need> {
        let need = self.needs.remove(&subject)?;
        let others = self.subjects.get_mut(&need)?;
        others.remove(&subject);
        others.is_empty().then(|| self.subjects.remove(&need)).map(|_| need)
    }
}

#[test]
fn a_need_lasts_as_long_as_its_last_subject() {
    let need = Need { link: 7, family: nodeweir_model::Family::V4, passage: Path::Ingress.into() };
    let subjects = [2, 3].map(|host| (Path::Ingress, IpAddr::from([10, 0, 0, host])));
    let mut ledger = Ledger::default();
    subjects.into_iter().for_each(|subject| ledger.insert(subject, need));
    assert_eq!(subjects.map(|subject| ledger.remove(subject)), [None, Some(need)]);
    assert_eq!(subjects.map(|subject| ledger.remove(subject)), [None, None]);
}
