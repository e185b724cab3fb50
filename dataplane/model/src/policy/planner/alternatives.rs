//! What would become of connections that differ from a given one in their port, or in their server.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Instant;

use super::Planner;
use crate::policy::set::following;
use crate::policy::{Clause, Connection, Content, Decision, Gate, Path, Ports, Reason};
use crate::{Family, Protocol};

/// Bounds the time of one question.
const MOST_TRIALS: usize = 2000;

impl Planner {
    /// The ports at which the gate admits the client to the connection's server, in order. It may omit high ones.
    pub fn open_ports(&self, gate: Gate, connection: Connection, now: Instant) -> Vec<(Protocol, RangeInclusive<u16>)> {
        let server = connection.server.ip();
        let subject = if gate.path == Path::Ingress { server } else { connection.client };
        let named = self.owners.owner(server).into_iter().flat_map(|owner| &owner.pod.named_ports);
        let mut ranges = Vec::from_iter(named.map(|&(_, _, port)| port..=port));
        for clause in self.reachable_clauses(gate, subject) {
            match &clause.ports {
                Ports::Range(_, range) => ranges.push(range.clone()),
                Ports::In(_, set) if let Content::Ports(listed) = &set.content => ranges.extend_from_slice(listed),
                Ports::In(..) | Ports::Any => {}
            }
        }
        // The verdict is the same from each of these to the next.
        let bounds = ranges.iter().flat_map(|range| [Some(*range.start()), range.end().checked_add(1)]).flatten();
        let starts = Vec::from_iter(BTreeSet::from_iter(bounds.chain([1]).filter(|&port| port > 0)));

        let mut open: Vec<(Protocol, RangeInclusive<u16>)> = Vec::new();
        for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
            for (index, &start) in starts.iter().enumerate().take(MOST_TRIALS) {
                let trial = Connection { server: (server, start).into(), protocol, ..connection };
                if self.judge(gate, trial, now).is_some_and(|decision| !decision.allowed) {
                    continue;
                }
                let end = starts.get(index + 1).map_or(u16::MAX, |next| next - 1);
                match open.last_mut() {
                    Some((its, last)) if *its == protocol && *last.end() == start - 1 => *last = *last.start()..=end,
                    _ => open.push((protocol, start..=end)),
                }
            }
        }
        open
    }

    /// Each decision that the client's egress has for some address outside the cluster that it has not learnt.
    /// `None` stands for an address about which no policy has a say.
    pub fn outside_decisions(
        &self,
        gate: Gate,
        client: IpAddr,
        protocol: Protocol,
        port: u16,
    ) -> Vec<Option<Decision>> {
        let family = Family::of(client);
        let mut starts = BTreeSet::from([family.unspecified()]);
        for set in self.reachable_clauses(gate, client).into_iter().flat_map(Clause::sets) {
            let ranges = set.address_ranges();
            starts.extend(ranges.iter().flat_map(|range| [Some(*range.start()), following(*range.end())]).flatten());
        }
        let now = Instant::now();
        let of_nodes: HashSet<&IpAddr> = self.cluster.nodes().flat_map(|node| &node.addresses).collect();
        let is_known = |ip: &IpAddr| {
            of_nodes.contains(ip) || self.owners.owner(*ip).is_some() || self.learnt.lock().has((client, *ip))
        };
        let mut decisions = Vec::new();
        for start in starts.into_iter().filter(|&ip| family.has(ip)).take(MOST_TRIALS) {
            let Some(server) = std::iter::successors(Some(start), |&ip| following(ip)).find(|ip| !is_known(ip)) else {
                continue;
            };
            let decision = self.judge(gate, Connection { client, server: (server, port).into(), protocol }, now);
            let is_about_pods = decision.as_ref().is_some_and(|it| matches!(it.reason, Reason::UnknownPeer(_)));
            if !is_about_pods && !decisions.contains(&decision) {
                decisions.push(decision);
            }
        }
        decisions
    }

    /// The clauses of the pod's chain at this gate, and of those that it leads to.
    fn reachable_clauses(&self, gate: Gate, subject: IpAddr) -> Vec<&Clause> {
        let mut chains = Vec::from_iter(self.gates.get(&(gate, subject)).map(|it| &it.chain));
        let mut seen = HashSet::new();
        let mut clauses = Vec::new();
        while let Some(chain) = chains.pop() {
            for clause in chain.clauses(Family::of(subject)) {
                clauses.push(clause);
                chains.extend(clause.verdict.chain().filter(|next| seen.insert(next.id)));
            }
        }
        clauses
    }
}
