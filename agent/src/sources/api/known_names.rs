//! The names of one kind's objects, which show what vanished between two lists.

use ahash::HashSet;
use kube::Resource;
use nodeweir_model::services::Name;

use super::convert::name;
use super::cursor::Event;

#[derive(Default)]
pub struct KnownNames {
    known: HashSet<Name>,
    /// The names that we knew before the current list began, and that it has not repeated yet.
    unconfirmed: HashSet<Name>,
}

impl KnownNames {
    pub fn is_empty(&self) -> bool {
        self.known.is_empty() && self.unconfirmed.is_empty()
    }

    /// `deliver` gets each object, and `None` for one that is gone.
    pub fn note<K: Resource>(&mut self, event: Event<K>, mut deliver: impl FnMut(Name, Option<K>)) {
        match event {
            Event::ListBegins => self.unconfirmed.extend(self.known.drain()),
            Event::InList(object) | Event::Applied(object) => {
                // Reuse the allocation of a known name, which subscribers hold too.
                let name = name(&object);
                let name = self.known.get(&name).cloned().or_else(|| self.unconfirmed.take(&name)).unwrap_or(name);
                self.known.insert(name.clone());
                deliver(name, Some(object));
            }
            Event::Deleted(object) => {
                let name = name(&object);
                self.known.remove(&name);
                deliver(name, None);
            }
            Event::ListEnds => {
                for name in std::mem::take(&mut self.unconfirmed) {
                    deliver(name, None);
                }
            }
            Event::Delayed | Event::Watching => {}
        }
    }
}
