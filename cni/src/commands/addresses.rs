//! Chooses a new pod's addresses.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nodeweir_link::Netlink;

use crate::Pool;
use crate::agent::{self, ShownAddress, ShownAddressesQuery};
use crate::error::Error;
use crate::protocol::Config;
use crate::store::{Pod, Store};

pub type Leases = Vec<(Pool, IpAddr)>;

/// The addresses in pods' statuses. Policies give whoever uses one the rights of that pod.
#[derive(Default)]
struct ShownAddresses {
    /// The pod had these in an earlier sandbox. If it gets them back, its status stays true.
    own: Vec<IpAddr>,
    of_others: HashSet<IpAddr>,
}

impl ShownAddresses {
    fn ask(config: &Config, pod: &Pod) -> Result<Self, Error> {
        let question =
            ShownAddressesQuery { shown_in: config.details.ranges.iter().map(|pool| pool.range()).collect() };
        let is_own = |shown: &ShownAddress| {
            pod.namespace.as_ref() == Some(&shown.namespace)
                && pod.name.as_ref() == Some(&shown.name)
                && pod.uid.as_ref().is_none_or(|uid| *uid == shown.uid)
        };
        let shown: Vec<ShownAddress> = agent::ask(&config.state_dir, &question)?;
        Ok(Self {
            own: shown.iter().filter(|it| is_own(it)).map(|it| it.address).collect(),
            of_others: shown.iter().filter(|it| !is_own(it)).map(|it| it.address).collect(),
        })
    }
}

/// Picks an address from each range, and returns with the store still locked.
pub fn choose(config: &Config, pod: &Pod, node: &mut Netlink) -> Result<(Store, Leases), Error> {
    let shown =
        if config.details.network_policy { ShownAddresses::ask(config, pod)? } else { ShownAddresses::default() };
    // The links of a namespace that was just deleted take a moment to go.
    let mut pauses = [50, 200, 500].map(Duration::from_millis).into_iter();
    loop {
        let mut store = Store::open(&config.state_dir, node)?;
        // After a reboot, the earlier sandbox may still have its leases.
        if !shown.own.is_empty() {
            store.reclaim(node)?;
        }
        let lease = |&pool| Ok((pool, free_address(&mut store, node, pool, &shown)?));
        let leases: Result<Leases, Error> = config.details.ranges.iter().map(lease).collect();
        if matches!(leases, Err(Error::Full(_)))
            && let Some(pause) = pauses.next()
        {
            drop(store);
            std::thread::sleep(pause);
            continue;
        }
        return Ok((store, leases?));
    }
}

fn free_address(store: &mut Store, node: &mut Netlink, pool: Pool, shown: &ShownAddresses) -> Result<IpAddr, Error> {
    // A host route without a lease belongs to the node, or to a pod of the plugin that was here before.
    let next = |store: &mut Store, node: &mut Netlink, of_others: &HashSet<IpAddr>| {
        store.next_free(pool, &shown.own, |address| {
            Ok(of_others.contains(&address)
                || node.route_to(address, None)?.is_some_and(|route| route.destination == IpNet::from(address)))
        })
    };
    if let Some(address) = next(store, node, &shown.of_others)? {
        return Ok(address);
    }
    store.reclaim(node)?;
    match next(store, node, &shown.of_others)? {
        Some(address) => Ok(address),
        None if next(store, node, &HashSet::new())?.is_some() => Err(Error::StillShown(pool.range())),
        None => Err(Error::Full(pool.range())),
    }
}
