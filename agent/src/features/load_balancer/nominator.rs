//! Decides, for each address in a pool, whether this node stands in its election. It needs to know no other node.

use std::sync::Arc;

use anyhow::Result;
use nodeweir_model::Digest;
use nodeweir_model::floating::Willingness;
use nodeweir_model::load_balancer::{Fitness, Pool, ServedAddresses};
use tokio::sync::watch;

use super::pools::KnownPools;
use crate::options::Options;
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime};
use crate::sources::api::{Need, Node, Query, load_balancers, objects, queries};
use crate::sources::facts::{Fact, Nomination, Nominations, Stance};
use crate::sources::{Readiness, Sources};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

struct Nominator {
    pools: KnownPools,
    served: Arc<ServedAddresses>,
    node: Node,
    cluster: Option<u32>,
    cluster_need: watch::Sender<Need>,
    nominations: Fact<Arc<Nominations>>,
}

/// Tells this cluster's agents from those of another on the same link.
fn cluster_identity() -> Query<objects::Service, u32> {
    Query::new("cluster-identity", |service: objects::Service, _| Some(Digest::of(&service.metadata.uid?).short()))
        .named("kubernetes")
        .namespace(Some("default"))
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
    sources.follow(cluster_identity().once_needed(need).unawaited(), &worker, |this, _, cluster| {
        this.cluster = cluster.or(this.cluster);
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
    })
}

impl Reconciler for Nominator {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let pools = self.pools.lock();
        let mut nominations = Nominations::default();
        for (&address, served) in self.served.iter() {
            if let Some(pool) = pools.values().find(|pool| pool.is_announced && pool.in_force().contains(address)) {
                let stance = stance(&self.node, pool, served.fitness);
                nominations.addresses.insert(address, Nomination { services: served.services.clone(), stance });
            }
        }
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

fn stance(node: &Node, pool: &Pool, fitness: Fitness) -> Stance {
    let has_label = |wanted| node.labels.pairs().any(|(key, _)| key == wanted);
    if !pool.nodes.matches(&node.labels) {
        return Stance::Abstains("the AddressPool's nodeSelector does not select it");
    }
    Stance::Stands(match fitness {
        Fitness::Unfit => return Stance::Abstains("the policy is Local, and it has no endpoint"),
        Fitness::Fading => Willingness::Leaving,
        Fitness::Fit if node.leaving || node.is_cordoned => Willingness::Leaving,
        Fitness::Fit if !has_label(EXCLUDED) => Willingness::Preferred,
        // kubeadm gives every control plane the label, so there it is no operator's wish to move traffic away.
        Fitness::Fit if has_label(CONTROL_PLANE) => Willingness::Fallback,
        Fitness::Fit => Willingness::Leaving,
    })
}
