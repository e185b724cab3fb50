//! Tells other features which load balancer addresses the kernel's rules serve.

use std::sync::Arc;

use nodeweir_model::load_balancer::{Served, ServedAddresses};
use nodeweir_model::services::ServiceChanges;

use crate::sources::Readiness;
use crate::sources::facts::Fact;

pub struct ServedPublisher {
    served: Served,
    has_news: bool,
    fact: Fact<Arc<ServedAddresses>>,
}

impl ServedPublisher {
    pub fn new(fact: Fact<Arc<ServedAddresses>>) -> Self {
        Self { served: Served::default(), has_news: true, fact }
    }

    pub fn note(&mut self, changes: &ServiceChanges) {
        self.has_news |= self.served.update(&changes.routes);
    }

    /// Call once the kernel has all that was noted.
    pub fn publish(&mut self) {
        if std::mem::take(&mut self.has_news) {
            self.fact.publish(self.served.addresses().into(), Readiness::Ready);
        }
    }
}
