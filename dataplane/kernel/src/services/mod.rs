//! The Service table of one family.
//!
//! Only NAT chains lead to what an update or a sweep writes, so neither concerns an open connection.

pub mod causes;
mod chains;
mod handshakes;
mod invalid;
mod names;
mod old_affinity;
mod refusal;
mod scheduling;
mod sets;
mod settings;
mod source_ranges;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use nodeweir_link::packet_path::log_group;
use nodeweir_model::drops::Cause;
use nodeweir_model::services::{
    Diff, Draw, EndpointMap, FrontendKind, Idle, Layout, List, Lookup, Name, Policy, Scope, ServiceRoute, SourceRanges,
    Step, Tag,
};
use nodeweir_model::{Family, Frontend, Refusal};

pub use self::handshakes::has_answered_all;
pub use self::names::TABLE;
use self::sets::Sizes;
pub use self::settings::{Pods, Settings};
use crate::drops::Drops;
use crate::nft::{self, Batch, TRIAL, TableId, Value};
use crate::{Error, Nftables};

pub const DROPS: Drops = Drops {
    table: TABLE,
    group: log_group::SERVICES,
    causes: &[
        causes::NO_ENDPOINTS,
        causes::NO_LOCAL_ENDPOINTS,
        causes::SOURCE_RANGES,
        causes::UNKNOWN_PORT,
        causes::UNALLOCATED_ADDRESS,
        Cause::INVALID_PACKET,
    ],
};

/// Above this many unused rules and elements, we do not wait for a sweep, or rapid changes could pile them up.
const MAX_IDLE: usize = 20_000;

/// After an error the table is in an unknown state: drop this value and load again.
pub struct ServiceTable {
    nftables: Nftables,
    table: TableId,
    settings: Settings,
    service_ranges: Vec<IpNet>,
    layout: Layout,
    /// Empty chains, which wait for a sweep.
    leftovers: HashSet<String>,
    refusals: Vec<Refusal>,
}

type Change<'a> = (Frontend, Option<&'a ServiceRoute>);

impl ServiceTable {
    /// Replaces whatever the table holds, atomically.
    pub fn load<'a>(
        nftables: Nftables,
        family: Family,
        settings: Settings,
        service_ranges: Vec<IpNet>,
        routes: impl Iterator<Item = (Frontend, &'a ServiceRoute)>,
    ) -> Result<Self, Error> {
        let table = TableId { family, name: TABLE };
        let layout = Layout::new(settings.masquerade());
        let mut this =
            Self { nftables, table, settings, service_ranges, layout, leftovers: HashSet::new(), refusals: Vec::new() };
        let mut routes: Vec<_> = routes.map(|(frontend, route)| (frontend, Some(route))).collect();
        if let Err(error) = this.replace(&routes) {
            let refused = this.record_refusals(error, &routes)?;
            routes.retain(|(_, route)| route.is_none_or(|route| !refused.contains(&route.plan.service)));
            this.replace(&routes)?;
        }
        Ok(this)
    }

    /// The frontends that the kernel holds now, perhaps from an earlier run.
    pub fn installed(nftables: &Nftables, family: Family) -> Result<Vec<Frontend>, Error> {
        let mut frontends = Vec::new();
        for map in Scope::ALL.map(sets::classes) {
            nftables.elements(TableId { family, name: TABLE }, map, |key, _| {
                frontends.extend(nft::frontend(family, key))
            })?;
        }
        Ok(frontends)
    }

    /// Tries the kinds of rule that we use, and changes nothing.
    pub fn is_supported(nftables: &Nftables, family: Family) -> Result<(), Error> {
        let settings =
            Settings { masquerade_mark: 1, node_port_ranges: vec![family.everything()], ..Settings::default() };
        let list = List { scope: Scope::Address, policy: Policy::Cluster, count: 2 };
        let maps = vec![EndpointMap::Common(list)];
        let chains = vec![Step::Pick(list).into()];
        check(nftables, family, &settings, &Diff { maps, chains, ..Diff::default() })
    }

    /// As [`is_supported`](Self::is_supported), for the rules of schedulers and affinity.
    pub fn can_schedule(nftables: &Nftables, family: Family) -> Result<(), Error> {
        let steps = [
            Step::Draw { draw: Draw::SourceHash, slots: 2 },
            Step::Lookup(Lookup::Recall, Scope::Address, Policy::Cluster),
        ];
        let settings = Settings { masquerade_mark: 1, ..Settings::default() };
        check(nftables, family, &settings, &Diff { chains: steps.map(Into::into).into(), ..Diff::default() })
    }

