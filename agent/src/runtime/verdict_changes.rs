//! Tells whoever repeats netfilter's verdicts for which flows those may have changed.

use nodeweir_model::Concern;

use super::scope::Scope;
use super::subscribers::Subscribers;

#[derive(Clone, Default)]
pub struct VerdictChanges(Subscribers<Vec<Concern>>);

impl VerdictChanges {
    /// `listener` runs on the thread that made the change, before that change counts as done.
    pub fn subscribe(&self, scope: &Scope, listener: impl Fn(&[Concern]) + Send + Sync + 'static) {
        self.0.add(scope, move |concerns| listener(&concerns));
    }

    /// Commits to nftables, and our own changes of conntrack and legacy iptables, are announced already.
    pub fn announce(&self, concerns: &[Concern]) {
        self.0.notify(concerns.to_vec());
    }
}
