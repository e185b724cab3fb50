//! How far a TCP connection has come, and how much of that conntrack knows.
//!
//! The cache forwards only segments that conntrack would accept, and that would leave it with nothing new but larger
//! numbers. Before any other segment takes the stack, a *catch-up* gives conntrack those numbers. Conntrack then judges
//! that segment as if it had seen all.
//!
//! The two directions can run on two CPUs at once, without a lock. Each end's numbers only grow, and a segment is
//! recorded before it is forwarded, so an answer to it always finds the record.

/// After trouble, each end sends this many segments through the stack before the cache forwards another, unless
/// the connection comes to rest.
const WARM_UP: u32 = 8;
/// A catch-up costs about as much as the cache saves on this many segments.
const WORTH_A_CATCH_UP: u32 = 6;

/// Which end of the connection sends a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Sender {
    Client,
    Server,
}

impl Sender {
    #[inline(always)]
    pub fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

/// What an end has said in its newest segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Position {
    /// The sequence number after its data.
    pub end: u32,
    pub ack: u32,
    /// As in the header, and so not scaled.
    pub window: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub start: u32,
    pub position: Position,
    pub kind: SegmentKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum SegmentKind {
    /// It has the ACK flag, and no option but timestamps.
    Plain,
    /// It has urgent data, or another option, such as SACK, which conntrack reads too.
    Unusual,
    /// SYN, FIN or RST, or a packet that the cache cannot read. The cache gives up the connection.
    Last,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct End {
    latest: Position,
    /// Conntrack knows at least this.
    told: Position,
    /// Conntrack knows of no data beyond this. A firewall can drop a segment that conntrack has seen.
    offered: u32,
    /// The largest window that conntrack has seen. It bounds how old a retransmission may be.
    widest: u32,
    scale: u32,
    /// The segments that must still pass the stack in order, before the cache forwards any.
    owed: u32,
    /// Zero until the stack has passed one of its segments.
    is_known: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Stream {
    ends: [End; 2],
    /// Nonzero if the server has sent the newest segment.
    server_was_last: u32,
    /// The segments that the cache has forwarded.
    pub hits: u32,
    hits_at_catch_up: u32,
    is_given_up: u32,
}

/// Both ends' positions at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Snapshot([Position; 2]);

/// A segment without data, which shows conntrack a position in the name of one end.
#[derive(Clone, Copy, Debug)]
pub struct StandIn {
    pub sender: Sender,
    pub position: Position,
}

#[inline(always)]
fn is_after(a: u32, b: u32) -> bool {
    (b.wrapping_sub(a) as i32) < 0
}

#[inline(always)]
fn earlier(a: u32, b: u32) -> u32 {
    if is_after(a, b) { b } else { a }
}

impl Position {
    /// `==` would call `memcmp`.
    #[inline(always)]
    fn is(&self, other: &Self) -> bool {
        (self.end ^ other.end) | (self.ack ^ other.ack) | (self.window ^ other.window) == 0
    }

    /// Each end has acknowledged all the other's data.
    #[inline(always)]
    fn agrees_with(&self, other: &Self) -> bool {
        self.ack == other.end && other.ack == self.end
    }

    /// The sequence number up to which the other end may send.
    #[inline(always)]
    fn edge(&self, scale: u32) -> u32 {
        self.ack.wrapping_add(self.window.wrapping_shl(scale))
    }

    #[inline(always)]
    fn advance(&mut self, to: &Self) {
        if !is_after(self.end, to.end) && !is_after(self.ack, to.ack) {
            // Field by field, or the compiler would call `memmove`.
            self.end = to.end;
            self.ack = to.ack;
            self.window = to.window;
        }
    }
}

impl Stream {
    /// Takes the scale of the client's windows, then of the server's.
    pub fn new(scales: [u8; 2]) -> Self {
        Self { ends: scales.map(|scale| End { scale: scale.into(), owed: 1, ..End::default() }), ..Self::default() }
    }

    #[inline(always)]
    fn end(&self, sender: Sender) -> &End {
        &self.ends[sender as usize]
    }

    #[inline(always)]
    fn end_mut(&mut self, sender: Sender) -> &mut End {
        &mut self.ends[sender as usize]
    }

    /// The segment is the next in order, says something new, and takes back nothing.
    #[inline(always)]
    fn continues(&self, sender: Sender, segment: &Segment) -> bool {
        let own = self.end(sender);
        let new = &segment.position;
        segment.kind == SegmentKind::Plain
            && segment.start == own.latest.end
            && !new.is(&own.latest)
            && new.window != 0
            && !is_after(own.latest.ack, new.ack)
            && !is_after(new.ack, self.end(sender.other()).latest.end)
            && !is_after(own.latest.edge(own.scale), new.edge(own.scale))
    }

    /// Whether the cache may forward the segment. If it does, it calls [`note_forwarded`](Self::note_forwarded) first.
    #[inline(always)]
    pub fn may_forward(&self, sender: Sender, segment: &Segment) -> bool {
        let own = self.end(sender);
        let other = self.end(sender.other());
        let new = &segment.position;
        // While conntrack knows of unacknowledged data, it keeps a connection for minutes instead of a day. So it must
        // see the segment after which the connection may fall silent.
        let may_be_the_last = new.end == segment.start && new.ack == other.latest.end;
        self.is_given_up | own.owed | other.owed == 0
            && self.continues(sender, segment)
            // A catch-up shows only the newest window, and conntrack must not miss the widest.
            && own.latest.window <= own.widest.max(new.window)
            && !is_after(own.offered, own.latest.end)
            // One catch-up reaches only as far as the window that conntrack knows.
            && !is_after(new.end, other.told.edge(other.scale))
            && (!may_be_the_last || own.told.agrees_with(&other.told))
    }

    /// All data is acknowledged, and conntrack thinks so too. A catch-up would only restart its time-out.
    #[inline(always)]
    pub fn is_at_rest(&self) -> bool {
        let [client, server] = &self.ends;
        client.latest.agrees_with(&server.latest) && client.told.agrees_with(&server.told)
    }

    #[inline(always)]
    pub fn note_forwarded(&mut self, sender: Sender, segment: &Segment) {
        self.end_mut(sender).latest = segment.position;
        self.server_was_last = sender as u32;
        self.hits = self.hits.wrapping_add(1);
    }

    /// The segment is about to take the stack.
    #[inline(always)]
    pub fn note_offered(&mut self, sender: Sender, segment: &Segment) {
        if segment.kind == SegmentKind::Last {
            return self.give_up();
        }
        let own = self.end_mut(sender);
        own.owed = own.owed.max(1);
        if is_after(segment.position.end, own.offered) {
            own.offered = segment.position.end;
        }
    }

    /// Conntrack and all firewalls have accepted the segment.
    #[inline(always)]
    pub fn note_accepted(&mut self, sender: Sender, segment: &Segment) {
        let is_in_order = self.continues(sender, segment);
        let can_tell_order = self.ends[0].is_known & self.ends[1].is_known != 0;
        let new = segment.position;
        let own = self.end_mut(sender);
        if own.is_known == 0 {
            own.latest = new;
            own.told = new;
            own.offered = new.end;
            own.is_known = 1;
        }
        own.latest.advance(&new);
        own.told.advance(&new);
        if can_tell_order && is_in_order {
            own.widest = own.widest.max(new.window);
            own.owed = own.owed.saturating_sub(1);
            self.excuse_if_at_rest();
        } else if can_tell_order || segment.kind != SegmentKind::Plain {
            self.owe(WARM_UP);
        }
        self.server_was_last = sender as u32;
    }

    /// A warm-up that ended in the middle of the connection's next use would need a catch-up at the end of that use.
    #[inline(always)]
    fn excuse_if_at_rest(&mut self) {
        if self.is_at_rest() && self.ends[0].widest != 0 && self.ends[1].widest != 0 {
            self.ends[0].owed = 0;
            self.ends[1].owed = 0;
        }
    }

    #[inline(always)]
    fn owe(&mut self, segments: u32) {
        self.ends[0].owed = self.ends[0].owed.max(segments);
        self.ends[1].owed = self.ends[1].owed.max(segments);
    }

    /// From now on all segments take the stack.
    #[inline(always)]
    pub fn give_up(&mut self) {
        self.is_given_up = 1;
    }

    #[inline(always)]
    pub fn is_given_up(&self) -> bool {
        self.is_given_up != 0
    }

    /// Whether the cache has forwarded anything that conntrack does not know.
    #[inline(always)]
    pub fn is_ahead(&self) -> bool {
        self.is_ahead_of(&Snapshot([self.ends[0].told, self.ends[1].told]))
    }

    /// The same, once a catch-up to `snapshot` has arrived.
    #[inline(always)]
    pub fn is_ahead_of(&self, snapshot: &Snapshot) -> bool {
        let is_ahead = |end: &End, shown: &Position| !end.latest.is(&end.told) && !end.latest.is(shown);
        is_ahead(&self.ends[0], &snapshot.0[0]) || is_ahead(&self.ends[1], &snapshot.0[1])
    }

    #[inline(always)]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot([self.ends[0].latest, self.ends[1].latest])
    }

    /// Stops the cache for a while, and returns what the catch-up must show.
    #[inline(always)]
    pub fn begin_catch_up(&mut self) -> Snapshot {
        let was_worth_it = self.hits.wrapping_sub(self.hits_at_catch_up) >= WORTH_A_CATCH_UP;
        self.owe(if was_worth_it { 1 } else { WARM_UP });
        self.hits_at_catch_up = self.hits;
        let Snapshot([mut client, mut server]) = self.snapshot();
        // Another CPU may have recorded data and its acknowledgement between our two reads.
        client.ack = earlier(client.ack, server.end);
        server.ack = earlier(server.ack, client.end);
        Snapshot([client, server])
    }

    /// Calls `send` with the segments of a catch-up, in their order, until it fails.
    ///
    /// Conntrack refuses a segment that acknowledges data which it has not seen. If each end has done so, one of them
    /// first comes with its older acknowledgement. The end that has sent last comes last here too, since conntrack
    /// believes a reset that follows that end's data.
    #[inline(always)]
    pub fn stand_ins(&self, snapshot: &Snapshot, mut send: impl FnMut(&StandIn) -> Option<()>) -> Option<()> {
        let last = if self.server_was_last == 0 { Sender::Client } else { Sender::Server };
        let [client, server] = &snapshot.0;
        let (of_last, of_other) = if last == Sender::Client { (client, server) } else { (server, client) };
        if is_after(of_other.ack, self.end(last).told.end) {
            let ack = earlier(of_last.ack, self.end(last.other()).told.end);
            send(&StandIn { sender: last, position: Position { ack, ..*of_last } })?;
        }
        send(&StandIn { sender: last.other(), position: *of_other })?;
        send(&StandIn { sender: last, position: *of_last })
    }

    /// Conntrack has had all the segments of the catch-up.
    #[inline(always)]
    pub fn end_catch_up(&mut self, snapshot: &Snapshot) {
        for (end, shown) in self.ends.iter_mut().zip(&snapshot.0) {
            end.told.advance(shown);
            end.widest = end.widest.max(shown.window);
        }
    }
}
