//! Node-local DNS: pods' queries go to the node's cache while it works, and to the cluster DNS while it does not.

mod links;
mod probe;
mod steering;

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nodeweir_kernel::bpf::{self, DnsProgram, ProgramLog};
use nodeweir_link::{Change, Netlink};
use nodeweir_model::Family;
use nodeweir_model::watchdog::{Fault, PROBE_PERIOD, Watchdog};
use serde::{Deserialize, Serialize};
use tracing::{Level, error, info, warn};

use self::links::Links;
use self::steering::Steering;
use crate::agent::Agent;
use crate::api::Update;
use crate::features::Feature;
use crate::observe::Sample;
use crate::worker::{self, Due, Worker, lock};

type Program = Arc<Mutex<DnsProgram>>;

pub struct Dns {
    caches: Vec<IpAddr>,
    program: Program,
    steering: Worker<Steering>,
    links: Worker<Links>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    pub cache: IpAddr,
    pub uses_cache: bool,
    pub queries_to_cache: u64,
    pub queries_to_cluster: u64,
}

/// Without eBPF nothing is marked, so the cluster DNS gets every query.
pub fn start(agent: &Arc<Agent>) -> Result<Arc<Dns>> {
    let flags = &agent.options.flags;
    let loaded =
        bpf::prepare(&flags.bpf_dir).and_then(|()| DnsProgram::load(&flags.bpf_dir, tracing::enabled!(Level::DEBUG)));
    let (program, log) = loaded.context("pods use the cluster DNS directly")?;
    log.map(|log| worker::spawn("dns-log", || relay(log))).transpose()?;

    let program = Arc::new(Mutex::new(program));
    let steering = Worker::start(agent, Steering::new(agent, &program)?)?;
    let links = Worker::start(agent, Links::new(agent, &program)?)?;
    let told = steering.clone();
    agent.api.watch_service(&flags.dns.cluster_dns_service, move |update| {
        told.tell(|steering| {
            match update {
                Update::Set(_, service) => steering.cluster_dns = service.unwrap_or_default().cluster_ips.into(),
                Update::Listed => steering.listed = true,
            }
            Due::NOW
        });
    });
    for &cache in &flags.dns.caches {
        let (agent, program) = (agent.clone(), program.clone());
        worker::spawn("dns-probe", move || watch(&agent, &program, cache))?;
    }
    let dns = Arc::new(Dns { caches: flags.dns.caches.clone(), program, steering, links });
    let measured = dns.clone();
    agent.metrics.add_source(move || measured.paths().iter().flat_map(Path::samples).collect());
    Ok(dns)
}

/// Removes the program's clsact filters. Under tcx it ends with its pins.
pub fn detach(netlink: &mut Netlink) -> Result<()> {
    netlink.links()?.iter().filter(|link| link.kind == "veth").for_each(|link| DnsProgram::detach(&link.name));
    Ok(())
}

fn watch(agent: &Agent, program: &Program, cache: IpAddr) {
    let family = Family::of(cache);
    let mut first = true;
    // A rate needs a zero to start from.
    let _ = ["hung", "absent"].map(|cause| agent.metrics.dns_failovers(family, cause));
    // An earlier run's verdict holds until the first probe.
    let mut watchdog = Watchdog::new(lock(program).cache_answers(family));
    loop {
        let started = Instant::now();
        let outcome = probe::probe(cache);
        let changed = watchdog.observe(outcome);
        // Written each time, since a change of the cluster DNS Service resets it.
        if let Err(error) = lock(program).set_cache_answers(family, watchdog.trusts()) {
            error!("{error}");
        }
        match outcome {
            Ok(()) if changed => info!(%cache, "the DNS cache answers, and gets the pods' queries"),
            Err(fault) if changed => {
                let cause = if fault == Fault::Hung { "hung" } else { "absent" };
                warn!(%cache, cause, "the DNS cache has failed; the cluster DNS gets the pods' queries");
                agent.metrics.dns_failovers(family, cause).inc();
            }
            Err(_) if first => info!(%cache, "no DNS cache answers yet; the cluster DNS gets the pods' queries"),
            _ => {}
        }
        first = false;
        std::thread::sleep(PROBE_PERIOD.saturating_sub(started.elapsed()));
    }
}

fn relay(mut log: ProgramLog) {
    while matches!(
        poll(&mut [PollFd::new(log.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE),
        Ok(_) | Err(Errno::EINTR)
    ) {
        log.flush();
    }
}

impl Dns {
    pub fn paths(&self) -> Vec<Path> {
        let program = lock(&self.program);
        let path = |&cache| {
            let [queries_to_cache, queries_to_cluster] = program.queries(Family::of(cache));
            Path { cache, uses_cache: program.cache_answers(Family::of(cache)), queries_to_cache, queries_to_cluster }
        };
        self.caches.iter().map(path).collect()
    }
}

impl Path {
    fn samples(&self) -> [Sample; 3] {
        let family = Family::of(self.cache).name();
        let queries = |path, count| {
            Sample::counter("dns_queries", "UDP queries and TCP connections", count)
                .by("ip_family", family)
                .by("path", path)
        };
        let state = Sample::gauge("dns_cache_in_use", "Whether queries go to the cache", self.uses_cache.into());
        [
            queries("cache", self.queries_to_cache),
            queries("cluster", self.queries_to_cluster),
            state.by("ip_family", family),
        ]
    }
}

impl Feature for Dns {
    fn link_change(&self, change: &Change) {
        if matches!(change, Change::Link(_) | Change::Unknown) {
            self.links.tell(|_| Due::after(Links::SETTLE));
        }
        if let Change::Address(address) = *change {
            self.steering.tell(move |steering| Due::when(steering.cares_about(address.net.addr())));
        }
    }

    fn interference(&self, table: &str) {
        if table == nodeweir_kernel::dns::TABLE {
            self.steering.tell(Steering::distrust);
        }
    }
}
