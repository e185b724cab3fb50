//! Gathers the concerns of one change.

use std::collections::BTreeSet;

use crate::Concern;

/// Beyond this many concerns, it is cheaper to end every flow than to look for theirs.
const MOST: usize = 1024;

/// The default concerns no flow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reach(BTreeSet<Concern>);

impl Reach {
    pub fn add(&mut self, concern: Concern) {
        if self.is_everything() {
            return;
        }
        self.0.insert(concern);
        if concern == Concern::Everything || self.0.len() > MOST {
            self.0 = [Concern::Everything].into();
        }
    }

    pub fn is_everything(&self) -> bool {
        self.0.contains(&Concern::Everything)
    }

    pub fn concerns(&self) -> Vec<Concern> {
        self.0.iter().copied().collect()
    }
}

impl Extend<Concern> for Reach {
    fn extend<T: IntoIterator<Item = Concern>>(&mut self, concerns: T) {
        concerns.into_iter().for_each(|concern| self.add(concern));
    }
}

#[test]
fn too_many_concerns_become_everything() {
    let links = |count: usize| (0..count as u32).map(Concern::Link);
    let mut reach = Reach::default();
    reach.extend(links(MOST).chain(links(MOST)));
    assert_eq!(reach.concerns(), Vec::from_iter(links(MOST)));
    reach.extend(links(MOST + 2));
    assert_eq!(reach.concerns(), [Concern::Everything]);
}
