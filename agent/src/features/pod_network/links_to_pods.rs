//! Tells other features by which links and routes the node reaches pods.
//!
//! It reads the kernel, and not the plan, so that it works while the API server is unreachable too.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use nodeweir_link::{Change, Netlink, pod_network};
use nodeweir_model::pod_network::{Encryption, tunnel, wireguard};
use nodeweir_model::{Family, POD_LINK_PREFIX, PerFamily};

use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime};
use crate::sources::facts::{Fact, LinksToPods, RoutedRanges};
use crate::sources::{Readiness, Sources};

/// Each sync lists all routes, and they change in bursts.
const DUE: Due = Due::Within(Duration::from_millis(20));

struct Observer {
    encryption: Encryption,
    netlink: Netlink,
    fact: Fact<LinksToPods>,
}

pub fn start(encryption: Encryption, runtime: &Runtime, sources: &Sources) -> Result<()> {
    let (worker, pending) = runtime.worker("links-to-pods");
    sources.on_link_change(move |change| {
        let matters = match change {
            Change::Link(link) => !link.name.starts_with(POD_LINK_PREFIX),
            Change::Route(route) => route.protocol == pod_network::ROUTE_PROTOCOL,
            Change::Address(_) => false,
            Change::Unknown => true,
        };
        if matters {
            worker.tell(|_| DUE);
        }
    });
    pending.start(Observer { encryption, netlink: Netlink::open()?, fact: sources.facts.links_to_pods.clone() })
}

impl Observer {
    fn index_of(&mut self, name: &str) -> Result<Option<u32>> {
        Ok(self.netlink.link(name)?.map(|link| link.index))
    }
}

impl Reconciler for Observer {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let routes = pod_network::our_routes(&mut self.netlink)?;
        let mut clear: BTreeSet<u32> = routes.filter_map(|route| route.target.link()).collect();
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
