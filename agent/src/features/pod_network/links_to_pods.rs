//! Tells other features by which links and routes the node reaches pods.
//!
//! It reads the kernel, and not the plan, so that it works while the API server is unreachable too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_link::{Change, MAIN_TABLE, Netlink, Route, pod_network};
use nodeweir_model::pod_network::{Encryption, tunnel, wireguard};
use nodeweir_model::{Family, POD_LINK_PREFIX, PerFamily};

use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime};
use crate::sources::facts::{Fact, LinksToPods, RoutedRanges};
use crate::sources::{Readiness, Sources};

/// Each sync lists all routes, and they change in bursts.
const DUE: Due = Due::Within(Duration::from_millis(20));

/// By the link: those of our routes that the last sync has found, and that no event has named since.
#[derive(Default)]
struct Witnesses(BTreeMap<u32, BTreeSet<IpNet>>);

impl Witnesses {
    fn of(routes: impl Iterator<Item = Route>) -> Self {
        let mut this = Self::default();
        for route in routes {
            if let Some(link) = route.target.link() {
                this.0.entry(link).or_default().insert(route.destination);
            }
        }
        this
    }

    /// Asks for a sync only if a link may have got its first route, or lost its last.
    fn note(&mut self, route: Route) -> Due {
        for destinations in self.0.values_mut() {
            destinations.remove(&route.destination);
        }
        let is_new = route.target.link().is_some_and(|link| !self.0.contains_key(&link));
        if is_new || self.0.values().any(BTreeSet::is_empty) { DUE } else { Due::Never }
    }
}

struct Observer {
    encryption: Encryption,
    netlink: Netlink,
    fact: Fact<LinksToPods>,
    witnesses: Witnesses,
}

pub fn start(encryption: Encryption, runtime: &Runtime, sources: &Sources) -> Result<()> {
    let (worker, pending) = runtime.worker("links-to-pods");
    sources.on_link_change(move |change| match change {
        Change::Link(link) if link.name.starts_with(POD_LINK_PREFIX) => {}
        Change::Link(_) | Change::Unknown => worker.tell(|_| DUE),
        &Change::Route(route) if (route.protocol, route.table) == (pod_network::ROUTE_PROTOCOL, MAIN_TABLE) => {
            worker.tell(move |this: &mut Observer| this.witnesses.note(route));
        }
        Change::Route(_) | Change::Address(_) => {}
    });
    let fact = sources.facts.links_to_pods.clone();
    pending.start(Observer { encryption, netlink: Netlink::open()?, fact, witnesses: Witnesses::default() })
}

impl Observer {
    fn index_of(&mut self, name: &str) -> Result<Option<u32>> {
        Ok(self.netlink.link(name)?.map(|link| link.index))
    }
}

impl Reconciler for Observer {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        self.witnesses = Witnesses::of(pod_network::our_routes(&mut self.netlink)?);
        let mut clear: BTreeSet<u32> = self.witnesses.0.keys().copied().collect();
        if let Some(encrypted) = self.index_of(wireguard::LINK)? {
            clear.remove(&encrypted);
        }
        let mut tunnels = PerFamily::default();
        for family in Family::ALL {
            tunnels[family] = self.index_of(&tunnel::name(family))?;
        }
        let awaits_encryption = self.encryption != Encryption::None && !clear.is_empty();
        self.fact.publish(LinksToPods { clear, tunnels, awaits_encryption }, Readiness::Ready);
        Ok(Progress::DONE)
    }
}

pub fn routed_ranges(family: Family) -> Result<RoutedRanges> {
    let mut ranges = RoutedRanges::default();
    for route in pod_network::our_routes(&mut Netlink::open()?)?.filter(|route| family.has(route.destination.addr())) {
        match route.target.link() {
            Some(link) => ranges.remote.push((route.destination, link)),
            None => _ = ranges.own.get_or_insert(route.destination),
        }
    }
    Ok(ranges)
}

#[test]
fn only_a_links_first_route_and_its_last_need_a_sync() {
    let route = |number: u8, link: u32| {
        Route::new(IpNet::new_assert([10, 244, number, 0].into(), 24), nodeweir_link::Target::Link(link))
    };
    let found = || Witnesses::of([route(1, 7), route(2, 7), route(3, 8)].into_iter());
    let mut witnesses = found();
    assert_eq!([route(4, 7), route(1, 7), route(2, 7)].map(|it| witnesses.note(it)), [Due::Never, Due::Never, DUE]);
    assert_eq!(found().note(route(4, 9)), DUE);
    // The event of a route that replaces another does not name the old link.
    assert_eq!(found().note(route(3, 7)), DUE);
}
