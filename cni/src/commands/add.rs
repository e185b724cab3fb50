use nodeweir_link::{Link, Netlink, Target, packet_path, sysctl};
use nodeweir_model::Family;

use super::addresses::choose;
use super::remove::detach;
use crate::agent::{self, Request};
use crate::error::Error;
use crate::protocol::{CniResult, Config, ContainerNetwork, Environment, Interface, Ip, RouteEntry};
use crate::store::Record;
use crate::wiring::Wiring;
use crate::{Pool, nics};

pub fn add(environment: &Environment, mut config: Config) -> Result<CniResult, Error> {
    let attachment = environment.attachment()?;
    let ContainerNetwork { path: sandbox, namespace, netlink: mut pod } = environment.container_network()?;
    let host_ports = config.host_ports()?;
    if let Some(pool) = config.details.ranges.iter().find(|pool| !packet_path::has_family(Family::of(pool.gateway()))) {
        return Err(Error::Config(format!("ranges: {} cannot be used, since the kernel has no IPv6", pool.range())));
    }
    let mut node = Netlink::open()?;
    if (config.details.encryption || config.details.source_check) && !is_routed(&mut node, &config.details.ranges)? {
        return Err(if config.details.encryption { Error::EncryptionNotReady } else { Error::SourceCheckNotReady });
    }
    let mtu = match config.details.mtu {
        Some(mtu) => mtu,
        None => uplink_mtu(&mut node, &config.details.ranges)?,
    };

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
        admit(&config, &Request::Admit { addresses: wiring.addresses() })?;
        // Limit the link before it is up, or the fast path would treat it as unlimited.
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
    let needs_rules = || config.details.network_policy || config.state_dir.join(crate::EGRESS_FILE).exists();
    match agent::ask(&config.state_dir, request) {
        // The source check stays in the kernel while the agent is down, and needs no rule for each pod.
        Err(agent::Error::Unreachable { .. }) if !needs_rules() => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Whether the agent has set up the node since it booted. The agent writes its routes after its table, and a reboot
/// removes both but leaves the CNI configuration.
fn is_routed(node: &mut Netlink, ranges: &[Pool]) -> Result<bool, Error> {
    Ok(node.own_pod_ranges()?.iter().any(|&range| ranges.iter().any(|pool| pool.range() == range)))
}

fn uplink_mtu(node: &mut Netlink, pools: &[Pool]) -> Result<u32, Error> {
    const DEFAULT_MTU: u32 = 1500;
    let everything = pools.first().map(|pool| Family::of(pool.gateway()).everything());
    let mut default_routes = node.routes()?.into_iter().filter(|route| Some(route.destination) == everything);
    let Some(index) = default_routes.find_map(|route| route.target.link()) else { return Ok(DEFAULT_MTU) };
    let Some(uplink) = node.link_at(index)? else { return Ok(DEFAULT_MTU) };
    Ok(uplink.mtu.clamp(Family::V6.least_mtu(), 65535))
}

fn interface(link: Link, sandbox: Option<String>) -> Interface {
    Interface { name: link.name, mac: Some(link.mac.to_string()), mtu: Some(link.mtu), sandbox, ..Interface::default() }
}
