//! Keeps each pod within its share of the conntrack table, and frees its entries when it goes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nodeweir_kernel::Announcer;
use nodeweir_kernel::conntrack::{Conntrack, Entry, Stage};
use nodeweir_link::{packet_path, sysctl};
use nodeweir_model::pod_network::{Occupancy, Role};

use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::local_pods::{Reading, Snapshot};
use crate::sources::past_connections::PastConnections;

/// A refusal outlasts the time of the next count by this much. So it ends by itself while the agent is down.
const MARGIN: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(5);

/// Tells the table's worker whose new connections to refuse, and for how long.
type Refuse = Box<dyn Fn(BTreeSet<(Role, IpAddr)>, Duration) + Send>;

/// A role, and the link of the pod that has it.
type Holder<'a> = (Role, &'a str);

pub struct PodEntries {
    /// `None` before the first reading.
    snapshot: Option<Arc<Snapshot>>,
    /// The addresses whose pods have gone, and whose entries have not.
    departed: BTreeSet<IpAddr>,
    past_connections: PastConnections,
    refuse: Refuse,
    announcer: Announcer,
    occupancy: Occupancy,
    last_count: Option<Count>,
}

struct Count {
    occupancy: Occupancy,
    /// The next count comes between these times, and the sooner the faster the table fills.
    earliest: Instant,
    latest: Instant,
    /// The links of the pods that are over their share.
    over: Vec<String>,
}

pub fn start(refuse: Refuse, runtime: &Runtime, sources: &Sources) -> Result<Worker<PodEntries>> {
    let local_pods = sources.local_pods.as_ref().context("the registry of local pods has not started")?;
    let (worker, pending) = runtime.worker("pod-conntrack");
    sources.follow_local_pods(&worker, PodEntries::set_local_pods);
    pending.start(PodEntries {
        snapshot: None,
        departed: BTreeSet::new(),
        past_connections: local_pods.past_connections.clone(),
        refuse,
        announcer: runtime.nftables.announcer().clone(),
        occupancy: Occupancy { used: 0, size: 0 },
        last_count: None,
    })?;
    Ok(worker)
}

impl PodEntries {
    fn set_local_pods(&mut self, reading: Reading) -> Due {
        let Ok(new) = reading else { return Due::Never };
        match self.snapshot.replace(new.clone()) {
            Some(old) => {
                let index = |link: &str| new.pods.get(link).and_then(|pod| pod.link_index);
                let gone = old.live_pods().filter(|(link, pod)| index(link) != pod.link_index);
                self.departed.extend(gone.flat_map(|(_, pod)| &pod.addresses));
            }
            // These pods may have gone while no agent ran.
            None => self.departed.extend(&new.freed),
        }
        Due::soon_if(!self.departed.is_empty())
    }

    fn is_count_due(&self) -> bool {
        self.last_count.as_ref().is_none_or(|last| {
            let has_grown = self.occupancy.used > last.occupancy.used + last.occupancy.free() / 4;
            Instant::now() >= if has_grown { last.earliest } else { last.latest }
        })
    }

    fn count(&mut self, snapshot: &Snapshot) -> Result<()> {
        let started = Instant::now();
        let links: HashMap<_, _> =
            snapshot.live_pods().flat_map(|(link, pod)| pod.addresses.iter().map(move |&ip| (ip, link))).collect();
        let mut held = self.holders_over_share(&links)?;
        // A busy pod's share is mostly connections that have ended, and it can do without those.
        let is_spare =
            |entry: Entry| entry.stage == Stage::Ended && holder(&links, entry).is_some_and(|it| held.contains(&it));
        let mut freed = 0;
        for family in packet_path::families().filter(|_| !held.is_empty()) {
            freed += Conntrack::open()?.delete_where(family, &self.announcer, is_spare)?;
        }
        if freed > 0 {
            self.occupancy = occupancy()?;
            held = self.holders_over_share(&links)?;
        }

        let rest = (20 * started.elapsed()).clamp(Duration::from_secs(1), LONGEST_REST);
        if !held.is_empty() || self.refuses_any() {
            let addresses = |&(role, link): &Holder| snapshot.pods[link].addresses.iter().map(move |&ip| (role, ip));
            (self.refuse)(held.iter().flat_map(addresses).collect(), rest + MARGIN);
        }
        self.last_count = Some(Count {
            occupancy: self.occupancy,
            earliest: Instant::now() + started.elapsed(),
            latest: Instant::now() + rest,
            over: held.into_iter().map(|(_, link)| link.into()).collect(),
        });
        Ok(())
    }

    fn holders_over_share<'a>(&self, links: &HashMap<IpAddr, &'a str>) -> Result<BTreeSet<Holder<'a>>> {
        let mut held = BTreeMap::<Holder, u64>::new();
        for family in packet_path::families() {
            Conntrack::open()?.for_each(family, |entry| {
                if let Some(holder) = holder(links, entry) {
                    *held.entry(holder).or_default() += 1;
                }
            })?;
        }
        held.retain(|_, entries| self.occupancy.is_over_share(*entries));
        Ok(held.into_keys().collect())
    }

    fn refuses_any(&self) -> bool {
        self.last_count.as_ref().is_some_and(|count| !count.over.is_empty())
    }

    fn problems(&self, snapshot: &Snapshot) -> Vec<String> {
        let problem = |link: &String| {
            let holder = snapshot.pods.get(link).and_then(|pod| pod.holder.as_ref());
            let pod = holder.map_or_else(|| format!("on link {link}"), |holder| holder.pod.to_string());
            format!("the pod {pod} has used up its share of the conntrack table, so its new connections are dropped")
        };
        self.last_count.iter().flat_map(|count| &count.over).map(problem).collect()
    }
}

/// An entry is its client's. If that is no pod of this node, it is its server's, but only once the server has taken the
/// connection. `links` has the link of each pod's address.
fn holder<'a>(links: &HashMap<IpAddr, &'a str>, entry: Entry) -> Option<Holder<'a>> {
    let server = || links.get(&entry.server.ip()).filter(|_| entry.stage != Stage::Unassured);
    links.get(&entry.client).map(|&link| (Role::Client, link)).or_else(|| Some((Role::Server, *server()?)))
}

fn occupancy() -> Result<Occupancy> {
    let read = |name| sysctl::get(&format!("net/netfilter/nf_conntrack_{name}")).map(i64::unsigned_abs);
    Ok(Occupancy { used: read("count")?, size: read("max")? })
}

impl Reconciler for PodEntries {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        if !self.departed.is_empty() {
            self.past_connections.forget(&self.departed)?;
            self.departed.clear();
        }
        self.occupancy = occupancy()?;
        let snapshot = self.snapshot.clone().unwrap_or_default();
        if !self.occupancy.is_tight() {
            if self.refuses_any() {
                (self.refuse)(BTreeSet::new(), MARGIN);
            }
            self.last_count = None;
        } else if self.is_count_due() {
            self.count(&snapshot)?;
        }
        Ok(Progress::Done(self.problems(&snapshot)))
    }

    fn pace(&self) -> Pace {
        Pace::AgainIn(self.occupancy.time_to_spare())
    }
}
