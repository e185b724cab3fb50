//! Tells whoever repeats netfilter's verdicts that those may have changed.

use std::sync::{Arc, Mutex};

use super::threads::lock;

type Listener = Box<dyn Fn() + Send>;

#[derive(Clone, Default)]
pub struct Verdicts(Arc<Mutex<Vec<Listener>>>);

impl Verdicts {
    /// `listener` runs on the thread that made the change, before that change counts as done.
    pub fn on_change(&self, listener: impl Fn() + Send + 'static) {
        lock(&self.0).push(Box::new(listener));
    }

    /// Call after deleting conntrack entries. Commits to nftables, ours and others', are announced already.
    pub fn changed(&self) {
        lock(&self.0).iter().for_each(|listener| listener());
    }
}
