//! iptables' matches and targets, which both of its backends keep in the structures of `linux/netfilter/xt_*.h`.

use nodeweir_model::firewall::{Action, Condition, Field, Opening};

use super::layout::bytes_at;

/// The size of `struct xt_conntrack_mtinfo3`, and where all its revisions have their flags and their states.
const CONNTRACK_SIZE: usize = 168;
const CONNTRACK_FLAGS: usize = 146;
const CONNTRACK_INVERTED: usize = 148;
const CONNTRACK_STATES: usize = 150;
const BY_STATE: u16 = 1;
/// The flag of a match that was written as `-m state`.
const STATE_ALIAS: u16 = 1 << 13;

pub struct Extension {
    pub name: String,
    pub revision: u8,
    pub data: Vec<u8>,
}

impl Extension {
    /// The match that an opening needs, beyond its links and its protocol.
    pub fn of(opening: Opening) -> Option<Self> {
        let (name, revision, size, mut data) = match opening {
            Opening::From(_) | Opening::To(_) => return None,
            Opening::Established => {
                let fields = [BY_STATE, 0, (Field::ESTABLISHED | Field::RELATED) as u16].map(u16::to_ne_bytes).concat();
                ("conntrack".into(), 3, CONNTRACK_SIZE, [vec![0; CONNTRACK_FLAGS], fields].concat())
            }
            Opening::Marked(bits) => ("mark".into(), 1, 16, [bits.to_ne_bytes(); 2].concat()),
            Opening::Port(protocol, port) => {
                (protocol.name().to_lowercase(), 0, 16, [0, u16::MAX, port, port].map(u16::to_ne_bytes).concat())
            }
        };
        data.resize(size, 0);
        Some(Self { name, revision, data })
    }

    /// For a target.
    pub fn action(&self) -> Action {
        if self.name == "REJECT" { Action::Refuse } else { Action::Continue }
    }

    /// For a match.
    pub fn conditions(&self) -> Vec<Condition> {
        self.read().unwrap_or_else(|| vec![Condition::Unknown])
    }

    fn read(&self) -> Option<Vec<Condition>> {
        let byte = |at: usize| self.data.get(at).copied();
        let short = |at| bytes_at(&self.data, at).map(u16::from_ne_bytes);
        let ports = |first, last| Some([short(first)?.to_be_bytes(), short(last)?.to_be_bytes()]);
        Some(match (&*self.name, self.revision) {
            ("comment", _) => Vec::new(),
            ("conntrack", 2..) if short(CONNTRACK_FLAGS)? & !STATE_ALIAS == BY_STATE => {
                let is_inverted = short(CONNTRACK_INVERTED)? & BY_STATE != 0;
                vec![Condition::any_bit(Field::State, short(CONNTRACK_STATES)?.into()).inverted_if(is_inverted)]
            }
            ("mark", 1) => {
                vec![
                    Condition::masked(Field::Mark, self.data.get(4..8)?, self.data.get(..4)?)
                        .inverted_if(byte(8)? != 0),
                ]
            }
            // A TCP match has an option and flags before its inversions.
            ("tcp" | "udp", 0) if self.name == "udp" || short(8)? == 0 => {
                let inverted = byte(if self.name == "tcp" { 11 } else { 8 })?;
                let sides = [(Field::SourcePort, ports(0, 2)?, 1), (Field::Port, ports(4, 6)?, 2)].into_iter();
                let limited = sides.filter(|(_, range, _)| *range != [[0; 2], [u8::MAX; 2]]);
                limited
                    .map(|(field, range, bit)| Condition::within(field, [range]).inverted_if(inverted & bit != 0))
                    .collect()
            }
            // Each port has a flag, which says that the next one ends its range.
            ("multiport", 1) if byte(0)? < 2 => {
                let range = |at: usize| ports(2 + 2 * at, if byte(32 + at)? == 0 { 2 } else { 4 } + 2 * at);
                let ranges = (0..byte(1)?.into()).map(range).collect::<Option<Vec<_>>>()?;
                let field = if byte(0)? == 0 { Field::SourcePort } else { Field::Port };
                vec![Condition::within(field, ranges).inverted_if(byte(47)? != 0)]
            }
            ("addrtype", 1) if short(0)? == 0 => {
                let types = short(2)?;
                let flags = bytes_at(&self.data, 4).map(u32::from_ne_bytes)?;
                let ranges = (0..16_u32).filter(|kind| types >> kind & 1 == 1).map(|kind| [kind.to_ne_bytes(); 2]);
                vec![Condition::within(Field::DestinationType, ranges).inverted_if(flags & 2 != 0)]
            }
            _ => return None,
        })
    }
}
