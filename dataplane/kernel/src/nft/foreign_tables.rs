//! Finds other programs' tables whose verdicts can change without an event. The numbers are from `nf_tables.h`.

use std::io;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use nodeweir_link::netlink::{Attributes, Consistency, Message, Socket, attribute};

use super::kind;
use super::read::all_expressions;
use crate::{Error, Unsteady, netfilter};

const CHANGING: u32 = (libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL) as u32;
/// The keys of `meta` for the time, the day and the hour.
const TIMES: RangeInclusive<u32> = 30..=32;
const MARKS: [u32; 2] = [libc::NFT_CT_MARK as u32, libc::NFT_CT_LABELS as u32];
/// Any of our commits can make it necessary to list the sets and rules again.
const MOST_BYTES: usize = 256 << 10;
/// The size shows only after a dump, which for kube-proxy's table can take seconds.
const REST_IF_TOO_LARGE: Duration = Duration::from_secs(600);
const DUMP_ATTEMPTS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TableSurvey {
    /// Every change has an event.
    Steady,
    Changing {
        table: String,
        cause: Unsteady,
    },
    /// There are too many sets and rules to look at often.
    TooLarge,
}

pub struct ForeignTables {
    socket: Socket,
    last: Option<LastSurvey>,
    /// What this survey has read.
    bytes: usize,
}

struct LastSurvey {
    generation: u32,
    ended: Instant,
    outcome: TableSurvey,
}

struct Table {
    family: u8,
    name: Vec<u8>,
}

impl ForeignTables {
    pub fn open() -> Result<Self, Error> {
        Ok(Self { socket: netfilter::socket()?, last: None, bytes: 0 })
    }

    pub fn survey(&mut self) -> Result<TableSurvey, Error> {
        self.survey_if_changed().map_err(Error::during("list other programs' nftables sets and rules"))
    }

    fn survey_if_changed(&mut self) -> io::Result<TableSurvey> {
        let generation = self.generation()?;
        if let Some(last) = &self.last {
            let is_resting = last.outcome == TableSurvey::TooLarge && last.ended.elapsed() < REST_IF_TOO_LARGE;
            if last.generation == generation || is_resting {
                return Ok(last.outcome.clone());
            }
        }
        self.bytes = 0;
        let outcome = self.survey_tables();
        let outcome = if self.bytes > MOST_BYTES { TableSurvey::TooLarge } else { outcome? };
        self.last = Some(LastSurvey { generation, ended: Instant::now(), outcome: outcome.clone() });
        Ok(outcome)
    }

    /// Table by table, so that ours cost nothing.
    fn survey_tables(&mut self) -> io::Result<TableSurvey> {
        for table in self.dump(libc::NFT_MSG_GETTABLE, None, foreign_table)? {
            if let Some(cause) = self.find_unsteady(&table)? {
                let table = String::from_utf8_lossy(&table.name).trim_end_matches('\0').into();
                return Ok(TableSurvey::Changing { table, cause });
            }
        }
        Ok(TableSurvey::Steady)
    }

    fn generation(&mut self) -> io::Result<u32> {
        let mut generation = None;
        let request = netfilter::request(kind(libc::NFT_MSG_GETGEN), 0, libc::NLM_F_ACK, &[]);
        self.socket.ask(&request, |answer| generation = answer.attributes().array(1).map(u32::from_be_bytes))?;
        generation.ok_or_else(|| io::Error::other("the ruleset has no generation"))
    }

    fn find_unsteady(&mut self, table: &Table) -> io::Result<Option<Unsteady>> {
        let sets = self.dump(libc::NFT_MSG_GETSET, Some(table), |set| {
            let flags = set.attributes().array(3).map_or(0, u32::from_be_bytes);
            Some((name(set.attributes(), 2), flags))
        })?;
        if let Some((name, _)) = sets.iter().find(|(_, flags)| flags & CHANGING != 0) {
            return Ok(Some(Unsteady::Set(name.clone())));
        }
        let of_rule = |rule: Message| all_expressions(rule.attributes()).find_map(|(kind, it)| unsteady(kind?, it?));
        Ok(self.dump(libc::NFT_MSG_GETRULE, Some(table), of_rule)?.into_iter().next())
    }

    fn dump<T>(
        &mut self,
        command: i32,
        table: Option<&Table>,
        read: impl Fn(Message) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let filter = table.map(|table| attribute(1, &table.name)).unwrap_or_default();
        let request = netfilter::request(kind(command), table.map_or(0, |it| it.family), libc::NLM_F_DUMP, &filter);
        let bytes_before = self.bytes;
        for _ in 0..DUMP_ATTEMPTS {
            if self.bytes > MOST_BYTES {
                return Err(io::Error::other("there are too many"));
            }
            self.bytes = bytes_before;
            let mut found = Vec::new();
            let consistency = self.socket.ask_with_consistency(&request, |answer| {
                self.bytes += answer.payload().len();
                found.extend(read(answer));
            });
            match consistency {
                // The table has gone meanwhile.
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
                Err(error) => return Err(error),
                Ok(Consistency::Consistent) => return Ok(found),
                Ok(Consistency::Interrupted) => {}
            }
        }
        Err(io::Error::other("the ruleset keeps changing"))
    }
}

/// Takes one of a rule's expressions.
fn unsteady(kind: &str, settings: Attributes) -> Option<Unsteady> {
    match kind {
        // A rule can also write a set that has no flag for it.
        "dynset" => Some(Unsteady::Set(name(settings, 1))),
        "meta" if TIMES.contains(&u32::from_be_bytes(settings.array(2)?)) => Some(Unsteady::Clock),
        // It has a register to load into.
        "ct" if settings.get(1).is_some() && MARKS.contains(&u32::from_be_bytes(settings.array(2)?)) => {
            Some(Unsteady::ConnectionMark)
        }
        "match" | "target" => Unsteady::of_extension(settings.text(1)?),
        _ => None,
    }
}

fn foreign_table(table: Message) -> Option<Table> {
    let name = table.attributes().get(1)?.0;
    let is_ours = name == b"nodeweir\0" || name.starts_with(b"nodeweir-");
    let family = *table.payload().first()?;
    (!is_ours).then(|| Table { family, name: name.into() })
}

fn name(object: Attributes, kind: u16) -> String {
    object.text(kind).unwrap_or_default().into()
}
