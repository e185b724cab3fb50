//! The agent's one copy of the objects of a kind. Followers share the objects, and hear only of real changes.

use std::sync::{Arc, Mutex};

use ahash::HashMap;
use nodeweir_model::services::Name;
use tokio::sync::watch;

use super::api::{Object, Query, Update};
use super::watches::Watches;
use crate::runtime::threads::lock;
use crate::runtime::{Inputs, Scope, Subscribers};

#[derive(Clone)]
pub struct ObjectChange<T> {
    pub name: Name,
    pub old: Option<T>,
    pub new: Option<T>,
}

#[derive(Clone)]
pub(super) enum DirectoryEvent<T> {
    Changed(ObjectChange<T>),
    State(Inputs),
}

/// `T` must be cheap to clone. The directory is empty, and watches nothing, until its first follower is launched.
#[derive(Clone)]
pub struct Directory<T> {
    /// The name of its watch.
    pub(super) source: &'static str,
    objects: Arc<Mutex<HashMap<Name, T>>>,
    /// `None` while nobody follows the directory.
    state: watch::Sender<Option<Inputs>>,
    followers: Subscribers<DirectoryEvent<T>>,
    begin_watch: Arc<Mutex<Option<BeginWatch<T>>>>,
}

type BeginWatch<T> = Box<dyn FnOnce(Directory<T>) + Send>;

impl<T: Clone + PartialEq + Send + Sync + 'static> Directory<T> {
    /// The watch lasts as long as `scope`.
    pub(super) fn new<K: Object>(query: Query<K, T>, watches: &Watches, scope: &Scope) -> Self {
        let watches = watches.clone();
        let scope = scope.clone();
        Self::fed_by(query.name, move |this| watches.subscribe(&scope, query, move |update| this.apply(update)))
    }

    /// `begin` starts whatever calls [`apply`](Self::apply).
    pub(super) fn fed_by(source: &'static str, begin: impl FnOnce(Self) + Send + 'static) -> Self {
        let begin_watch: BeginWatch<T> = Box::new(move |this| {
            this.state.send_replace(Some(Inputs::Incomplete));
            begin(this);
        });
        Self {
            source,
            objects: Arc::default(),
            state: watch::Sender::default(),
            followers: Subscribers::default(),
            begin_watch: Arc::new(Mutex::new(Some(begin_watch))),
        }
    }

    pub(super) fn apply(&self, update: Update<T>) {
        // Held while the followers are told, so that a new one misses nothing and hears nothing twice.
        let mut objects = lock(&self.objects);
        match update {
            Update::Set(name, new) if objects.get(&name) == new.as_ref() => {}
            Update::Set(name, new) => {
                let old = match new.clone() {
                    Some(new) => objects.insert(name.clone(), new),
                    None => objects.remove(&name),
                };
                self.followers.notify(DirectoryEvent::Changed(ObjectChange { name, old, new }));
            }
            Update::State(state) => {
                self.state.send_replace(Some(state));
                self.followers.notify(DirectoryEvent::State(state));
            }
        }
    }

    /// `follower` first gets all that the directory has. It must neither block nor read the directory.
    pub(super) fn follow(&self, scope: &Scope, follower: impl Fn(DirectoryEvent<T>) + Send + Sync + 'static) {
        let objects = lock(&self.objects);
        for (name, object) in objects.iter() {
            let change = ObjectChange { name: name.clone(), old: None, new: Some(object.clone()) };
            follower(DirectoryEvent::Changed(change));
        }
        follower(DirectoryEvent::State(self.state.borrow().unwrap_or(Inputs::Incomplete)));
        self.followers.add(scope, follower);
        drop(objects);

        let this = self.clone();
        scope.on_launch(move || {
            let begin_watch = lock(&this.begin_watch).take();
            if let Some(begin_watch) = begin_watch {
                begin_watch(this);
            }
        });
    }

    /// As [`follow`](Self::follow), for an index of the objects. Call it first. It does not begin the watch.
    pub(super) fn index(&self, scope: &Scope, update: impl Fn(ObjectChange<T>) + Send + Sync + 'static) {
        self.followers.add(scope, move |event| {
            if let DirectoryEvent::Changed(change) = event {
                update(change);
            }
        });
    }

    pub(super) fn is_followed(&self) -> bool {
        self.state.borrow().is_some()
    }

    /// Ends at once if nobody follows the directory.
    pub(super) async fn wait_for_list(&self) {
        let _ = self.state.subscribe().wait_for(|state| *state != Some(Inputs::Incomplete)).await;
    }

    /// The watch waits for `read`, so keep it short.
    pub(super) fn read<U>(&self, read: impl FnOnce(&HashMap<Name, T>) -> U) -> U {
        read(&lock(&self.objects))
    }
}

#[test]
fn a_late_follower_catches_up_and_nobody_hears_of_an_unchanged_object() {
    let scope = Scope::launched();
    let query = Query::<super::api::objects::Node, u8>::new("nodes", |_, _| None);
    let directory = Directory::new(query, &Watches::default(), &scope);
    let follow = || {
        let (sender, events) = std::sync::mpsc::channel();
        directory.follow(&scope, move |event| {
            let text = match event {
                DirectoryEvent::Changed(ObjectChange { name, old, new }) => format!("{name} {old:?} {new:?}"),
                DirectoryEvent::State(state) => format!("{state:?}"),
            };
            sender.send(text).unwrap();
        });
        events
    };
    let set = |value| directory.apply(Update::Set(Name::new("n", "a"), value));

    let early = follow();
    set(Some(1));
    set(Some(1));
    directory.apply(Update::State(Inputs::Current));
    let late = follow();
    set(None);
    let caught_up = ["n/a None Some(1)", "Current", "n/a Some(1) None"];
    assert_eq!(Vec::from_iter(early.try_iter()), [&["Incomplete"][..], &caught_up].concat());
    assert_eq!(Vec::from_iter(late.try_iter()), caught_up);
}
