//! Tells other features which load balancer addresses the kernel's rules serve.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nodeweir_model::load_balancer::{Fitness, Served, ServedAddresses};
use nodeweir_model::services::ServiceChanges;

use crate::sources::{Facts, Readiness};

/// The time that routers get to act on a withdrawal. It is fixed, so that no router can delay a Service's change.
const NOTICE: Duration = Duration::from_millis(80);

pub struct ServedPublisher {
    served: Served,
    /// What the kernel is about to serve, if that is news.
    next: Option<Arc<ServedAddresses>>,
    facts: Facts,
}

impl ServedPublisher {
    pub fn new(facts: Facts) -> Self {
        Self { served: Served::default(), next: Some(Arc::default()), facts }
    }

    /// Call before the kernel gets the changes. If routers send it traffic that it will no longer serve, this waits.
    pub fn give_notice(&mut self, changes: &ServiceChanges) {
        if self.served.update(&changes.routes) {
            self.next = Some(self.served.addresses().into());
        }
        let Some((next, announced)) = self.next.as_ref().zip(self.facts.announced_addresses.get()) else { return };
        let is_lost = |address: &IpAddr| next.get(address).is_none_or(|served| served.fitness == Fitness::Unfit);
        let lost = BTreeSet::from_iter(announced.iter().copied().filter(is_lost));
        if lost.is_empty() {
            return;
        }
        // Before our first write it is empty, and must not turn ready.
        if let Some(mut meanwhile) = self.facts.served_addresses.get().filter(|served| !served.is_empty()) {
            for address in &lost {
                Arc::make_mut(&mut meanwhile).entry(*address).and_modify(|served| served.fitness = Fitness::Unfit);
            }
            self.facts.served_addresses.publish(meanwhile, Readiness::Ready);
        }
        self.facts.lost_addresses.publish(lost.into(), Readiness::Ready);
        std::thread::sleep(NOTICE);
    }

    /// Call once the kernel has all changes.
    pub fn publish(&mut self) {
        if let Some(next) = self.next.take() {
            self.facts.served_addresses.publish(next, Readiness::Ready);
        }
    }
}
