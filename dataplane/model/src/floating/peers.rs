//! The other agents that have been heard on the link.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::timing::SILENCE;
use crate::Mac;

#[derive(Default)]
pub(super) struct Peers(BTreeMap<Mac, Peer>);

struct Peer {
    name: Arc<str>,
    /// `None` once it has fallen silent.
    heard: Option<Duration>,
}

impl Peers {
    pub fn note(&mut self, now: Duration, mac: Mac, name: Arc<str>) {
        self.0.insert(mac, Peer { name, heard: Some(now) });
    }

    /// Returns those that have fallen silent since the last call.
    pub fn expire(&mut self, now: Duration) -> Vec<Mac> {
        let expire = |(&mac, peer): (&Mac, &mut Peer)| peer.heard.take_if(|heard| now >= *heard + SILENCE).map(|_| mac);
        self.0.iter_mut().filter_map(expire).collect()
    }

    /// Forgets the silent ones, except those whose names are still needed.
    pub fn retain(&mut self, is_needed: impl Fn(Mac) -> bool) {
        self.0.retain(|&mac, peer| peer.heard.is_some() || is_needed(mac));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn is_alive(&self, mac: Mac) -> bool {
        self.0.get(&mac).is_some_and(|peer| peer.heard.is_some())
    }

    /// Its MAC, if we know it only from another's word.
    pub fn name(&self, mac: Mac) -> Arc<str> {
        self.0.get(&mac).map_or_else(|| mac.to_string().into(), |peer| peer.name.clone())
    }
}