    /// Invalid packets dropped since the table was last loaded.
    pub fn invalid_drops(nftables: &Nftables, family: Family) -> Result<u64, Error> {
        nftables.counted(TableId { family, name: TABLE }, invalid::DROP)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn route(&self, frontend: Frontend) -> Option<&ServiceRoute> {
        self.layout.route(frontend)
    }

    /// The Services that the kernel has refused since the last call. They keep the routes that they had.
    pub fn take_refusals(&mut self) -> Vec<Refusal> {
        std::mem::take(&mut self.refusals)
    }

    /// Writes only what differs, in one transaction, unless a set is full. Takes each frontend at most once.
    pub fn update<'a>(
        &mut self,
        service_ranges: Vec<IpNet>,
        routes: impl Iterator<Item = (Frontend, Option<&'a ServiceRoute>)>,
    ) -> Result<(), Error> {
        if self.layout.idle_size() > MAX_IDLE {
            self.empty_idle()?;
        }
        let changes: Vec<_> = routes.collect();
        let before: Vec<_> = changes.iter().map(|&(frontend, _)| self.route(frontend).cloned()).collect();
        let Err(error) = self.write(service_ranges, &changes) else { return Ok(()) };

        let refused = if error.is_full() { HashSet::new() } else { self.record_refusals(error, &changes)? };
        let mut routes: HashMap<_, _> =
            self.layout.routes().map(|(frontend, route)| (frontend, Some(route.clone()))).collect();
        for (&(frontend, new), old) in changes.iter().zip(before) {
            if let Some(service) = new.map(|route| &route.plan.service).filter(|service| refused.contains(service)) {
                routes.insert(frontend, old.filter(|old| old.plan.service == *service));
            }
        }
        self.replace(&routes.iter().map(|(&frontend, route)| (frontend, route.as_ref())).collect::<Vec<_>>())
    }

    /// Finds the Services whose rules the kernel refuses. Returns `error` if no Service is at fault.
    fn record_refusals(&mut self, error: Error, changes: &[Change]) -> Result<HashSet<Name>, Error> {
        let refusals = refusal::find_refused(present(changes), |some| {
            let diff =
                Layout::new(self.settings.masquerade()).update(some.into_iter().map(|(at, route)| (at, Some(route))));
            check(&self.nftables, self.table.family, &self.settings, &diff)
        });
        let names: HashSet<_> = refusals.iter().map(|refusal| refusal.object.clone()).collect();
        self.refusals.extend(refusals);
        if names.is_empty() { Err(error) } else { Ok(names) }
    }

    fn replace(&mut self, routes: &[Change]) -> Result<(), Error> {
        let nftables = &self.nftables;
        let table = self.table;
        let settings = &self.settings;
        let sizes = Sizes::of(present(routes));
        let sets = Vec::from_iter(sizes.fixed().into_iter().chain(DROPS.sets()));
        let fixed = [DROPS.chains(nftables, table.family), chains::fixed(table.family, settings, &self.service_ranges)]
            .concat();
        let write = |layout: &mut Layout, batch: &mut Batch, some: &[Change], ready: &HashSet<String>| {
            let diff: Diff = layout.update(some.iter().copied());
            let missing = diff.source_ranges.iter().filter(|list| !ready.contains(&source_ranges::name(list)));
            for list in missing {
                source_ranges::add(batch, list);
            }
            write_diff(nftables, batch, table.family, settings, &sizes, &diff);
        };
        // Work in chunks, since a single diff of all routes would take more memory than the batch itself.
        // The first is empty, so that a table without routes gets its default verdicts too.
        let chunks = [&[][..]].into_iter().chain(routes.chunks(256));
        let layout = &mut self.layout;
        self.leftovers.clear();

        if !nftables.exists(table)? {
            let mut chunks = chunks.clone();
            *layout = Layout::new(settings.masquerade());
            let fill = |batch: &mut Batch| {
                let Some(chunk) = chunks.next() else { return false };
                write(layout, batch, chunk, &HashSet::new());
                true
            };
            // This fails if another program gets in between. The single transaction below then replaces the table.
            if nftables.create(table, &sets, &fixed, fill).is_ok() {
                return Ok(());
            }
        }
        old_affinity::carry_over(nftables, table, present(routes))?;
        let lists: HashSet<&SourceRanges> = present(routes).filter_map(|(_, route)| source_ranges_of(route)).collect();
        let ready: HashSet<String> = source_ranges::prepare(nftables, table, lists)?;
        let fill = |batch: &mut Batch| {
            *layout = Layout::new(settings.masquerade());
            for some in chunks.clone() {
                write(layout, batch, some, &ready);
            }
        };
        self.leftovers.extend(nftables.replace_keeping(table, &sets, &fixed, &ready, fill)?);
        for name in self.layout.steps().filter_map(|step| names::own_chain(step)) {
            self.leftovers.remove(&name);
        }
        Ok(())
    }

    fn write(&mut self, service_ranges: Vec<IpNet>, changes: &[Change]) -> Result<(), Error> {
        let diff = self.layout.update(changes.iter().copied());
        let mut ahead = Batch::new(self.table);
        for list in &diff.source_ranges {
            ahead.harmless(|batch| source_ranges::add(batch, list));
        }
        self.nftables.commit(ahead)?;

        let mut batch = Batch::new(self.table);
        if service_ranges != self.service_ranges {
            let chain = chains::unallocated(self.table.family, &service_ranges);
            batch.harmless(|batch| {
                batch.flush_chain(&chain.name);
                batch.add_chains(&[chain]);
            });
            self.service_ranges = service_ranges;
        }
        for name in diff.chains.iter().filter_map(|step| names::own_chain(step)) {
            self.leftovers.remove(&name);
        }
        batch.harmless(|batch| {
            write_diff(&self.nftables, batch, self.table.family, &self.settings, &Sizes::default(), &diff)
        });
        self.nftables.commit(batch)
    }

    /// Reads the frontend's elements and chains back from the kernel, and compares them with `route`.
    pub fn holds(&self, frontend: Frontend, route: &ServiceRoute) -> Result<bool, Error> {
        let Some((step, elements)) = self.layout.elements(frontend).filter(|_| self.route(frontend) == Some(route))
        else {
            return Ok(false);
        };
        for element in &elements {
            if !sets::SetId::of(element)
                .with_set(|set| self.nftables.has_element(self.table, set, &sets::encode(element)))?
            {
                return Ok(false);
            }
        }
        if let Some(list) = source_ranges_of(route)
            && !source_ranges::is_intact(&self.nftables, self.table, list)?
        {
            return Ok(false);
        }
        let mut chains = chains::fixed(self.table.family, &self.settings, &self.service_ranges);
        chains.extend(
            step.closure()
                .into_iter()
                .filter_map(|step| chains::of_step(&self.nftables, self.table.family, &self.settings, step)),
        );
        for chain in &chains {
            if !self.nftables.has_chain(self.table, chain)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The endpoint that the client's affinity record names, if it has one and the policy allows that.
    pub fn remembered(&self, frontend: Frontend, policy: Policy, client: IpAddr) -> Result<Option<SocketAddr>, Error> {
        let Some(port) = self.layout.port_number(frontend) else { return Ok(None) };
        let tag = self.nftables.number_at(self.table, &sets::CLIENTS, Value::from(client).number(port.0))?;
        let Some(member) = tag.map(|tag| sets::member(frontend.protocol(), port, Tag(tag))) else { return Ok(None) };
        self.nftables.endpoint_at(self.table, sets::members(policy), member)
    }

    /// Empties the idle chains, and deletes their verdicts and the sets that only they used.
    fn empty_idle(&mut self) -> Result<(), Error> {
        let Idle { verdicts, steps, maps, source_ranges: lists } = self.layout.take_idle();
        let mut batch = Batch::new(self.table);
        batch.harmless(|batch| batch.delete_elements(&sets::VERDICTS, verdicts.iter().map(sets::encode)));
        for name in steps.iter().filter_map(|step| names::own_chain(step)) {
            batch.harmless(|batch| batch.flush_chain(&name));
            self.leftovers.insert(name);
        }
        for map in maps {
            batch.delete_set(&names::map(map));
        }
        for list in &lists {
            batch.delete_set(&source_ranges::name(list));
        }
        self.nftables.commit(batch)
    }

    /// Deletes the chains and maps that nothing uses. Before Linux 6.2, a chain cannot go in one commit with its verdict.
    pub fn sweep(&mut self) -> Result<(), Error> {
        self.empty_idle()?;
        let mut batch = Batch::new(self.table);
        for name in self.leftovers.drain() {
            batch.harmless(|batch| batch.delete_chain(&name));
        }
        self.nftables.commit(batch)
    }
}

fn present<'a>(changes: &[Change<'a>]) -> impl Iterator<Item = (Frontend, &'a ServiceRoute)> {
    changes.iter().filter_map(|&(frontend, route)| Some((frontend, route?)))
}

fn source_ranges_of(route: &ServiceRoute) -> Option<&SourceRanges> {
    route.plan.source_ranges.as_ref().filter(|_| route.kind == FrontendKind::LoadBalancer)
}

/// A step's chain comes after those that it leads to, and each is encoded before the next is built.
fn write_diff(nftables: &Nftables, batch: &mut Batch, family: Family, settings: &Settings, sizes: &Sizes, diff: &Diff) {
    for &map in &diff.maps {
        sizes.add_map(batch, map);
    }
    let mut steps: Vec<_> = diff.chains.iter().collect();
    steps.sort_by_cached_key(|step| step.closure().len());
    for step in steps {
        if let Some(chain) = chains::of_step(nftables, family, settings, step) {
            batch.add_chains(&[chain]);
        }
    }
    sets::write(batch, diff);
}

/// Has the kernel validate a table with this content, and then discard it.
fn check(nftables: &Nftables, family: Family, settings: &Settings, diff: &Diff) -> Result<(), Error> {
    let mut batch = Batch::new(TableId { family, name: TRIAL });
    batch.add_table();
    let sizes = Sizes::default();
    for set in sizes.fixed().into_iter().chain(DROPS.sets()) {
        batch.add_set(&set);
    }
    batch.add_chains(&DROPS.chains(nftables, family));
    batch.add_chains(&chains::fixed(family, settings, &[]));
    for list in &diff.source_ranges {
        source_ranges::add(&mut batch, list);
    }
    write_diff(nftables, &mut batch, family, settings, &sizes, diff);
    nftables.dry_run(batch)
}
