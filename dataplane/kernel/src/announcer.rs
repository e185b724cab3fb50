//! Says which open connections a change of netfilter's state concerns.

use std::sync::{Arc, OnceLock};

use nodeweir_model::Concern;

type Listener = dyn Fn(&[Concern]) + Send + Sync;

/// Whatever changes rules or deletes conntrack entries needs one. The default has no listener.
#[derive(Clone, Default)]
pub struct Announcer(Arc<OnceLock<Box<Listener>>>);

impl Announcer {
    /// Only the first listener counts.
    pub(crate) fn listen(&self, listener: impl Fn(&[Concern]) + Send + Sync + 'static) {
        self.0.get_or_init(|| Box::new(listener));
    }

    /// Call after the change, even if that has failed.
    pub fn announce(&self, concerns: &[Concern]) {
        if !concerns.is_empty()
            && let Some(listener) = self.0.get()
        {
            listener(concerns);
        }
    }
}
