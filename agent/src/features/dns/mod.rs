//! Node-local DNS: pods' queries go to the node's cache while it works, and to the cluster DNS while it does not.

mod explain;
mod links;
mod probe;
mod program;
mod status;
mod steering;

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use nodeweir_kernel::bpf::DnsProgram;
use nodeweir_link::packet_path::{DNS_MARK_BIT, dnat};
use nodeweir_model::firewall::{Hook, JumpPosition, Opening, OpeningChain, Packet};
use nodeweir_model::{Family, PerFamily, Protocol};
use prometheus_client::metrics::counter::Counter;

use self::program::Program;
use self::status::CacheStatus;
use crate::declaration::explanation::{Stage, Step};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Occasion, Running, Section};
use crate::options::{Flags, Options, parse_ip};
use crate::runtime::firewall::ProbedOpening;
use crate::runtime::metrics::By;
use crate::runtime::{Due, Firewall, Runtime, threads};
use crate::sources::api::queries;
use crate::sources::facts::DnsCache;
use crate::sources::{Facts, Readiness, Sources};

const OPENINGS: OpeningChain = OpeningChain { name: "NODEWEIR-DNS", hook: Hook::Input, place: JumpPosition::Last };

#[derive(clap::Args)]
#[command(next_help_heading = "Node-local DNS")]
pub struct Dns {
    /// Send pods' DNS queries to a cache on this address of the node, while it works
    #[arg(long = "node-local-dns", value_name = "IP[,IP]", value_delimiter = ',', value_parser = parse_ip)]
    caches: Vec<IpAddr>,
    /// The bit of the packet mark that sends a query to the cache
    #[arg(long, value_name = "BIT", default_value_t = DNS_MARK_BIT, value_parser = clap::value_parser!(u8).range(..32))]
    dns_mark_bit: u8,
}

impl Dns {
    fn cache(&self) -> DnsCache {
        let addresses = PerFamily::from_fn(|family| self.caches.iter().copied().find(|&ip| family.has(ip)));
        DnsCache { addresses, mark: 1 << self.dns_mark_bit }
    }
}

fn can_hold_a_cache(ip: &IpAddr) -> bool {
    let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || is_link_local)
}

impl Feature for Dns {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[steering::TABLE],
            openings: &[OPENINGS],
            pins: Some(DnsProgram::PINS),
            status_keys: &["dns"],
            is_essential: false,
            ..Declaration::named("dns")
        }
    }

    fn is_on(&self, _: &Flags) -> bool {
        !self.caches.is_empty()
    }

    fn publish(&self, facts: &Facts) {
        facts.dns_cache.publish(self.cache(), Readiness::Ready);
    }

    fn validate(&self, options: &Options, _: &Facts) -> Result<()> {
        let count = |family: Family| self.caches.iter().filter(|&&ip| family.has(ip)).count();
        ensure!(
            self.caches.iter().all(can_hold_a_cache) && Family::ALL.into_iter().all(|family| count(family) < 2),
            "--node-local-dns: give at most one address of each family, such as 169.254.20.10 and fd00::a9fe:140a"
        );
        ensure!(
            self.caches.is_empty() || self.cache().mark != options.proxy.masquerade_mark,
            "--dns-mark-bit: {} is the masquerade bit",
            self.dns_mark_bit
        );
        Ok(())
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        let flags = &options.flags;
        // Without the program nothing is marked, so the cluster DNS gets every query.
        let program = program::load(&flags.folders.bpf_dir, runtime).context("pods use the cluster DNS directly")?;
        let steering = steering::start(self.cache(), flags.cluster_dns.clone(), program.clone(), runtime, sources)?;
        links::start(flags.bpf_hook(), program.clone(), runtime, sources)?;
        let failovers: By<2, Counter> =
            runtime.metrics.add("nodeweir_dns_failovers", "Times that queries left the DNS cache");
        for &cache in &self.caches {
            let program = program.clone();
            let failovers = failovers.clone();
            let steering = steering.clone();
            let on_arrival = move || steering.tell(|_| Due::NOW);
            runtime.scope.thread("dns-probe", move || probe::keep_probing(cache, &program, &failovers, on_arrival))?;
        }
        let started = Started { caches: self.caches.clone(), program };
        let measured = started.clone();
        runtime.metrics.on_scrape(move || measured.caches().iter().flat_map(CacheStatus::samples).collect());
        Ok(Box::new(started))
    }

    fn open_firewall(&self, _: &Options, firewall: &Firewall) {
        let DnsCache { addresses, mark } = self.cache();
        let queries = ProbedOpening::new(Opening::Marked(mark), "queries to the DNS cache", move |node| {
            Ok(addresses[node.family].map(|cache| Packet { mark, ..node.diverted_to_node(cache, Protocol::Udp, 53) }))
        });
        firewall.open(OPENINGS, vec![queries]);
    }

    fn examine(&self, options: &Options, _: &Facts, examination: &mut Examination) {
        examination.must_list(queries::cluster_dns_service(&options.flags.cluster_dns.service));
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.netlink_step(|netlink| {
            // This removes clsact filters. A tcx attachment ends when its pin is removed.
            netlink.links()?.iter().filter(|link| link.kind == "veth").for_each(|link| DnsProgram::detach(&link.name));
            Ok(Vec::new())
        });
        // When the feature is only turned off, the cache may still be listening on its address.
        if cleanup.occasion == Occasion::Uninstall {
            cleanup.passive_addresses(|_| true);
        }
    }
}

#[derive(Clone)]
struct Started {
    caches: Vec<IpAddr>,
    program: Program,
}

impl Started {
    fn caches(&self) -> Vec<CacheStatus> {
        self.caches.iter().map(|&cache| CacheStatus::read(cache, &threads::lock(&self.program))).collect()
    }
}

#[async_trait]
impl Running for Started {
    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&self.caches())?])
    }

    fn steps(&self) -> Vec<Step> {
        let Self { caches, program } = self.clone();
        vec![Step::new(Stage::Prerouting(dnat::DNS_CACHE), move |journey| {
            let program = threads::lock(&program);
            for frontend in &mut journey.frontends {
                explain::add(frontend, &journey.question, &caches, &program);
            }
            Ok(())
        })]
    }
}
