//! The worker that says, for each address in a pool, whether this node stands in its election, and announces it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use nodeweir_model::bgp::Attributes;
use nodeweir_model::load_balancer::ServedAddresses;
use tokio::sync::watch;

use super::pools::KnownPools;
use super::stance;
use crate::options::Options;
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime};
use crate::sources::api::{Need, Node, load_balancers, queries};
use crate::sources::facts::{BgpRoute, BgpRoutes, Fact, Nomination, Nominations};
use crate::sources::{Readiness, Sources};

struct Nominator {
    pools: KnownPools,
    served: Arc<ServedAddresses>,
    node: Node,
    cluster: Option<u32>,
    cluster_need: watch::Sender<Need>,
    nominations: Fact<Arc<Nominations>>,
    bgp_routes: Fact<Arc<BgpRoutes>>,
}

pub fn start(pools: KnownPools, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<()> {
    let (worker, pending) = runtime.worker("load-balancer");
    let (cluster_need, need) = watch::channel(Need::NotYet);
    sources.follow(load_balancers::pools(), &worker, |this: &mut Nominator, name, pool| {
        this.pools.set(name, pool);
        Due::NOW
    });
    sources.follow(queries::own_node(&options.node_name), &worker, |this, _, node| {
        match node {
            Some(node) => this.node = node,
            None => this.node.leaving = true,
        }
        Due::NOW
    });
    let identity = queries::api_service("cluster-identity").once_needed(need).unawaited();
    sources.follow(identity, &worker, |this, _, service| {
        this.cluster = service.map(|service| service.cluster).or(this.cluster);
        Due::NOW
    });
    sources.follow_fact(&sources.facts.served_addresses, &worker, |this, served, _| {
        this.served = served;
        Due::NOW
    });
    pending.start(Nominator {
        pools,
        served: Arc::default(),
        node: Node { leaving: true, ..Node::default() },
        cluster: None,
        cluster_need,
        nominations: sources.facts.nominations.clone(),
        bgp_routes: sources.facts.bgp_routes.clone(),
    })
}

impl Reconciler for Nominator {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let pools = self.pools.lock();
        let mut nominations = Nominations::default();
        let mut routes = BgpRoutes::new();
        // Routes with the same attributes share them.
        let mut attributes = BTreeMap::new();
        for (&address, served) in self.served.iter() {
            // A pool that no controller has judged yet may overlap one in use, and must not take its addresses.
            let holders = pools.iter().filter(|(_, pool)| pool.in_force().contains(address));
            let Some((name, pool)) = holders.min_by_key(|(_, pool)| pool.accepted.is_none()) else { continue };
            if pool.floats {
                let stance = stance::in_election(&self.node, pool, served);
                nominations.addresses.insert(address, Nomination { services: served.services.clone(), stance });
            }
            if let Some(of_pool) = &pool.bgp {
                let attributes = stance::in_bgp(&self.node, pool, served).map(|preference| {
                    let new = || Arc::new(Attributes { preference, ..of_pool.clone() });
                    attributes.entry((name, preference)).or_insert_with(new).clone()
                });
                routes.insert(address, BgpRoute { services: served.services.clone(), attributes });
            }
        }
        self.bgp_routes.publish(routes.into(), Readiness::Ready);
        if !pools.is_empty() {
            self.cluster_need.send_if_modified(|need| std::mem::replace(need, Need::Begun) == Need::NotYet);
        }
        match self.cluster {
            Some(cluster) => nominations.cluster = cluster,
            None if nominations.addresses.is_empty() => {}
            None => return Ok(Progress::Waiting),
        }
        self.nominations.publish(nominations.into(), Readiness::Ready);
        Ok(Progress::DONE)
    }
}
