//! Finds out with pings whether pods' packets get to other nodes, and how large they may be.
//!
//! A ping from this node's pod gateway to another's takes the routes and the tunnel that pods take, and meets no
//! policy. It needs nothing of the other node's agent.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

/// The size of a small packet.
const SMALL: u32 = 100;
/// An MTU is found as a multiple of this. Some links pass a few bytes more than they promise.
const STEP: u32 = 10;
/// The most sizes that one round tries on a way, and the most ways whose MTU is searched.
const SIZES_IN_A_ROUND: u32 = 32;
const SEARCHES: usize = 8;

/// The way to one pod range of another Node.
#[derive(Clone, Debug)]
pub struct Way {
    /// This node's own gateway. It has none before its first pod, unless it has a tunnel.
    pub source: Option<IpAddr>,
    pub range: IpNet,
    pub gateway: IpAddr,
    /// The Node's address that the way leads through, and all that it has.
    pub node: IpAddr,
    pub node_addresses: Vec<IpAddr>,
    pub is_tunnel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ping {
    /// `None` leaves the choice to the kernel.
    pub source: Option<IpAddr>,
    pub destination: IpAddr,
    /// With the IP header. The packet is never fragmented.
    pub size: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Echo,
    Unreachable { reporter: IpAddr },
}

pub trait Prober {
    type Error;

    /// Sends the pings, some times over if need be, and returns the replies that come within a short time.
    fn exchange(&mut self, pings: &[Ping]) -> Result<BTreeMap<Ping, Reply>, Self::Error>;

