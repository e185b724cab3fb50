//! Finds other programs' sets whose elements come or go without an event. The numbers are from `nf_tables.h`.

use std::io;

use nodeweir_link::netlink::{Attributes, Consistency, Message, Socket, attribute};

use super::kind;
use super::read::all_expressions;
use crate::{Error, netfilter};

const CHANGING: u32 = (libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL) as u32;
/// The kernel lets no rule write such a set.
const UNWRITABLE: u32 = (libc::NFT_SET_CONSTANT | libc::NFT_SET_INTERVAL) as u32;
/// Any of our commits can make it necessary to list the sets and rules again.
const MOST_BYTES: usize = 256 << 10;
const DUMP_ATTEMPTS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SetSurvey {
    /// Every change of a set has an event.
    Steady,
    /// It has timeouts, or packets write it.
    Changing { table: String, set: String },
    /// There are too many sets and rules to look at often.
    TooLarge,
}

pub struct ForeignSets {
    socket: Socket,
    /// The last generation of the ruleset that was found steady.
    steady: Option<u32>,
    /// What this survey has read.
    bytes: usize,
}

struct Table {
    family: u8,
    name: Vec<u8>,
}

impl ForeignSets {
    pub fn open() -> Result<Self, Error> {
        Ok(Self { socket: netfilter::socket()?, steady: None, bytes: 0 })
    }

    pub fn survey(&mut self) -> Result<SetSurvey, Error> {
        self.survey_if_changed().map_err(Error::during("list other programs' nftables sets"))
    }

    fn survey_if_changed(&mut self) -> io::Result<SetSurvey> {
        let generation = self.generation()?;
        if self.steady == Some(generation) {
            return Ok(SetSurvey::Steady);
        }
        self.bytes = 0;
        // The sets are listed table by table, so that ours cost nothing.
        for table in self.dump(libc::NFT_MSG_GETTABLE, None, foreign_table)? {
            if let Some(set) = self.changing_set(&table)? {
                let table = String::from_utf8_lossy(&table.name).trim_end_matches('\0').into();
                return Ok(SetSurvey::Changing { table, set });
            }
            if self.bytes > MOST_BYTES {
                return Ok(SetSurvey::TooLarge);
            }
        }
        self.steady = Some(generation);
        Ok(SetSurvey::Steady)
    }

    fn generation(&mut self) -> io::Result<u32> {
        let mut generation = None;
        let request = netfilter::request(kind(libc::NFT_MSG_GETGEN), 0, libc::NLM_F_ACK, &[]);
        self.socket.ask(&request, |answer| generation = answer.attributes().array(1).map(u32::from_be_bytes))?;
        generation.ok_or_else(|| io::Error::other("the ruleset has no generation"))
    }

    fn changing_set(&mut self, table: &Table) -> io::Result<Option<String>> {
        let sets = self.dump(libc::NFT_MSG_GETSET, Some(table), |set| {
            let flags = set.attributes().array(3).map_or(0, u32::from_be_bytes);
            Some((name(set.attributes(), 2), flags))
        })?;
        if let Some((name, _)) = sets.iter().find(|(_, flags)| flags & CHANGING != 0) {
            return Ok(Some(name.clone()));
        }
        if sets.iter().all(|(_, flags)| flags & UNWRITABLE != 0) {
            return Ok(None);
        }
        // A rule can also write a set that has no flag for it.
        let written = self.dump(libc::NFT_MSG_GETRULE, Some(table), |rule| {
            let (_, settings) = all_expressions(rule.attributes()).find(|(kind, _)| *kind == Some("dynset"))?;
            Some(name(settings?, 1))
        })?;
        Ok(written.into_iter().next())
    }

    fn dump<T>(
        &mut self,
        command: i32,
        table: Option<&Table>,
        read: impl Fn(Message) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let filter = table.map(|table| attribute(1, &table.name)).unwrap_or_default();
        let request = netfilter::request(kind(command), table.map_or(0, |it| it.family), libc::NLM_F_DUMP, &filter);
        for _ in 0..DUMP_ATTEMPTS {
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

fn foreign_table(table: Message) -> Option<Table> {
    let name = table.attributes().get(1)?.0;
    let is_ours = name == b"nodeweir\0" || name.starts_with(b"nodeweir-");
    let family = *table.payload().first()?;
    (!is_ours).then(|| Table { family, name: name.into() })
}

fn name(object: Attributes, kind: u16) -> String {
    object.text(kind).unwrap_or_default().into()
}
