//! Makes one view of the pods from several watches, which overlap and lag by different amounts.

use std::sync::Arc;

use ahash::HashMap;
use nodeweir_model::directory::Pod;
use nodeweir_model::services::Name;

use crate::sources::api::Update;
use crate::sources::api::queries::Versioned;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WatchId(u32);

#[derive(Default)]
pub struct Merger {
    pods: HashMap<Name, Entry>,
    watches: u32,
}

struct Entry {
    /// Of the version that the view has, and the watch that brought it.
    version: u64,
    supplier: WatchId,
    /// The watches that have the pod. It stays in the view until the last one loses it.
    holders: Vec<WatchId>,
}

impl Merger {
    pub fn new_watch(&mut self) -> WatchId {
        self.watches += 1;
        WatchId(self.watches)
    }

    /// `apply` gets the view's change, if there is one.
    pub fn set(
        &mut self,
        watch: WatchId,
        name: Name,
        pod: Option<Versioned<Arc<Pod>>>,
        apply: impl FnOnce(Update<Arc<Pod>>),
    ) {
        let Some(Versioned { version, object }) = pod else {
            if self.pods.get_mut(&name).is_some_and(|entry| entry.is_lost_with(watch)) {
                self.pods.remove(&name);
                apply(Update::Set(name, None));
            }
            return;
        };
        let new = || Entry { version, supplier: watch, holders: vec![watch] };
        let entry = self.pods.entry(name.clone()).or_insert_with(new);
        if !entry.holders.contains(&watch) {
            entry.holders.push(watch);
        }
        // One watch is always in order, even when a restore of etcd has turned the versions back.
        if version >= entry.version || entry.supplier == watch || !entry.holders.contains(&entry.supplier) {
            entry.version = version;
            entry.supplier = watch;
            apply(Update::Set(name, Some(object)));
        }
    }

    pub fn end_watch(&mut self, watch: WatchId, mut apply: impl FnMut(Update<Arc<Pod>>)) {
        for (name, _) in self.pods.extract_if(|_, entry| entry.is_lost_with(watch)) {
            apply(Update::Set(name, None));
        }
        self.pods.shrink_to(2 * self.pods.len());
    }
}

impl Entry {
    /// Takes the watch from the holders, and returns whether none is left.
    fn is_lost_with(&mut self, watch: WatchId) -> bool {
        self.holders.retain(|holder| *holder != watch);
        self.holders.is_empty()
    }
}

#[test]
fn a_lagging_watch_turns_nothing_back_and_a_pod_goes_with_its_last_watch() {
    let mut merger = Merger::default();
    let [quick, slow] = [merger.new_watch(), merger.new_watch()];
    let mut view = Vec::new();
    let mut note = |update: Update<Arc<Pod>>| {
        if let Update::Set(_, pod) = update {
            view.push(pod.map(|pod| pod.created));
        }
    };
    let name = Name::new("n", "a");
    let pod =
        |version: u64| Some(Versioned { version, object: Pod { created: version as i64, ..Pod::default() }.into() });
    for (watch, pod) in [(quick, pod(5)), (slow, pod(4)), (slow, pod(6)), (slow, pod(2)), (slow, None)] {
        merger.set(watch, name.clone(), pod, &mut note);
    }
    merger.end_watch(slow, &mut note);
    merger.end_watch(quick, &mut note);
    assert_eq!(view, [Some(5), Some(6), Some(2), None]);
}
