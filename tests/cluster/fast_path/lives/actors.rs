//! The two ends of a connection, which play a script with packets of their own making, and note what they get.

use std::net::SocketAddr;

use etherparse::{IpHeaders, IpNumber, Ipv6RawExtHeader, TcpHeader, TcpOptionElement};
use fastrand::Rng;

use super::script::{Event, SequencePosition, Side};
use crate::fast_path::raw::{self, Arrival, Barrier, Wire};

const LONGEST: u32 = 1000;
const FAR: u32 = 1 << 30;

struct End<'a> {
    wire: &'a Wire,
    own: SocketAddr,
    /// The other end, as this one sees it.
    peer: SocketAddr,
    next: u32,
    acknowledged: u32,
    window: u16,
    scale: u8,
}

pub struct ScriptedConnection<'a> {
    ends: [End<'a>; 2],
    barrier: &'a Barrier,
    dice: Rng,
    has_timestamps: bool,
    /// The transcript counts each end's sequence numbers from here, since connections warm up for different times.
    origins: [u32; 2],
    /// All that has arrived at either end, and the events that led to it.
    pub transcript: Vec<String>,
    pub ordinary_segments: usize,
}

impl<'a> ScriptedConnection<'a> {
    /// The client sends from `from` to `to`, which leads to `server`.
    pub fn open(wires: [&'a Wire; 2], [from, to, server]: [SocketAddr; 3], barrier: &'a Barrier, seed: u64) -> Self {
        let mut dice = Rng::with_seed(seed);
        let mut end = |wire, own| {
            let (scale, window) = dice.choice([(0, 6000), (0, 60_000), (2, 5000), (7, 502), (7, 30_000)]).unwrap();
            End { wire, own, peer: to, next: 0, acknowledged: 0, window, scale }
        };
        let ends = [end(wires[0], from), end(wires[1], server)];
        let has_timestamps = dice.bool();
        let mut this =
            Self { ends, barrier, dice, has_timestamps, origins: [0; 2], transcript: Vec::new(), ordinary_segments: 0 };
        // The sequence numbers wrap round during most lives.
        this.ends.iter_mut().for_each(|end| end.next = 0_u32.wrapping_sub(10_000));
        this.ignore_others();
        for side in [0, 1] {
            this.send(side, this.syn(side), 0);
            this.ends[side].next += 1;
            this.ends[1 - side].peer = this.ends[1 - side].wire.receive().source;
        }
        this
    }

    /// The client's address before and after any translation.
    pub fn clients(&self) -> [SocketAddr; 2] {
        [self.ends[0].own, self.ends[1].peer]
    }

    /// Leaves the dice alone, and can be repeated.
    pub fn warm_up(&mut self) {
        self.ignore_others();
        (0..24).for_each(|turn| self.say(turn % 2, 1));
        self.origins = self.ends.each_ref().map(|end| end.next);
        self.transcript.clear();
        self.ordinary_segments = 0;
    }

    /// The taps of paths that share a host also hear each other's connections.
    fn ignore_others(&self) {
        self.ends.iter().for_each(|end| drop(end.wire.take()));
    }

    pub fn play(&mut self, events: &[Event]) {
        self.ignore_others();
        events.iter().for_each(|&event| self.act(event));
    }

    fn act(&mut self, event: Event) {
        self.transcript.push(format!("{event:?}"));
        match event {
            Event::Talk(segments) => (0..segments).for_each(|_| self.talk()),
            Event::Stream(side, segments) => (0..segments / 2).for_each(|_| self.stream(side)),
            Event::Settle => self.settle(),
            Event::Unanswered(side, retransmissions) => {
                self.make_room(side);
                let header = self.header(side, SequencePosition::Next);
                self.say(side, 100);
                (0..retransmissions).for_each(|_| self.attempt(side, header.clone(), 100));
            }
            Event::Reset(side, place) => {
                let header = TcpHeader { rst: true, ack: self.dice.bool(), ..self.header(side, place) };
                self.attempt(side, header, 0);
            }
            Event::Fin(side, place) => {
                self.attempt(side, TcpHeader { fin: true, ..self.header(side, place) }, 0);
                self.advance(side, matches!(place, SequencePosition::Next).into());
            }
            Event::Repeat(side, times) => {
                (0..times).for_each(|_| self.attempt(side, self.header(side, SequencePosition::Next), 0))
            }
            Event::KeepAlive(side, times) => {
                self.settle();
                (0..times).for_each(|_| self.attempt(side, self.header(side, SequencePosition::Stale), 0));
            }
            Event::ZeroWindow(side) => {
                self.attempt(side, TcpHeader { window_size: 0, ..self.header(side, SequencePosition::Next) }, 0);
            }
            Event::Loss(side) => self.lose(side),
            Event::StrayData(side, place) => self.attempt(side, self.header(side, place), 10),
            Event::StrayAck(side) => {
                let header = self.header(side, SequencePosition::Next);
                let acknowledgment_number = header.acknowledgment_number.wrapping_add(FAR);
                self.attempt(side, TcpHeader { acknowledgment_number, ..header }, 0);
            }
            Event::Options(side) => self.say_oddly(side, |packet| vec![packet], with_options),
            Event::Fragments(side) => self.say_oddly(side, fragments, |ip| ip),
            Event::Reconnect { is_answered } => self.reconnect(is_answered),
        }
    }

    fn talk(&mut self) {
        let side = self.dice.usize(..2);
        let length = if self.dice.bool() { self.dice.u32(1..10) } else { self.dice.u32(1..LONGEST) };
        self.make_room(side);
        // A receiver's window grows now and then.
        self.ends[side].window += if self.dice.u8(..50) == 0 { 20 } else { 0 };
        self.say(side, length);
    }

    /// Data, of which the other end acknowledges about every second segment.
    fn stream(&mut self, side: Side) {
        self.make_room(side);
        self.say(side, LONGEST);
        if self.dice.bool() {
            self.say(1 - side, 0);
        }
    }

    fn make_room(&mut self, side: Side) {
        let receiver = &self.ends[1 - side];
        let in_flight = self.ends[side].next.wrapping_sub(receiver.acknowledged);
        if in_flight + 3 * LONGEST > u32::from(receiver.window) << receiver.scale {
            self.say(1 - side, 0);
        }
    }

    fn settle(&mut self) {
        for side in [0, 1] {
            if self.ends[side].acknowledged != self.ends[1 - side].next {
                self.say(side, 0);
            }
        }
    }

    fn lose(&mut self, side: Side) {
        self.settle();
        let lost = self.header(side, SequencePosition::Next);
        self.advance(side, 100);
        self.say(side, 100);
        let end = self.ends[side].next;
        let mut selective = self.header(1 - side, SequencePosition::Next);
        selective
            .set_options(&[TcpOptionElement::SelectiveAcknowledgement((end.wrapping_sub(100), end), [None; 3])])
            .unwrap();
        self.attempt(1 - side, selective, 0);
        self.attempt(side, lost, 100);
    }

    fn reconnect(&mut self, is_answered: bool) {
        for side in 0..=usize::from(is_answered) {
            self.advance(side, FAR / 4);
            self.attempt(side, self.syn(side), 0);
            self.advance(side, 1);
        }
        if is_answered {
            (0..6).for_each(|turn| self.say(turn % 2, 1));
        }
    }

    fn advance(&mut self, side: Side, length: u32) {
        self.ends[side].next = self.ends[side].next.wrapping_add(length);
    }

    fn header(&self, side: Side, place: SequencePosition) -> TcpHeader {
        let end = &self.ends[side];
        let sequence = match place {
            SequencePosition::Next => end.next,
            SequencePosition::Acknowledged => self.ends[1 - side].acknowledged,
            SequencePosition::Stale => self.ends[1 - side].acknowledged.wrapping_sub(1),
            SequencePosition::InWindow => end.next.wrapping_add(500),
            SequencePosition::FarAhead => end.next.wrapping_add(FAR),
            SequencePosition::FarBehind => end.next.wrapping_sub(FAR),
        };
        let mut header = TcpHeader::new(0, 0, sequence, end.window);
        header.ack = true;
        header.acknowledgment_number = end.acknowledged;
        if self.has_timestamps {
            header
                .set_options(&[TcpOptionElement::Noop, TcpOptionElement::Noop, TcpOptionElement::Timestamp(1, 1)])
                .unwrap();
        }
        header
    }

    /// The client's SYN, or the server's answer.
    fn syn(&self, side: Side) -> TcpHeader {
        let mut header = TcpHeader { syn: true, ack: side == 1, ..self.header(side, SequencePosition::Next) };
        header.acknowledgment_number = self.ends[0].next;
        let scale = TcpOptionElement::WindowScale(self.ends[side].scale);
        header.set_options(&[scale, TcpOptionElement::SelectiveAcknowledgementPermitted]).unwrap();
        header
    }

    /// An ordinary segment, which acknowledges all.
    fn say(&mut self, side: Side, length: u32) {
        self.ends[side].acknowledged = self.ends[1 - side].next;
        self.attempt(side, self.header(side, SequencePosition::Next), length);
        self.advance(side, length);
        self.ordinary_segments += 1;
    }

    fn say_oddly(&mut self, side: Side, cut: fn(Vec<u8>) -> Vec<Vec<u8>>, edit: fn(IpHeaders) -> IpHeaders) {
        self.make_room(side);
        self.ends[side].acknowledged = self.ends[1 - side].next;
        let End { wire, own, peer, .. } = self.ends[side];
        let ip = edit(raw::ip_header(own.ip(), peer.ip()));
        let packet = raw::segment(ip, own, peer, self.header(side, SequencePosition::Next), &[0; 100]);
        cut(packet).iter().for_each(|piece| wire.send(piece, peer.ip()));
        self.listen();
        self.advance(side, 100);
        // Fragments have no line in the transcript, so let the answer show that conntrack has taken them.
        self.say(1 - side, 0);
    }

    fn send(&self, side: Side, header: TcpHeader, length: u32) {
        let End { wire, own, peer, .. } = self.ends[side];
        let ip = raw::ip_header(own.ip(), peer.ip());
        wire.send(&raw::segment(ip, own, peer, header, &vec![0; length as usize]), peer.ip());
    }

    fn attempt(&mut self, side: Side, header: TcpHeader, length: u32) {
        self.send(side, header, length);
        self.listen();
    }

    fn listen(&mut self) {
        self.barrier.wait();
        for side in [0, 1] {
            for Arrival { source, destination, tcp, .. } in self.ends[side].wire.take() {
                let (tcp, length) = tcp.expect("nothing here sends UDP");
                let end = &mut self.ends[side];
                let flags = [(tcp.syn, 'S'), (tcp.fin, 'F'), (tcp.rst, 'R'), (tcp.ack, 'A')];
                let flags = String::from_iter(flags.iter().filter(|it| it.0).map(|it| it.1));
                let sequence = tcp.sequence_number.wrapping_sub(self.origins[1 - side]) as i32;
                let ack = tcp.ack.then(|| tcp.acknowledgment_number.wrapping_sub(self.origins[side]) as i32);
                // A new entry has a new masqueraded port. An untranslated packet has another address.
                let addresses = match (source == end.peer, destination == end.own) {
                    (true, true) => "as before".to_owned(),
                    _ => format!("from {} to {}", source.ip(), destination.ip()),
                };
                if tcp.syn && side == 1 {
                    end.peer = source;
                }
                let window = tcp.window_size;
                self.transcript
                    .push(format!("  {side} gets {flags} {sequence}+{length} {ack:?} {window}, {addresses}"));
            }
        }
    }
}

fn with_options(mut ip: IpHeaders) -> IpHeaders {
    match &mut ip {
        IpHeaders::Ipv4(header, _) => header.options = [1; 8].into(),
        IpHeaders::Ipv6(_, extensions) => {
            let padding = [1, 4, 0, 0, 0, 0];
            extensions.destination_options = Some(Ipv6RawExtHeader::new_raw(IpNumber::TCP, &padding).unwrap());
        }
    }
    ip
}

/// Cuts a packet that has the plainest IP header in two, and puts the later piece first.
fn fragments(packet: Vec<u8>) -> Vec<Vec<u8>> {
    const CUT: usize = 64;
    let is_ipv4 = packet[0] >> 4 == 4;
    let (header, payload) = packet.split_at(if is_ipv4 { 20 } else { 40 });
    let piece = |offset: usize, data: &[u8]| {
        let has_more = u16::from(offset == 0);
        let mut header = header.to_vec();
        if is_ipv4 {
            // The kernel fills in the length and the checksum.
            header[4..6].copy_from_slice(&[0, 1]);
            header[6..8].copy_from_slice(&(has_more << 13 | (offset as u16 / 8)).to_be_bytes());
        } else {
            header[4..6].copy_from_slice(&(8 + data.len() as u16).to_be_bytes());
            header[6] = IpNumber::IPV6_FRAGMENTATION_HEADER.0;
            let [high, low] = (offset as u16 | has_more).to_be_bytes();
            header.extend([IpNumber::TCP.0, 0, high, low, 0, 0, 0, 1]);
        }
        [&header, data].concat()
    };
    vec![piece(CUT, &payload[CUT..]), piece(0, &payload[..CUT])]
}
