use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nodeweir_link::{Link, Netlink, Target, packet_path, pod_network, sysctl};
use nodeweir_model::Family;

use super::remove::detach;
use crate::agent::{self, Request};
use crate::error::Error;
use crate::protocol::{CniResult, Config, Environment, Interface, Ip, RouteEntry};
use crate::store::{Record, Store};
use crate::wiring::Wiring;
use crate::{Pool, nics};

type Leases = Vec<(Pool, IpAddr)>;

pub fn add(environment: &Environment, mut config: Config) -> Result<CniResult, Error> {
    let attachment = environment.attachment()?;
    let (sandbox, namespace, mut pod) = environment.sandbox()?;
    let host_ports = config.host_ports()?;
    if let Some(pool) = config.details.ranges.iter().find(|pool| !packet_path::has_family(Family::of(pool.gateway()))) {
        return Err(Error::Config(format!("ranges: {} cannot be used, since the kernel has no IPv6", pool.range())));
    }
    let mut node = Netlink::open()?;
    if config.details.encryption && !is_routed(&mut node, &config.details.ranges)? {
        return Err(Error::Unsealed);
    }
    let mtu = config.details.mtu.map_or_else(|| uplink_mtu(&mut node, &config.details.ranges), Ok)?;

    let (mut store, leases) = choose(&config, &mut node)?;
    if pod.link(&attachment.ifname)?.is_some() {
        return Err(Error::Exists(format!("interface {} already exists in {sandbox}", attachment.ifname)));
    }
    if node.link(&attachment.link())?.is_some() {
        let id = &attachment.container_id;
        return Err(Error::Exists(format!("container {id} already has {} in another namespace", attachment.ifname)));
    }
    store.record(&Record {
        network: &config.name,
        attachment: &attachment,
        pod: &environment.pod(),
        leases: &leases,
        host_ports: &host_ports,
    })?;
    let mut wiring =
        Wiring { attachment: &attachment, leases: &leases, namespace: &namespace, node: &mut node, pod: &mut pod };
    let outer = wiring.create(mtu);
    drop(store);

    let finish = |outer: Link| {
        // Have the pod's policies enforced while the link is still down.
        if config.details.network_policy {
            agent::ask::<()>(
                &config.state_dir,
                &Request::Admit { addresses: leases.iter().map(|lease| lease.1).collect() },
            )?;
        }
        // The fast path takes a link that is up, and has no limit, for one that needs none.
        wiring.limit(&outer, config.limits())?;
        let inner = wiring.connect(&outer)?;
        if !host_ports.is_empty() {
            agent::ask::<()>(&config.state_dir, &Request::SyncHostPorts)?;
            // Lets the node reach the hostPort on 127.0.0.1. Set it only now that the rules protect the node's
            // loopback.
            sysctl::set(&format!("net/ipv4/conf/{}/route_localnet", outer.name), 1)?;
        }
        nics::wait_for(environment, &config.state_dir)?;
        Ok((outer, inner))
    };
    let (outer, inner) = outer.and_then(finish).inspect_err(|_| {
        // The first error is the one to report, and the runtime follows it with a DEL.
        let _ = detach(&config.state_dir, &mut node, &attachment.link());
    })?;

    let mut result = config.details.prev_result.take().unwrap_or_default();
    result.interfaces.extend([interface(outer, None), interface(inner.clone(), Some(sandbox))]);
    let interface = Some(result.interfaces.len() as i64 - 1);
    for (pool, address) in leases {
        result.ips.push(Ip { version: None, address: address.into(), gateway: Some(pool.gateway()), interface });
    }
    for route in pod.routes()? {
        if let Target::Gateway { address, link } = route.target
            && link == inner.index
        {
            result.routes.push(RouteEntry { dst: route.destination, gw: Some(address), others: Default::default() });
        }
    }
    Ok(result)
}

/// The configuration outlives a reboot, and the agent's routes do not.
fn is_routed(node: &mut Netlink, ranges: &[Pool]) -> Result<bool, Error> {
    Ok(pod_network::our_routes(node)?.any(|route| ranges.iter().any(|pool| pool.range() == route.destination)))
}

/// Picks an address from each range, and returns with the store still locked.
fn choose(config: &Config, node: &mut Netlink) -> Result<(Store, Leases), Error> {
    // The links of a namespace that was just deleted take a moment to go.
    let mut pauses = [50, 200, 500].map(Duration::from_millis).into_iter();
    loop {
        let mut store = Store::open(&config.state_dir, node)?;
        let leases =
            config.details.ranges.iter().map(|&pool| Ok((pool, free_address(&mut store, node, pool)?))).collect();
        match (leases, pauses.next()) {
            (Err(Error::Full(_)), Some(pause)) => {
                drop(store);
                std::thread::sleep(pause);
            }
            (leases, _) => return leases.map(|leases| (store, leases)),
        }
    }
}

fn free_address(store: &mut Store, node: &mut Netlink, pool: Pool) -> Result<IpAddr, Error> {
    // A host route without a lease belongs to the node, or to a pod of the plugin that was here before.
    let next = |store: &mut Store, node: &mut Netlink| {
        store.next_free(pool, |address| {
            Ok(node.route_to(address, None)?.is_some_and(|route| route.destination == IpNet::from(address)))
        })
    };
    if let Some(address) = next(store, node)? {
        return Ok(address);
    }
    store.reclaim(node)?;
    next(store, node)?.ok_or(Error::Full(pool.range()))
}

fn uplink_mtu(node: &mut Netlink, pools: &[Pool]) -> Result<u32, Error> {
    let everything = pools.first().map(|pool| Family::of(pool.gateway()).everything());
    let uplink = node
        .routes()?
        .into_iter()
        .filter(|route| Some(route.destination) == everything)
        .find_map(|route| route.target.link());
    let uplink = uplink.map(|index| node.link_at(index)).transpose()?.flatten();
    Ok(uplink.map_or(1500, |link| link.mtu.clamp(Family::V6.least_mtu(), 65535)))
}

fn interface(link: Link, sandbox: Option<String>) -> Interface {
    Interface { name: link.name, mac: Some(link.mac.to_string()), mtu: Some(link.mtu), sandbox, ..Interface::default() }
}
