//! Asks a link's neighbours whether they have an address, as RFC 5227 and RFC 4862 do, and announces addresses.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use etherparse::{EtherType, Ethernet2Header, Ipv6Header};
use libc::{BPF_B, BPF_JEQ};
use nodeweir_model::floating::Heard;
use nodeweir_model::{Family, Mac};
use socket2::{SockFilter, Socket};

use crate::discovery::{self, NEIGHBOUR_ADVERTISEMENT};
use crate::frames::Frame;
use crate::packet_socket::{self, drain, jump, keep, load, only_of_link};
use crate::{Error, Link};

/// The RFCs wait for seconds, which every pod's start would pay. A neighbour answers within milliseconds.
const ROUNDS: usize = 3;
const ROUND_TIME: Duration = Duration::from_millis(100);

pub struct AddressProbe {
    name: String,
    mac: Mac,
    /// It sends all frames.
    arp: Socket,
    ndp: Socket,
}

impl AddressProbe {
    /// `link` is in this thread's namespace.
    pub fn open(link: &Link) -> Result<Self, Error> {
        let open = || {
            let arp = packet_socket::open(link.index, EtherType::ARP.0, &only_of_link(link.index))?;
            let ndp = packet_socket::open(link.index, EtherType::IPV6.0, &only_advertisements(link.index))?;
            Ok(Self { name: link.name.clone(), mac: link.mac, arp, ndp })
        };
        open().map_err(Error::during(format_args!("open a packet socket on {}", link.name)))
    }

    /// Each of the `addresses` that another machine has, with that machine.
    pub fn find_holders(&self, addresses: &[IpAddr]) -> Result<BTreeMap<IpAddr, Mac>, Error> {
        // Some clouds answer for every address. No machine has these two, so whoever answers for them does not count.
        let nobodys: [IpAddr; 2] = [[192, 0, 0, 170].into(), [0x100, 0, 0, 0, 0, 0, 0, 1].into()];
        let controls = nobodys.into_iter().filter(|&it| addresses.iter().any(|&ip| Family::of(it).has(ip)));
        let asked: Vec<IpAddr> = addresses.iter().copied().chain(controls).collect();
        let mut answers = Vec::new();
        for _ in 0..ROUNDS {
            self.send(asked.iter().filter_map(|&ip| discovery::probe(self.mac, Family::of(ip).unspecified(), ip)))?;
            std::thread::sleep(ROUND_TIME);
            answers.extend(self.answers().into_iter().filter(|(ip, from)| asked.contains(ip) && *from != self.mac));
        }
        let is_proxy = |mac: Mac| answers.iter().any(|(ip, from)| *from == mac && nobodys.contains(ip));
        Ok(answers.iter().copied().filter(|&(_, from)| !is_proxy(from)).collect())
    }

    pub fn announce(&self, addresses: &[IpAddr]) -> Result<(), Error> {
        self.send(addresses.iter().flat_map(|&ip| discovery::announcements(self.mac, ip, ip)))
    }

    fn send(&self, mut frames: impl Iterator<Item = Frame>) -> Result<(), Error> {
        let send = |frame: Frame| match self.arp.send(&frame.bytes(self.mac)) {
            // A full queue has lost the frame, as the wire might.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Ok(()),
            outcome => outcome.map(drop),
        };
        let outcome: io::Result<()> = frames.try_for_each(send);
        outcome.map_err(Error::during(format_args!("send on {}", self.name)))
    }

    fn answers(&self) -> Vec<(IpAddr, Mac)> {
        let mut heard = Vec::new();
        drain(&self.arp, |frame| heard.extend(frame.get(Ethernet2Header::LEN..).and_then(discovery::read_arp)));
        drain(&self.ndp, |frame| heard.extend(frame.get(ICMPV6_HEADER..).and_then(discovery::read_ndp)));
        let answer = |it| if let Heard::Answer { from, address } = it { Some((address, from)) } else { None };
        heard.into_iter().filter_map(answer).collect()
    }
}

const ICMPV6_HEADER: usize = Ethernet2Header::LEN + Ipv6Header::LEN;

/// Keeps the kernel from copying the link's other IPv6 traffic to us.
fn only_advertisements(link: u32) -> Vec<SockFilter> {
    const NEXT_HEADER: i32 = Ethernet2Header::LEN as i32 + 6;
    let is_advertisement = [
        load(BPF_B, NEXT_HEADER),
        jump(BPF_JEQ, libc::IPPROTO_ICMPV6 as u32, 0, 2),
        load(BPF_B, ICMPV6_HEADER as i32),
        jump(BPF_JEQ, NEIGHBOUR_ADVERTISEMENT.into(), 1, 0),
        keep(0),
    ];
    is_advertisement.into_iter().chain(only_of_link(link)).collect()
}
