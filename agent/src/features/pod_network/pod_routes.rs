//! Restores the route to a local pod if another program deletes or changes it. The CNI plugin creates the route.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_link::{Address, Change, Netlink, Route, Target};
use nodeweir_model::Family;
use tracing::warn;

use crate::runtime::resync::Resync;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime};
use crate::sources::Sources;
use crate::sources::local_pods::Reading;

/// By then an ADD or a DEL has usually finished.
const DUE: Due = Due::Within(Duration::from_millis(250));

struct PodRoutes {
    netlink: Netlink,
    resync: Resync,
    /// Each pod's addresses, with the index of its link.
    pods: BTreeSet<(IpAddr, u32)>,
    /// Those whose route or link has changed since the last sync.
    suspects: BTreeSet<(IpAddr, u32)>,
}

pub fn start(runtime: &Runtime, sources: &Sources) -> Result<()> {
    let (worker, pending) = runtime.worker("pod-routes");
    sources.follow_local_pods(&worker, PodRoutes::set_local_pods);
    sources.on_link_change(move |change| match change {
        &Change::Route(Route { destination, .. }) if destination.prefix_len() == destination.max_prefix_len() => {
            worker.tell(move |this| this.suspect(&[destination.addr()]));
        }
        Change::Link(link) => {
            let addresses = nodeweir_cni::aliased_addresses(link);
            worker.tell(move |this| this.suspect(&addresses));
        }
        // A link that loses its last IPv4 address loses its routes without an event.
        &Change::Address(Address { link, net: IpNet::V4(_) }) => worker.tell(move |this| {
            let addresses = Vec::from_iter(this.pods.iter().filter(|(_, its)| *its == link).map(|(ip, _)| *ip));
            this.suspect(&addresses)
        }),
        Change::Route(_) | Change::Address(_) => {}
        Change::Unknown => worker.tell(|this| {
            this.resync.request();
            DUE
        }),
    });
    pending.start(PodRoutes {
        netlink: Netlink::open()?,
        resync: Resync::every(runtime.sync_period),
        pods: BTreeSet::new(),
        suspects: BTreeSet::new(),
    })
}

impl PodRoutes {
    fn set_local_pods(&mut self, reading: Reading) -> Due {
        // While the store cannot be read, keep repairing the routes of the pods in the last snapshot.
        let Ok(snapshot) = reading else { return Due::Never };
        let pods = snapshot.addresses_with_links();
        self.suspects.extend(pods.difference(&self.pods));
        self.pods = pods;
        DUE
    }

    fn suspect(&mut self, addresses: &[IpAddr]) -> Due {
        for &ip in addresses {
            self.suspects.extend(self.pods.range((ip, 0)..=(ip, u32::MAX)));
        }
        if self.suspects.is_empty() { Due::Never } else { DUE }
    }

    fn may_lack_route(&mut self, address: IpAddr, link: u32) -> Result<bool> {
        let route = self.netlink.route_to(address, None)?;
        let has_route = route.is_some_and(|it| it.destination == address.into() && it.target.link() == Some(link));
        Ok(!has_route && self.netlink.link_at(link)?.is_some_and(|it| it.up))
    }

    /// Returns the problems.
    fn repair_all(&mut self) -> Result<Vec<String>> {
        // Skip links whose ADD is in progress, since ADD fails if its route exists. ADD adds the gateway address after
        // the route, so we skip links without that address, and read addresses before routes.
        let gateways =
            self.netlink.addresses()?.into_iter().filter(|it| it.net.prefix_len() == it.net.max_prefix_len());
        let connected: HashSet<_> = gateways.map(|it| (it.link, Family::of(it.net.addr()))).collect();
        let present: HashSet<_> = self.netlink.routes()?.iter().map(|it| (it.destination, it.target.link())).collect();
        let mut problems = Vec::new();
        for &(address, link) in self.pods.iter().filter(|&&(ip, link)| connected.contains(&(link, Family::of(ip)))) {
            if present.contains(&(address.into(), Some(link))) || !self.netlink.link_at(link)?.is_some_and(|it| it.up) {
                continue;
            }
            match self.netlink.replace_route(Route::new(address, Target::Link(link))) {
                Ok(()) => warn!(%address, "another program removed the route to a pod; put it back"),
                Err(error) if error.is_missing() => {}
                Err(error) => problems.push(error.to_string()),
            }
        }
        Ok(problems)
    }
}

impl Reconciler for PodRoutes {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        for (address, link) in std::mem::take(&mut self.suspects) {
            if !self.resync.is_due() && self.may_lack_route(address, link).unwrap_or(true) {
                self.resync.request();
            }
        }
        if !self.resync.is_due() {
            return Ok(Progress::DONE);
        }
        let problems = self.repair_all()?;
        if problems.is_empty() {
            self.resync.note_done();
        } else {
            self.resync.request();
        }
        Ok(Progress::Done(problems))
    }

    fn pace(&self) -> Pace {
        self.resync.pace()
    }
}
