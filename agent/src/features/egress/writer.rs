//! Brings the kernel in line with a plan, in an order in which no packet can leave with a wrong address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::BackstopProgram;
use nodeweir_kernel::egress::{self, EgressTable};
use nodeweir_link::egress::Paths;
use nodeweir_link::floating::may_lead_outside;
use nodeweir_link::{Netlink, packet_path, sysctl};
use nodeweir_model::Family;
use nodeweir_model::egress::{Lane, Plan, Way, tunnel};

use super::backstop::{EgressBackstop, Placements};
use super::connections;
use super::pods::Residents;
use super::stance::OwnNode;
use crate::runtime::{ManagedTable, TableSpec};

/// The selected pods cannot send without it, so it comes back early.
pub const TABLE: TableSpec =
    TableSpec { name: egress::TABLE, standby: Some(egress::STANDBY), repair_delay: Duration::from_millis(20) };

pub struct Writer {
    pub table: ManagedTable<EgressTable>,
    pub backstop: EgressBackstop,
    pub netlink: Netlink,
    /// The last plan that the table has taken whole.
    pub plan: Option<Plan>,
    /// `None` if they must be read again, as after any failure.
    known: Option<Paths>,
    /// The tunnel's index, as of that reading.
    tunnel: Option<u32>,
    /// The links by which a gateway's packets may leave, as of that reading.
    uplinks: BTreeMap<u32, String>,
    /// The addresses of the pods that were there at the last write.
    leased: BTreeSet<IpAddr>,
    /// The gateway through which each address's open connections lead.
    gateways: BTreeMap<IpAddr, IpAddr>,
    /// Why the tunnel cannot be set up.
    pub tunnel_problem: Option<String>,
    /// The kernel is known to have nothing of ours.
    pub is_clean: bool,
}

impl Writer {
    /// `gateways` are those of an earlier agent.
    pub fn new(
        table: ManagedTable<EgressTable>,
        backstop: EgressBackstop,
        gateways: BTreeMap<IpAddr, IpAddr>,
    ) -> Result<Self> {
        Ok(Self {
            table,
            backstop,
            netlink: Netlink::open()?,
            plan: None,
            known: None,
            tunnel: None,
            uplinks: BTreeMap::new(),
            leased: BTreeSet::new(),
            gateways,
            tunnel_problem: None,
            is_clean: false,
        })
    }

    pub fn read_again(&mut self) {
        self.known = None;
    }

    pub fn write(&mut self, plan: Plan, own: &OwnNode, residents: &Residents) -> Result<()> {
        let has_table = packet_path::families().all(|family| self.table.get(family).is_some());
        if has_table && self.known.is_some() && self.plan.as_ref() == Some(&plan) {
            self.leased = residents.addresses();
            return self.attach_programs(&plan, residents);
        }
        self.is_clean = false;
        let old = self.plan.take();
        let known =
            self.known.take().filter(|_| old.as_ref().is_some_and(|it| (it.end, it.mtu) == (plan.end, plan.mtu)));
        // Neither the tunnel's failure nor the protection's may keep the table out, or the pods would leave as before.
        let (preparation, present) = match known {
            Some(present) => (Ok(()), present),
            None => (self.prepare_tunnel(&plan), self.read(&plan)?),
        };
        self.tunnel_problem = preparation.as_ref().err().map(|error| format!("{error:#}"));
        let wanted = Paths::of(&plan, self.tunnel);
        self.netlink.close_egress_paths(&present, &wanted)?;
        let protection = self.protect_own_addresses(&plan, own);
        for family in packet_path::families() {
            self.table.write(family, |nftables| EgressTable::load(nftables, family, &plan), |it| it.update(&plan))?;
        }
        // Before the new paths open, since afterwards a new connection would look like an old one.
        if !has_table || old.as_ref().is_none_or(|old| self.may_outdate(old, &plan, residents)) {
            self.end_connections(&plan, own)?;
        }
        self.netlink.open_egress_paths(&present, &wanted)?;
        let outcome = preparation.and(protection);
        self.known = outcome.is_ok().then_some(wanted);
        self.gateways = gateways(&plan);
        self.leased = residents.addresses();
        self.attach_programs(&plan, residents)?;
        self.plan = Some(plan);
        outcome
    }

