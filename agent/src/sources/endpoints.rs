//! The directory of Services' endpoints.

use super::api::{TimedSlice, queries};
use super::directory::{Directory, ObjectChange};
use super::facts::Facts;
use super::watches::Watches;
use crate::options::Options;
use crate::runtime::Scope;

pub type SliceChange = ObjectChange<TimedSlice>;

/// It has the EndpointSlices of all Services if this agent proxies them, and else only those of the cluster DNS.
#[derive(Clone)]
pub struct Endpoints(pub(super) Directory<TimedSlice>);

impl Endpoints {
    pub(super) fn new(options: &Options, facts: &Facts, watches: &Watches, scope: &Scope) -> Self {
        let query = match facts.service_proxy.get() {
            Some(_) => queries::slices(&options.node_name),
            None => queries::cluster_dns_slices(&options.flags.cluster_dns.service, &options.node_name),
        };
        Self(Directory::new(query, watches, scope))
    }
}
