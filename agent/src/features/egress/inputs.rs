//! Brings the API server's objects, the local pods and other features' facts to the keeper.

use nodeweir_link::Change;
use nodeweir_model::{IPV6_LINK_LOCAL, POD_LINK_PREFIX};
use tokio::sync::watch;

use super::api;
use super::keeper::Keeper;
use crate::runtime::{Due, Worker};
use crate::sources::api::{Need, queries};
use crate::sources::pods::PodChange;
use crate::sources::{Readiness, Sources};

/// `need` begins with the cluster's first object.
pub fn follow(node_name: &str, need: watch::Receiver<Need>, sources: &Sources, keeper: &Worker<Keeper>) {
    sources.follow(api::query(), keeper, |this: &mut Keeper, name, object| {
        match object {
            Some(object) => this.objects.insert(name, object),
            None => this.objects.remove(&name),
        };
        this.outdated.cluster = true;
        Due::NOW
    });
    sources.follow(queries::own_node(node_name), keeper, |this, _, node| {
        match node {
            Some(node) => this.own.object = node,
            None => this.own.object.leaving = true,
        }
        this.due(Due::NOW)
    });
    sources.follow_nodes(keeper, |this: &mut Keeper, change| {
        let matters = change.affects(|node| &node.peer.pod_ranges) || change.affects(|node| &node.addresses);
        this.outdated.cluster |= matters;
        this.due(Due::soon_if(matters))
    });
    let api_service = queries::api_service("api-service").once_needed(need).unawaited();
    sources.follow(api_service, keeper, |this, _, service| {
        this.api_service = service.or(this.api_service.take());
        this.outdated.cluster = true;
        Due::NOW
    });
    follow_pods(sources, keeper);
    sources.follow_fact(&sources.facts.pod_network, keeper, |this, _, readiness| {
        this.has_reached_api = readiness != Readiness::Pending;
        Due::Never
    });
    sources.follow_fact(&sources.facts.answered_addresses, keeper, |this, answered, _| {
        this.own.answered = answered;
        this.due(Due::NOW)
    });
    sources.follow_fact(&sources.facts.reaches_router, keeper, |this, reaches_router, _| {
        this.own.reaches_router = reaches_router;
        this.due(Due::NOW)
    });
    let told = keeper.clone();
    sources.on_link_change(move |change| {
        let change = change.clone();
        told.tell(move |this| note_link_change(this, &change));
    });
}

fn follow_pods(sources: &Sources, keeper: &Worker<Keeper>) {
    sources.follow_local_pods(keeper, |this, reading| {
        // The registry reports its own failure, and the last leases stay in force.
        if let Ok(leases) = reading {
            this.sightings.leases = leases;
            this.has_leases = true;
        }
        this.note_pod_change()
    });
    sources.follow_pods(keeper, |this, PodChange { name, new, .. }| {
        let old = match new.filter(|pod| pod.is_local) {
            Some(pod) => this.sightings.pods.insert(name.clone(), pod),
            None => this.sightings.pods.remove(&name),
        };
        if old.as_ref() == this.sightings.pods.get(&name) { Due::Never } else { this.note_pod_change() }
    });
    sources.follow(queries::namespaces(), keeper, |this: &mut Keeper, name, namespace| {
        match namespace {
            Some(namespace) => this.sightings.namespaces.insert(name.name().into(), namespace.labels),
            None => this.sightings.namespaces.remove(name.name()),
        };
        this.note_pod_change()
    });
}

/// It ignores what every pod's start causes.
fn note_link_change(keeper: &mut Keeper, change: &Change) -> Due {
    let is_outside = |link| keeper.own.topology.outside_links.contains(&link);
    let matters = match change {
        Change::Link(link) => !link.name.starts_with(POD_LINK_PREFIX),
        Change::Address(address) if IPV6_LINK_LOCAL.contains(&address.net) => false,
        Change::Address(address) => is_outside(address.link) || keeper.has_address(address.net.addr()),
        Change::Route(route) => !route.is_ours() && route.target.link().is_some_and(is_outside),
        Change::Unknown => {
            keeper.writer.backstop.doubt();
            true
        }
    };
    keeper.outdated.links |= matters;
    keeper.due(Due::soon_if(matters))
}
