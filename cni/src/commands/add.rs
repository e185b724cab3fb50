use nodeweir_link::{Link, Netlink, Target, packet_path, pod_network, sysctl};
use nodeweir_model::Family;

use super::addresses::choose;
use super::remove::detach;
use crate::agent::{self, Request};
use crate::error::Error;
use crate::protocol::{CniResult, Config, Environment, Interface, Ip, RouteEntry};
use crate::store::Record;
use crate::wiring::Wiring;
use crate::{Pool, nics};

pub fn add(environment: &Environment, mut config: Config) -> Result<CniResult, Error> {
    let attachment = environment.attachment()?;
    let (sandbox, namespace, mut pod) = environment.sandbox()?;
    let host_ports = config.host_ports()?;
    if let Some(pool) = config.details.ranges.iter().find(|pool| !packet_path::has_family(Family::of(pool.gateway()))) {
        return Err(Error::Config(format!("ranges: {} cannot be used, since the kernel has no IPv6", pool.range())));
    }
    let mut node = Netlink::open()?;
    if (config.details.encryption || config.details.source_check) && !is_routed(&mut node, &config.details.ranges)? {
        return Err(if config.details.encryption { Error::Unsealed } else { Error::Unprotected });
    }
    let mtu = config.details.mtu.map_or_else(|| uplink_mtu(&mut node, &config.details.ranges), Ok)?;

    let (mut store, leases) = choose(&config, &environment.pod(), &mut node)?;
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
        // The pod gets its rules while its link is still down.
        admit(&config, &Request::Admit { addresses: leases.iter().map(|lease| lease.1).collect() })?;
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

fn admit(config: &Config, request: &Request) -> Result<(), Error> {
    if !config.details.network_policy && !config.details.source_check {
        return Ok(());
    }
    match agent::ask(&config.state_dir, request) {
        // The source check that an earlier agent wrote covers every pod, and only policies differ from pod to pod.
        Err(agent::Error::Unreachable { .. }) if !config.details.network_policy => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// The configuration outlives a reboot, and the agent's routes do not. It writes them after its table.
fn is_routed(node: &mut Netlink, ranges: &[Pool]) -> Result<bool, Error> {
    Ok(pod_network::our_routes(node)?.any(|route| ranges.iter().any(|pool| pool.range() == route.destination)))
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
