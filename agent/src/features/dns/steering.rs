//! Keeps the cache's address, the table and the program's settings in place.

use std::net::IpAddr;

use anyhow::Result;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::{Nftables, dns};
use nodeweir_link::{Change, Netlink};
use nodeweir_model::{Family, PerFamily};

use super::probe;
use super::program::Program;
use crate::options::ClusterDnsFlags;
use crate::runtime::threads::lock;
use crate::runtime::{Due, Inputs, ManagedTable, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::Sources;
use crate::sources::api::queries;
use crate::sources::facts::DnsCache;

pub const TABLE: TableSpec = TableSpec::named(dns::TABLE);

/// Whether the node has ever had a cache, as far as this agent knows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Unseen,
    Seen,
}

pub struct Steering {
    cache: DnsCache,
    flags: ClusterDnsFlags,
    program: Program,
    netlink: Netlink,
    presence: PerFamily<Presence>,
    /// With the presence for which it was written.
    table: ManagedTable<Presence>,
    cluster_dns: Vec<IpAddr>,
}

pub fn start(
    cache: DnsCache,
    flags: ClusterDnsFlags,
    program: Program,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Worker<Steering>> {
    let (worker, pending) = runtime.worker("dns");
    let table = runtime.table(TABLE, &worker, |this: &mut Steering| &mut this.table);
    sources.follow(queries::cluster_dns_service(&flags.service), &worker, |this, _, service| {
        this.cluster_dns = service.unwrap_or_default().cluster_ips.into();
        Due::NOW
    });
    let told = worker.clone();
    sources.on_link_change(move |change| {
        if let Change::Address(address) = change {
            let ip = address.net.addr();
            told.tell(move |this| {
                Due::soon_if(this.cluster_dns.contains(&ip) || cache.addresses[Family::of(ip)] == Some(ip))
            });
        }
    });
    let presence = PerFamily::from_fn(|_| Presence::Unseen);
    let netlink = Netlink::open()?;
    pending
        .start(Steering { cache, flags, program, netlink, presence, table, cluster_dns: Vec::new() })
        .map(|()| worker)
}

impl Reconciler for Steering {
    /// The cache needs its address even while the API server is unreachable.
    const WAITS_FOR_LISTS: bool = false;

    fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
        let flags = &self.flags;
        let is_listed = inputs != Inputs::Incomplete;
        let own = self.netlink.ips()?;
        let mark = self.cache.mark;
        let mut problems = Vec::new();
        for family in Family::ALL {
            let Some(cache) = self.cache.addresses[family] else {
                lock(&self.program).steer(family, None, mark)?;
                continue;
            };
            if !own.contains(&cache) {
                self.netlink.add_passive_address(cache)?;
            }
            // A cache gets queries only after a second of answers, which is time enough to write the rules.
            if self.presence[family] == Presence::Unseen && probe::is_listening(cache) {
                self.presence[family] = Presence::Seen;
            }
            let presence = self.presence[family];
            if self.table.get(family) != Some(&presence) {
                self.table.forget(family);
            }
            let load = |nftables: Nftables| {
                if presence == Presence::Unseen {
                    return dns::write_empty(&nftables, family).map(|()| presence);
                }
                dns::write(&nftables, cache, mark, flags.zone)?;
                // These flows went to an earlier cache, or began while the table was gone.
                Conntrack::open()?
                    .delete_udp(family, Some(53), flags.zone, nftables.announcer(), |flow| {
                        flow.delivered_to.ip() != cache
                    })
                    .map(|_| presence)
            };
            self.table.write(family, load, |_| Ok(()))?;
            // Until the first list arrives, keep the settings that the previous agent left in the eBPF map.
            if is_listed {
                let cluster_dns = self.cluster_dns.iter().find(|&&ip| family.has(ip));
                let service = &flags.service;
                lock(&self.program).steer(family, cluster_dns.map(|&ip| (ip, cache)), mark)?;
                match cluster_dns {
                    None => problems.push(format!(
                        "Service {service} has no {family} ClusterIP; check --cluster-dns-service in the chart's \
                         extraArgs"
                    )),
                    Some(ip) if own.contains(ip) && self.netlink.link("kube-ipvs0")?.is_none() => {
                        problems.push(format!(
                            "the cluster DNS address {ip} is on this node, so DNS cannot fail over; \
                         make the cache bind only {cache}"
                        ))
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(if is_listed { Progress::Done(problems) } else { Progress::Waiting })
    }
}

#[test]
fn the_cache_gets_its_address_before_the_api_server_answers() {
    let (lab, runtime) = Runtime::in_lab();
    let addresses = PerFamily::from_fn(|family| (family == Family::V4).then(|| [169, 254, 20, 10].into()));
    let mut steering = Steering {
        cache: DnsCache { addresses, mark: 1 << 13 },
        flags: crate::options::Options::from_flags("").unwrap().flags.cluster_dns,
        program: super::program::load(&lab.path("bpf"), &runtime).unwrap(),
        netlink: Netlink::open().unwrap(),
        presence: PerFamily::from_fn(|_| Presence::Unseen),
        table: runtime.table(TABLE, &runtime.worker("test").0, |this: &mut Steering| &mut this.table),
        cluster_dns: Vec::new(),
    };
    assert!(matches!(steering.sync(Inputs::Incomplete).unwrap(), Progress::Waiting));
    std::net::UdpSocket::bind("169.254.20.10:53").unwrap();
    let Progress::Done(problems) = steering.sync(Inputs::Current).unwrap() else { panic!("it still waits") };
    assert_eq!(
        problems,
        ["Service kube-system/kube-dns has no IPv4 ClusterIP; check --cluster-dns-service in the chart's extraArgs"]
    );
}
