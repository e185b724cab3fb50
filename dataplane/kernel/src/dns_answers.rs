//! Copies the DNS answers that some pods get to the agent. It changes no packet, and stops none.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use nodeweir_link::netlink::Socket;
use nodeweir_link::packet_path::{DNS_ANSWERS, log_group};
use nodeweir_model::{Family, Protocol};

use crate::nft::Field::{Destination, Source, SourcePort};
use crate::nft::{Batch, Chain, Holds, Hook, Rule, Set, TableId, Value, Verdict};
use crate::{Error, Nftables, nflog};

pub const TABLE: &str = "nodeweir-dns-answers";

const PODS: Set = Set::new("pods", &[Destination], Holds::Keys);
const METER: Set = Set::new("answers", &[Destination], Holds::Records);
/// Of one pod's address. The rest of its answers pass without a copy.
const COPIES_A_SECOND: u32 = 200;
const COPIED_BYTES: u32 = 4096;

/// After an error the table is in an unknown state: drop this value and load again.
pub struct AnswerTable {
    nftables: Nftables,
    table: TableId,
    /// The addresses at which pods ask the cluster DNS and the cache.
    pub servers: Vec<IpAddr>,
    pods: BTreeSet<IpAddr>,
}

impl AnswerTable {
    pub fn load(
        nftables: Nftables,
        family: Family,
        servers: Vec<IpAddr>,
        pods: &BTreeSet<IpAddr>,
    ) -> Result<Self, Error> {
        let table = TableId { family, name: TABLE };
        let rule = || Rule::new(family);
        let mut rules = vec![
            rule().other_port_than(SourcePort, 53).then(Verdict::Accept),
            // Nobody has asked for it. A cache's answers may be untracked, so the reply direction cannot be required.
            rule().in_original_direction().then(Verdict::Accept),
        ];
        for &server in &servers {
            // Over TCP, a pod could choose where a segment begins, and so pass a record's text off as an answer.
            let from_server = || rule().protocol(Protocol::Udp).in_range(Source, server.into());
            let answer = || from_server().in_set(&PODS, &[Destination]);
            rules.push(answer().exceeds(&METER, COPIES_A_SECOND, 5 * COPIES_A_SECOND).then(Verdict::Accept));
            rules.push(answer().log(log_group::DNS_ANSWERS, "answer"));
        }
        let chains = [Chain::filter("answers-to-pods", Hook::Postrouting, DNS_ANSWERS, rules)];
        let fill = |batch: &mut Batch| batch.change_keys(&PODS, &BTreeSet::new(), pods, key);
        nftables.replace(table, &[PODS, METER], &chains, fill)?;
        Ok(Self { nftables, table, servers, pods: pods.clone() })
    }

    pub fn update(&mut self, pods: &BTreeSet<IpAddr>) -> Result<(), Error> {
        if *pods == self.pods {
            return Ok(());
        }
        let old = std::mem::replace(&mut self.pods, pods.clone());
        let mut batch = Batch::new(self.table);
        batch.harmless(|batch| batch.change_keys(&PODS, &old, pods, key));
        self.nftables.commit(batch)
    }
}

fn key(pod: &IpAddr) -> Value {
    (*pod).into()
}

pub struct AnswerLog(Socket);

impl AsFd for AnswerLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AnswerLog {
    pub fn open() -> Result<Self, Error> {
        nflog::listen(log_group::DNS_ANSWERS, COPIED_BYTES).map(Self)
    }

    /// Gives `take` the pod and the message of at most `limit` of the answers that wait, and does not wait for more.
    pub fn read(&mut self, limit: usize, mut take: impl FnMut(IpAddr, &[u8])) -> Result<(), Error> {
        let read = self.0.receive(limit, |logged| {
            let packet = logged.attributes().get(libc::NFULA_PAYLOAD as u16);
            if let Some((pod, message)) = packet.and_then(|packet| answer(packet.0)) {
                take(pod, message);
            }
        });
        read.map(drop).map_err(Error::during("read the copies of DNS answers"))
    }
}

fn answer(packet: &[u8]) -> Option<(IpAddr, &[u8])> {
    let LaxSlicedPacket { net, transport, .. } = LaxSlicedPacket::from_ip(packet).ok()?;
    let pod = match net? {
        LaxNetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
        LaxNetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
        LaxNetSlice::Arp(_) => return None,
    };
    match transport? {
        TransportSlice::Udp(udp) => Some((pod, udp.payload())),
        _ => None,
    }
}