    /// Waits until a node that limits the rate of its ICMP errors may send one again.
    fn rest(&mut self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reachability {
    Works,
    /// Small packets arrive. The Node answers no ping, so large ones were not tried.
    WorksUnmeasured,
    /// Only small packets arrive. `mtu` is the largest size that does, if it was searched.
    Narrow {
        mtu: Option<u32>,
    },
    /// The Node answers at its own address only.
    PodsAreSilent,
    AllIsSilent,
}

impl Reachability {
    pub fn is_silent(self) -> bool {
        matches!(self, Self::PodsAreSilent | Self::AllIsSilent)
    }
}

impl Way {
    fn to_pods(&self, destination: IpAddr) -> Ping {
        Ping { source: self.source, destination, size: SMALL }
    }

    fn to_node(&self) -> Ping {
        Ping { source: None, destination: self.node, size: SMALL }
    }

    /// No pod has a range's first address, so the Node's routes refuse this before its firewall sees it.
    fn to_nobody(&self) -> Ping {
        self.to_pods(self.range.network())
    }

    fn has_arrived(&self, reply: Option<&Reply>) -> bool {
        match reply {
            Some(Reply::Unreachable { reporter }) => {
                self.range.contains(reporter) || self.node_addresses.contains(reporter)
            }
            reply => reply.is_some(),
        }
    }
}

/// The condition of each way, for pods whose MTU is `full`. It takes at most six exchanges and one rest.
pub fn survey<P: Prober>(ways: &[Way], full: u32, prober: &mut P) -> Result<Vec<Reachability>, P::Error> {
    let mut replies =
        prober.exchange(&Vec::from_iter(ways.iter().flat_map(|it| [it.to_pods(it.gateway), it.to_node()])))?;
    // A Node may have no gateway yet, or a firewall that drops pings.
    let silent = ways.iter().filter(|way| !way.has_arrived(replies.get(&way.to_pods(way.gateway))));
    let last_tries: Vec<_> = silent.map(Way::to_nobody).collect();
    if !last_tries.is_empty() {
        prober.rest();
        replies.extend(prober.exchange(&last_tries)?);
    }

    // For each way, a ping that is echoed and so can be made larger, or else its condition.
    let echoes = |ping: Ping| replies.get(&ping) == Some(&Reply::Echo);
    let measurable = |way: &Way| {
        let has_arrived = [way.to_pods(way.gateway), way.to_nobody()].iter().any(|it| way.has_arrived(replies.get(it)));
        match (has_arrived, echoes(way.to_node())) {
            _ if echoes(way.to_pods(way.gateway)) => Ok(way.to_pods(way.gateway)),
            // Without a tunnel, a packet for the Node crosses the same links as one for its pods.
            (true, true) if !way.is_tunnel => Ok(way.to_node()),
            (true, _) => Err(Reachability::WorksUnmeasured),
            (false, true) => Err(Reachability::PodsAreSilent),
            (false, false) => Err(Reachability::AllIsSilent),
        }
    };
    let pings: Vec<_> = ways.iter().map(measurable).collect();
    let large = prober.exchange(&Vec::from_iter(pings.iter().flatten().map(|&ping| Ping { size: full, ..ping })))?;
    let is_narrow = |ping: &&Ping| large.get(&Ping { size: full, ..**ping }) != Some(&Reply::Echo);
    let mtus = search(pings.iter().flatten().filter(is_narrow).take(SEARCHES), full, prober)?;
    let condition = |ping: &Result<Ping, Reachability>| match ping {
        Ok(ping) if is_narrow(&ping) => Reachability::Narrow { mtu: mtus.get(ping).copied() },
        Ok(_) => Reachability::Works,
        Err(condition) => *condition,
    };
    Ok(pings.iter().map(condition).collect())
}

/// The largest size below `full` at which each ping is echoed.
fn search<'a, P: Prober>(
    pings: impl Iterator<Item = &'a Ping>,
    full: u32,
    prober: &mut P,
) -> Result<BTreeMap<Ping, u32>, P::Error> {
    let mut largest: BTreeMap<_, _> = pings.map(|&ping| (ping, SMALL)).collect();
    let mut stride = STEP * SIZES_IN_A_ROUND.pow((full / STEP).max(1).ilog(SIZES_IN_A_ROUND));
    while stride >= STEP && !largest.is_empty() {
        let larger = |(&ping, &known): (&Ping, &u32)| {
            let sizes = (1..SIZES_IN_A_ROUND).map(move |count| known + count * stride).take_while(|&size| size < full);
            sizes.map(move |size| Ping { size, ..ping })
        };
        let replies = prober.exchange(&Vec::from_iter(largest.iter().flat_map(larger)))?;
        for (echoed, _) in replies.into_iter().filter(|(_, reply)| *reply == Reply::Echo) {
            largest.entry(Ping { size: SMALL, ..echoed }).and_modify(|known| *known = echoed.size.max(*known));
        }
        stride /= SIZES_IN_A_ROUND;
    }
    Ok(largest)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary::seeded;

    #[derive(Debug)]
    struct Simulated {
        way: Way,
        carries_pods: bool,
        has_gateway: bool,
        answers_pings: bool,
        mtu: u32,
        /// The Node's allowance of ICMP errors.
        may_report: bool,
        exchanges: u32,
    }

    impl Prober for Simulated {
        type Error = Infallible;

        fn exchange(&mut self, pings: &[Ping]) -> Result<BTreeMap<Ping, Reply>, Infallible> {
            self.exchanges += 1;
            let reply = |ping: &Ping| match ping.destination {
                _ if ping.size > self.mtu => None,
                ip if ip == self.way.node => self.answers_pings.then_some(Reply::Echo),
                // A router on the way may refuse it, which proves nothing.
                _ if !self.carries_pods => Some(Reply::Unreachable { reporter: [192, 0, 2, 1].into() }),
                ip if ip == self.way.gateway && self.has_gateway => self.answers_pings.then_some(Reply::Echo),
                _ => self.may_report.then_some(Reply::Unreachable { reporter: self.way.node }),
            };
            Ok(pings.iter().filter_map(|ping| Some((*ping, reply(ping)?))).collect())
        }

        fn rest(&mut self) {
            self.may_report = true;
        }
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn the_survey_finds_what_the_network_is_like(
            [is_tunnel, carries_pods, has_gateway, answers_pings, may_report] in any::<[bool; 5]>(),
            full in prop_oneof![1280..=1500_u32, 1280..=65535_u32],
            percent in 10..150_u32,
        ) {
            let range = "10.0.1.0/24".parse().unwrap();
            let gateway = [10, 0, 1, 1].into();
            let node = [192, 0, 2, 9].into();
            let way = Way { source: None, range, gateway, node, node_addresses: vec![node], is_tunnel };
            let ways = [way.clone()];
            let mtu = full * percent / 100;
            let mut network =
                Simulated { way, carries_pods, has_gateway, answers_pings, mtu, may_report, exchanges: 0 };
            let expected = match (carries_pods, answers_pings) {
                (false, true) => Reachability::PodsAreSilent,
                (false, false) => Reachability::AllIsSilent,
                _ if !answers_pings || is_tunnel && !has_gateway => Reachability::WorksUnmeasured,
                _ if mtu < full => Reachability::Narrow { mtu: Some(mtu - mtu % 10) },
                _ => Reachability::Works,
            };
            prop_assert_eq!(survey(&ways, full, &mut network), Ok(vec![expected]));
            prop_assert!(network.exchanges <= 6);
        }
    }
}
