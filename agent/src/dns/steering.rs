//! Keeps the cache's address, the table and the program's settings in place.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::dns;
use nodeweir_link::Netlink;
use nodeweir_model::Family;

use super::Program;
use crate::agent::Agent;
use crate::worker::{Due, Progress, Reconciler, lock};

pub struct Steering {
    agent: Arc<Agent>,
    program: Program,
    netlink: Netlink,
    pub cluster_dns: Vec<IpAddr>,
    pub listed: bool,
    written: bool,
}

impl Steering {
    pub fn new(agent: &Arc<Agent>, program: &Program) -> Result<Self> {
        let (agent, program) = (agent.clone(), program.clone());
        Ok(Self { agent, program, netlink: Netlink::open()?, cluster_dns: Vec::new(), listed: false, written: false })
    }

    pub fn cares_about(&self, ip: IpAddr) -> bool {
        self.cluster_dns.contains(&ip) || self.agent.options.flags.dns.caches.contains(&ip)
    }

    pub fn distrust(&mut self) -> Due {
        if std::mem::take(&mut self.written) {
            self.agent.repairing(dns::TABLE);
        }
        Due::SOON
    }
}

impl Reconciler for Steering {
    const NAME: &str = "dns";

    fn sync(&mut self) -> Result<Progress> {
        let flags = &self.agent.options.flags.dns;
        let own: Vec<_> = self.netlink.addresses()?.iter().map(|address| address.net.addr()).collect();
        let (mark, mut problems) = (flags.mark(), Vec::new());
        for family in Family::ALL {
            let Some(&cache) = flags.caches.iter().find(|&&ip| family.has(ip)) else {
                lock(&self.program).steer(family, None, mark)?;
                continue;
            };
            if !own.contains(&cache) {
                self.netlink.add_passive_address(cache)?;
            }
            if !self.written {
                dns::write(&self.agent.nftables, cache, mark, flags.dns_zone)?;
                // These went to an earlier cache, or began while the table was gone.
                Conntrack::open()?
                    .delete_udp(family, Some(53), flags.dns_zone, |flow| flow.delivered_to.ip() != cache)?;
            }
            // Until the API server has answered, an earlier run's settings stand.
            if self.listed {
                let (cluster_dns, service) =
                    (self.cluster_dns.iter().find(|&&ip| family.has(ip)), &flags.cluster_dns_service);
                lock(&self.program).steer(family, cluster_dns.map(|&ip| (ip, cache)), mark)?;
                problems.extend(match cluster_dns {
                    None => Some(format!("Service {service} has no {family} ClusterIP; check --cluster-dns-service")),
                    Some(ip) if own.contains(ip) && self.netlink.link("kube-ipvs0")?.is_none() => Some(format!(
                        "the cluster DNS address {ip} is on this node, so DNS cannot fail over; \
                         make the cache bind only {cache}"
                    )),
                    Some(_) => None,
                });
            }
        }
        self.written = true;
        Ok(if self.listed { Progress::Done(problems) } else { Progress::Waiting })
    }
}