    /// A tunnel that is running stays in use, even if its preparation has just failed.
    fn read(&mut self, plan: &Plan) -> Result<Paths> {
        let routed = self.netlink.routed_links()?;
        let links = self.netlink.links()?.into_iter().filter(|it| routed.contains(&it.index) && may_lead_outside(it));
        self.uplinks = links.map(|link| (link.index, link.name)).collect();
        self.tunnel = self.netlink.fitting_egress_tunnel(plan)?.filter(|link| link.up).map(|link| link.index);
        Ok(self.netlink.egress_paths()?)
    }

    fn prepare_tunnel(&mut self, plan: &Plan) -> Result<()> {
        let link = self.netlink.make_egress_tunnel(plan)?;
        let placement = [(link.index, (tunnel::LINK.into(), BackstopProgram::FromEgressTunnel))];
        self.backstop.attach(&placement.into(), &mut self.netlink)?;
        Ok(self.netlink.start_egress_tunnel(&link, plan)?)
    }

    /// Where an address is on one of the node's links, other traffic must not get it, and answers come in there.
    fn protect_own_addresses(&mut self, plan: &Plan, own: &OwnNode) -> Result<()> {
        let mut shunned = BTreeSet::new();
        for (address, _, exit) in plan.held().filter(|(.., exit)| exit.is_own) {
            match (address, own.topology.place(address)) {
                (IpAddr::V6(address), _) => _ = shunned.insert(address),
                (_, Some((link, _))) if !exit.routes.is_empty() => sysctl::loosen_reverse_path(&link.name)?,
                _ => {}
            }
        }
        if packet_path::has_family(Family::V6) {
            self.netlink.shun_sources(&shunned)?;
        }
        Ok(())
    }

    /// A pod that has just come or gone has no connections.
    fn may_outdate(&self, old: &Plan, new: &Plan, residents: &Residents) -> bool {
        let mut staying = self.leased.iter().filter(|&&ip| residents.at(ip).is_some());
        let has_new_way = old.lanes.iter().any(|(address, lane)| new.lanes.get(address) != Some(lane));
        has_new_way || old.inside != new.inside || staying.any(|ip| old.pods.get(ip) != new.pods.get(ip))
    }

    fn end_connections(&self, plan: &Plan, own: &OwnNode) -> Result<()> {
        let mut moved = gateways(plan);
        moved.retain(|address, new| self.gateways.get(address).is_some_and(|old| old != new));
        let moved = moved.into_keys().collect();
        connections::end_outdated(plan, &moved, &own.topology.own_addresses, self.table.nftables.announcer())
    }

    fn attach_programs(&mut self, plan: &Plan, residents: &Residents) -> Result<()> {
        let pods =
            residents.selected_links().into_iter().map(|(it, name)| (it, name, BackstopProgram::FromSelectedPod));
        let tunnel = self.tunnel.map(|index| (index, tunnel::LINK, BackstopProgram::FromEgressTunnel));
        let uplinks = self.uplinks.iter().filter(|_| plan.held().next().is_some());
        let uplinks = uplinks.map(|(&index, name)| (index, name.as_str(), BackstopProgram::LeavingGateway));
        let all = pods.chain(tunnel).chain(uplinks);
        let wanted: Placements = all.map(|(index, name, program)| (index, (name.into(), program))).collect();
        self.backstop.attach(&wanted, &mut self.netlink)?;
        self.backstop.retain(&wanted, &mut self.netlink)
    }

    /// For a node that has no part in any address.
    pub fn remove(&mut self) -> Result<()> {
        if self.is_clean {
            return Ok(());
        }
        self.plan = None;
        self.known = None;
        self.tunnel_problem = None;
        self.gateways.clear();
        let had_part = self.table.nftables.has_table(TABLE.name)? || self.netlink.link(tunnel::LINK)?.is_some();
        if had_part {
            self.backstop.remove()?;
            self.netlink.remove_egress_paths()?;
            // The table still resets the connections that end now.
            connections::end_all(self.table.nftables.announcer())?;
        }
        for family in packet_path::families() {
            self.table.remove(family)?;
            self.table.nftables.remove(family, egress::STANDBY)?;
        }
        if had_part {
            connections::end_all(self.table.nftables.announcer())?;
        }
        self.is_clean = true;
        Ok(())
    }
}

/// Those on other nodes, by the egress address.
fn gateways(plan: &Plan) -> BTreeMap<IpAddr, IpAddr> {
    let gateway = |(&address, lane): (&IpAddr, &Lane)| match lane.way {
        Way::Tunnel(end) => Some((address, end)),
        Way::Nowhere | Way::Here(_) => None,
    };
    plan.lanes.iter().filter_map(gateway).collect()
}
