//! The names of one kind's objects, which show what vanished between two lists.

use std::collections::HashSet;

use kube::Resource;
use nodeweir_model::services::Name;

use super::cursor::Event;

#[derive(Clone, Debug)]
pub enum Update<T> {
    /// `None` if the object is gone, or is none of our business.
    Set(Name, Option<T>),
    /// Every object has been delivered at least once.
    Listed,
}

#[derive(Default)]
pub struct Roster {
    known: HashSet<Name>,
    /// Known before the list in progress, and not in it so far.
    unconfirmed: HashSet<Name>,
}

impl Roster {
    pub fn note<K: Resource>(&mut self, event: Event<K>, mut deliver: impl FnMut(Update<K>)) {
        match event {
            Event::ListBegins => self.unconfirmed.extend(self.known.drain()),
            Event::InList(object) | Event::Applied(object) => {
                // All who hold the name share one copy.
                let name = name(&object);
                let name = self.known.get(&name).cloned().or_else(|| self.unconfirmed.take(&name)).unwrap_or(name);
                self.known.insert(name.clone());
                deliver(Update::Set(name, Some(object)));
            }
            Event::Deleted(object) => {
                self.known.remove(&name(&object));
                deliver(Update::Set(name(&object), None));
            }
            Event::ListEnds => {
                std::mem::take(&mut self.unconfirmed).into_iter().for_each(|name| deliver(Update::Set(name, None)));
                deliver(Update::Listed);
            }
            Event::Bookmark => {}
        }
    }
}

fn name(object: &impl Resource) -> Name {
    let metadata = object.meta();
    Name::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
}
