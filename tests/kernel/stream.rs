//! The cache's rules for TCP, against a model of conntrack's windows. One model sees every segment, and the other
//! only what the cache lets through, with its stand-ins.

use nodeweir_ebpf_common::fast_path::stream::{Position, Segment, SegmentKind, Sender, Stream};
use nodeweir_model::arbitrary::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Seen {
    end: u32,
    /// The highest sequence number at which this end may start a segment.
    edge: u32,
    widest: u32,
    ack: u32,
    has_unacknowledged_data: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Windows {
    seen: [Seen; 2],
    scales: [u8; 2],
    last_sender: Sender,
}

fn at_most(a: u32, b: u32) -> bool {
    b.wrapping_sub(a) as i32 >= 0
}

impl Windows {
    /// Says whether the segment is within the windows. Only then does it count.
    fn see(&mut self, sender: Sender, start: u32, Position { end, ack, window }: Position) -> bool {
        let [own, other] = self.seen.get_disjoint_mut([sender as usize, sender.other() as usize]).unwrap();
        let is_recent = at_most(own.end.wrapping_sub(other.widest), end)
            && at_most(other.end.wrapping_sub(own.widest.max(66_000)), ack);
        if !is_recent || !at_most(start, own.edge) || !at_most(ack, other.end) {
            return false;
        }
        let later = |a, b| if at_most(a, b) { b } else { a };
        let window = window << self.scales[sender as usize];
        own.has_unacknowledged_data |= !at_most(end, own.end);
        own.end = later(own.end, end);
        own.ack = later(own.ack, ack);
        own.widest = own.widest.max(window);
        other.edge = later(other.edge, ack.wrapping_add(window));
        other.has_unacknowledged_data &= ack != other.end;
        self.last_sender = sender;
        true
    }

    fn would_expire_early(&self) -> bool {
        self.seen.iter().any(|it| it.has_unacknowledged_data)
    }
}

#[derive(Clone, Copy, Debug)]
struct Step {
    is_from_client: bool,
    length: u32,
    /// How much of the other end's data it leaves unacknowledged.
    lag: u32,
    /// Added to the window.
    growth: i32,
    /// Added to the sequence number.
    error: u32,
}

fn step() -> impl Strategy<Value = Step> {
    let length = prop_oneof![1 => Just(0), 6 => 1..1400_u32];
    let lag = prop_oneof![3 => Just(0), 1 => 0..2000_u32];
    let growth = prop_oneof![60 => Just(0), 6 => 1..3, 1 => -40..40];
    let error = prop_oneof![200 => Just(0), 1 => Just(100_u32.wrapping_neg()), 1 => Just(3 << 30)];
    (any::<bool>(), length, lag, growth, error).prop_map(|(is_from_client, length, lag, growth, error)| Step {
        is_from_client,
        length,
        lag,
        growth,
        error,
    })
}

/// Returns how many segments the cache has forwarded.
fn play(origin: u32, scales: [u8; 2], steps: &[Step]) -> u32 {
    let first_windows = scales.map(|scale| 20_000 >> scale);
    let seen = |side: usize| Seen {
        end: origin,
        edge: origin.wrapping_add(first_windows[1 - side] << scales[1 - side]),
        widest: first_windows[side] << scales[side],
        ack: origin,
        has_unacknowledged_data: false,
    };
    let mut informed = Windows { seen: [0, 1].map(seen), scales, last_sender: Sender::Server };
    let mut real = informed.clone();
    let mut stream = Stream::new(scales);
    let mut windows = first_windows;
    for step in steps {
        let sender = if step.is_from_client { Sender::Client } else { Sender::Server };
        let own = informed.seen[sender as usize];
        let other = informed.seen[sender.other() as usize];
        let window = &mut windows[sender as usize];
        *window = window.saturating_add_signed(step.growth);
        let start = own.end.wrapping_add(step.error);
        let room = if at_most(own.end, own.edge) { own.edge.wrapping_sub(own.end) } else { 0 };
        let ack = other.end.wrapping_sub(step.lag.min(other.end.wrapping_sub(own.ack)));
        let position = Position { end: start.wrapping_add(step.length.min(room)), ack, window: *window };
        let segment = Segment { start, position, kind: SegmentKind::Plain };

        if stream.may_forward(sender, &segment) {
            stream.note_forwarded(sender, &segment);
            assert!(informed.see(sender, start, position), "the cache forwards what conntrack would refuse");
        } else {
            stream.note_offered(sender, &segment);
            if stream.is_ahead() {
                let snapshot = stream.begin_catch_up();
                let sent =
                    stream.stand_ins(&snapshot, |it| real.see(it.sender, it.position.end, it.position).then_some(()));
                assert!(sent.is_some(), "conntrack refuses a stand-in");
                stream.end_catch_up(&snapshot);
            }
            assert_eq!(real, informed);
            informed.see(sender, start, position);
            if real.see(sender, start, position) {
                stream.note_accepted(sender, &segment);
            }
        }
        assert!(informed.would_expire_early() || !real.would_expire_early(), "a silence now would lose the connection");
    }
    stream.hits
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn conntrack_judges_as_if_it_had_seen_all(
        origin in prop_oneof![any::<u32>(), u32::MAX - 50_000..],
        scales in [0..8_u8, 0..8],
        steps in vec(step(), 600),
    ) {
        let hits = play(origin, scales, &steps);
        prop_assert!(hits > 0, "the cache has forwarded nothing");
    }
}

/// The client asks, the server answers, and after the last of these the client acknowledges.
fn burst(round_trips: usize) -> Vec<Step> {
    let step = |is_from_client, length| Step { is_from_client, length, lag: 0, growth: 1, error: 0 };
    [[step(true, 10), step(false, 100)].repeat(round_trips), vec![step(true, 0)]].concat()
}

#[test]
fn bursts_of_any_length_with_growing_windows_are_cached() {
    for round_trips in 1..=12 {
        let steps = burst(round_trips).repeat(100);
        let hits = play(0, [0, 0], &steps) as usize;
        assert!(hits > steps.len() * 8 / 10, "{hits} of {} in bursts of {round_trips}", steps.len());
    }
}
