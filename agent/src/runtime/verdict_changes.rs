//! Tells whoever repeats netfilter's verdicts that those may have changed.

use super::scope::Scope;
use super::subscribers::Subscribers;

#[derive(Clone, Default)]
pub struct VerdictChanges(Subscribers<()>);

impl VerdictChanges {
    /// `listener` runs on the thread that made the change, before that change counts as done.
    pub fn subscribe(&self, scope: &Scope, listener: impl Fn() + Send + Sync + 'static) {
        self.0.add(scope, move |()| listener());
    }

    /// Call after deleting conntrack entries. Commits to nftables, ours and others', are announced already.
    pub fn announce(&self) {
        self.0.notify(());
    }
}
