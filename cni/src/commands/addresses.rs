//! Chooses a new pod's addresses.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nodeweir_link::Netlink;

use crate::Pool;
use crate::agent::{self, Shown, WhatIsShown};
use crate::error::Error;
use crate::protocol::Config;
use crate::store::{Pod, Store};

pub type Leases = Vec<(Pool, IpAddr)>;

/// The addresses that the API server shows, and to which policies therefore give some pod's rights.
#[derive(Default)]
struct Known {
    /// The pod had these in an earlier sandbox. If it gets them back, its status stays true.
    own: Vec<IpAddr>,
    of_others: HashSet<IpAddr>,
}

impl Known {
    fn ask(config: &Config, pod: &Pod) -> Result<Self, Error> {
        let question = WhatIsShown { shown_in: config.details.ranges.iter().map(|pool| pool.range()).collect() };
        let is_own = |shown: &Shown| {
            pod.namespace.as_ref() == Some(&shown.namespace)
                && pod.name.as_ref() == Some(&shown.name)
                && pod.uid.as_ref().is_none_or(|uid| *uid == shown.uid)
        };
        let shown: Vec<Shown> = agent::ask(&config.state_dir, &question)?;
        Ok(Self {
            own: shown.iter().filter(|it| is_own(it)).map(|it| it.address).collect(),
            of_others: shown.iter().filter(|it| !is_own(it)).map(|it| it.address).collect(),
        })
    }
}

/// Picks an address from each range, and returns with the store still locked.
pub fn choose(config: &Config, pod: &Pod, node: &mut Netlink) -> Result<(Store, Leases), Error> {
    let known = if config.details.network_policy { Known::ask(config, pod)? } else { Known::default() };
    // The links of a namespace that was just deleted take a moment to go.
    let mut pauses = [50, 200, 500].map(Duration::from_millis).into_iter();
    loop {
        let mut store = Store::open(&config.state_dir, node)?;
        // After a reboot, the earlier sandbox may still have its leases.
        if !known.own.is_empty() {
            store.reclaim(node)?;
        }
        let lease = |&pool| Ok((pool, free_address(&mut store, node, pool, &known)?));
        match (config.details.ranges.iter().map(lease).collect(), pauses.next()) {
            (Err(Error::Full(_)), Some(pause)) => {
                drop(store);
                std::thread::sleep(pause);
            }
            (leases, _) => return leases.map(|leases| (store, leases)),
        }
    }
}

fn free_address(store: &mut Store, node: &mut Netlink, pool: Pool, known: &Known) -> Result<IpAddr, Error> {
    // A host route without a lease belongs to the node, or to a pod of the plugin that was here before.
    let next = |store: &mut Store, node: &mut Netlink, of_others: &HashSet<IpAddr>| {
        store.next_free(pool, &known.own, |address| {
            Ok(of_others.contains(&address)
                || node.route_to(address, None)?.is_some_and(|route| route.destination == IpNet::from(address)))
        })
    };
    if let Some(address) = next(store, node, &known.of_others)? {
        return Ok(address);
    }
    store.reclaim(node)?;
    match next(store, node, &known.of_others)? {
        Some(address) => Ok(address),
        None if next(store, node, &HashSet::new())?.is_some() => Err(Error::StillShown(pool.range())),
        None => Err(Error::Full(pool.range())),
    }
}
