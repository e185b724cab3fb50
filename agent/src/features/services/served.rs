//! Tells other features which load balancer addresses the kernel's rules serve.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nodeweir_model::load_balancer::{Fitness, Served, ServedAddresses};
use nodeweir_model::services::ServiceChanges;

use crate::sources::facts::Fact;
use crate::sources::{Facts, Readiness};

/// The time that routers get to act on a withdrawal. It is fixed, so that no router can delay a Service's change.
const NOTICE: Duration = Duration::from_millis(80);

pub struct ServedPublisher {
    served: Served,
    /// What the kernel is about to serve, if that is news.
    next: Option<Arc<ServedAddresses>>,
    fact: Fact<Arc<ServedAddresses>>,
    announced: Fact<Arc<BTreeSet<IpAddr>>>,
}

impl ServedPublisher {
    pub fn new(facts: &Facts) -> Self {
        let fact = facts.served_addresses.clone();
        Self {
            served: Served::default(),
            next: Some(Arc::default()),
            fact,
            announced: facts.announced_addresses.clone(),
        }
    }

    /// Call before the kernel gets the changes. If routers send it traffic that it will no longer serve, this waits.
    pub fn give_notice(&mut self, changes: &ServiceChanges) {
        if !self.served.update(&changes.routes) {
            return;
        }
        let next = self.next.insert(self.served.addresses().into());
        let (Some(announced), Some(mut meanwhile)) = (self.announced.get(), self.fact.get()) else { return };
        let serves = |all: &ServedAddresses, address| all.get(address).is_some_and(|it| it.fitness != Fitness::Unfit);
        let lost = Vec::from_iter(announced.iter().filter(|it| serves(&meanwhile, it) && !serves(next, it)));
        if lost.is_empty() {
            return;
        }
        for address in lost {
            Arc::make_mut(&mut meanwhile).entry(*address).and_modify(|served| served.fitness = Fitness::Unfit);
        }
        self.fact.publish(meanwhile, Readiness::Ready);
        std::thread::sleep(NOTICE);
    }

    /// Call once the kernel has all changes.
    pub fn publish(&mut self) {
        if let Some(next) = self.next.take() {
            self.fact.publish(next, Readiness::Ready);
        }
    }
}
