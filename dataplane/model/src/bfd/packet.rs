//! The control packet.

use std::time::Duration;

const VERSION: u8 = 1;
const LENGTH: usize = 24;
const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
const AUTHENTICATED: u8 = 0x04;
const DEMAND: u8 = 0x02;
const MULTIPOINT: u8 = 0x01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    AdminDown = 0,
    Down = 1,
    Init = 2,
    Up = 3,
}

/// The bit for an independent control plane stays clear, since the agent's BFD ends with its BGP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    /// Why the sender has last left the state `Up`.
    pub diagnostic: u8,
    pub state: State,
    pub is_poll: bool,
    pub is_final: bool,
    /// The sender wants no periodic packets.
    pub is_in_demand_mode: bool,
    /// After this many of the sender's intervals in silence, the receiver takes it for dead.
    pub multiplier: u8,
    pub own_discriminator: u32,
    pub your_discriminator: u32,
    pub desired_transmit_interval: Duration,
    pub required_receive_interval: Duration,
}

impl Packet {
    pub fn to_bytes(self) -> Vec<u8> {
        let flags = [(self.is_poll, POLL), (self.is_final, FINAL), (self.is_in_demand_mode, DEMAND)];
        let flags: u8 = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).sum();
        let first = [VERSION << 5 | self.diagnostic, (self.state as u8) << 6 | flags, self.multiplier, LENGTH as u8];
        let micros = |interval: Duration| u32::try_from(interval.as_micros()).unwrap_or(u32::MAX);
        let intervals = [micros(self.desired_transmit_interval), micros(self.required_receive_interval), 0];
        let words = [self.own_discriminator, self.your_discriminator].into_iter().chain(intervals);
        first.into_iter().chain(words.flat_map(u32::to_be_bytes)).collect()
    }

    /// `None` for a packet that the RFC's section 6.8.6 discards.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let &[[first, flags, multiplier, length], own, yours, transmit, receive, _echo, ..] = bytes.as_chunks().0
        else {
            return None;
        };
        let interval = |word| Duration::from_micros(u32::from_be_bytes(word).into());
        let packet = Self {
            diagnostic: first & 0x1f,
            state: [State::AdminDown, State::Down, State::Init, State::Up][usize::from(flags >> 6)],
            is_poll: flags & POLL != 0,
            is_final: flags & FINAL != 0,
            is_in_demand_mode: flags & DEMAND != 0,
            multiplier,
            own_discriminator: u32::from_be_bytes(own),
            your_discriminator: u32::from_be_bytes(yours),
            desired_transmit_interval: interval(transmit),
            required_receive_interval: interval(receive),
        };
        let is_valid = first >> 5 == VERSION
            && (LENGTH..=bytes.len()).contains(&length.into())
            && flags & (AUTHENTICATED | MULTIPOINT) == 0
            && multiplier != 0
            && packet.own_discriminator != 0
            && (packet.your_discriminator != 0 || matches!(packet.state, State::AdminDown | State::Down));
        is_valid.then_some(packet)
    }
}
