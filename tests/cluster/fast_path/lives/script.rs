//! What can happen to a TCP connection, drawn by seeded dice.

use fastrand::Rng;

/// The client is 0, and the server 1.
pub type Side = usize;

/// Where a segment's sequence number lies.
#[derive(Clone, Copy, Debug)]
pub enum SequencePosition {
    /// Right after the sender's data.
    Next,
    /// At the other end's last acknowledgement.
    Acknowledged,
    /// Just before that.
    Stale,
    InWindow,
    FarAhead,
    FarBehind,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// This many ordinary segments, from both ends or from one.
    Talk(usize),
    Stream(Side, usize),
    /// Both ends acknowledge all.
    Settle,
    /// Data that is never acknowledged, and this many retransmissions of it.
    Unanswered(Side, usize),
    Reset(Side, SequencePosition),
    Fin(Side, SequencePosition),
    /// The end repeats its last acknowledgement this many times.
    Repeat(Side, usize),
    KeepAlive(Side, usize),
    ZeroWindow(Side),
    /// A segment is lost before the node, acknowledged selectively, and sent again.
    Loss(Side),
    StrayData(Side, SequencePosition),
    /// An acknowledgement of data that was never sent.
    StrayAck(Side),
    /// Data behind IP options or an extension header.
    Options(Side),
    Fragments(Side),
    /// The client starts again from the same port. If the server answers, they talk.
    Reconnect {
        is_answered: bool,
    },
}

/// The parts of a life, with a silence between them.
pub type Life = [Vec<Event>; 2];

fn place(dice: &mut Rng) -> SequencePosition {
    use SequencePosition::*;
    dice.choice([Next, Acknowledged, Stale, InWindow, FarAhead, FarBehind]).unwrap()
}

fn far(dice: &mut Rng) -> SequencePosition {
    if dice.bool() { SequencePosition::FarAhead } else { SequencePosition::FarBehind }
}

/// Long enough for the cache to take over, and often to leave the window that conntrack knows.
fn busy(dice: &mut Rng) -> Event {
    let length = dice.usize(40..90);
    if dice.u8(..3) == 0 { Event::Stream(dice.usize(..2), length) } else { Event::Talk(length) }
}

/// Something that the connection outlives.
fn mishap(dice: &mut Rng) -> Vec<Event> {
    let side = dice.usize(..2);
    vec![match dice.u8(..16) {
        0 => Event::Reset(side, far(dice)),
        1 => Event::Fin(side, far(dice)),
        2 | 3 => Event::Repeat(side, dice.usize(1..5)),
        4 => Event::KeepAlive(side, dice.usize(1..5)),
        5 | 6 => Event::ZeroWindow(side),
        7 | 8 => Event::Loss(side),
        9 | 10 => Event::StrayData(side, far(dice)),
        11 => Event::StrayAck(side),
        12 => Event::Unanswered(side, dice.usize(..5)),
        _ => Event::Settle,
    }]
}

/// How many kinds of [`ending`] there are.
pub const ENDINGS: usize = 14;

fn ending(kind: usize, dice: &mut Rng) -> Vec<Event> {
    use Event::*;
    let side = dice.usize(..2);
    let other = 1 - side;
    match kind {
        0 => vec![Settle],
        1 => vec![Unanswered(side, 0)],
        2 => vec![Unanswered(side, dice.usize(1..5))],
        3 => vec![Reset(side, SequencePosition::Next)],
        4 => vec![Unanswered(side, 0), Reset(side, place(dice))],
        5 => vec![Settle, Reset(side, far(dice))],
        // The receiver challenges it.
        6 => vec![Settle, Reset(side, SequencePosition::InWindow), Repeat(other, 1)],
        7 => vec![Reset(side, place(dice))],
        8 => vec![Fin(side, SequencePosition::Next), Settle, Fin(other, SequencePosition::Next), Settle],
        9 => vec![Fin(side, SequencePosition::Next), Settle, Stream(other, 60)],
        10 => vec![Fin(side, place(dice)), Fin(other, place(dice))],
        11 => vec![Options(side)],
        12 => vec![Fragments(side)],
        _ => mishap(dice),
    }
}

pub fn life(kind_of_ending: usize, dice: &mut Rng) -> Life {
    let mut first = vec![busy(dice)];
    for _ in 0..dice.usize(..3) {
        first.extend(mishap(dice));
        first.push(busy(dice));
    }
    // Some lives go on right after the silence, and some end there.
    let mut second = Vec::from_iter((dice.u8(..4) != 0).then(|| busy(dice)));
    second.extend(ending(kind_of_ending, dice));
    if dice.u8(..3) == 0 {
        second.push(Event::Reconnect { is_answered: dice.bool() });
    }
    [first, second]
}
