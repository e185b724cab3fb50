//! A gateway's part: it answers the nodes that ask, names its deputies, and tells all nodes when it begins.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::message::{Claim, Conflict, Question, Standing};
use super::timing::{DEPUTIES, MEMORY, NEWS_PAUSES};
use crate::floating::Willingness;

/// Why a node is an address's gateway, or could become it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Title {
    /// The address is on one of its links, or it has won the election on the link.
    Given,
    /// The nodes elect one among themselves.
    Candidate(Willingness),
    /// It reaches no router, so it keeps the address only until another node wants it.
    Unfit,
    None,
}

impl Title {
    pub(super) fn standing(self) -> Standing {
        match self {
            Self::Given => Standing::Given,
            Self::Candidate(Willingness::Fallback | Willingness::Preferred) => Standing::Staying,
            Self::Candidate(Willingness::Leaving) => Standing::Leaving,
            Self::Unfit | Self::None => Standing::Unfit,
        }
    }
}

pub(super) struct Holder {
    pub term: u64,
    pub since: Duration,
    /// When to tell all nodes next, and how often they have been told.
    news: Option<(Duration, usize)>,
    askers: BTreeMap<IpAddr, (Duration, Question)>,
    deputies: Vec<IpAddr>,
}

impl Holder {
    pub fn begin(now: Duration, term: u64) -> Self {
        Self { news: Some((now, 0)), ..Self::resume(now, term) }
    }

    /// An earlier agent has told the nodes, and they may have found another gateway since.
    pub fn resume(now: Duration, term: u64) -> Self {
        Self { term, since: now, news: None, askers: BTreeMap::new(), deputies: Vec::new() }
    }

    pub fn note(&mut self, now: Duration, from: IpAddr, question: Question) {
        self.deputies.retain(|&deputy| deputy != from || question.is_volunteer);
        if question.is_volunteer && self.deputies.len() < DEPUTIES && !self.deputies.contains(&from) {
            self.deputies.push(from);
        }
        self.askers.insert(from, (now, question));
    }

    pub fn forget_silent_nodes(&mut self, now: Duration) {
        self.askers.retain(|_, (heard, _)| now < *heard + MEMORY);
        self.deputies.retain(|deputy| self.askers.contains_key(deputy));
    }

    pub fn has_news(&self) -> bool {
        self.news.is_some()
    }

    pub fn repeat_news(&mut self, now: Duration) {
        self.news.get_or_insert((now, 0));
    }

    /// Says whether all nodes must be told now.
    pub fn take_news(&mut self, now: Duration) -> bool {
        let Some((_, told)) = self.news.take_if(|(due, _)| now >= *due) else { return false };
        self.news = NEWS_PAUSES.get(told).map(|&pause| (now + pause, told + 1));
        true
    }

    /// It is neither news nor ready.
    pub fn claim(&self, address: IpAddr, title: Title, to: IpAddr) -> Claim {
        let deputy = self.deputies.iter().position(|&deputy| deputy == to).map(|place| place as u32);
        let bystander = self.deputies.iter().copied().chain(self.askers()).find(|&node| node != to);
        let standing = title.standing();
        Claim { address, term: self.term, is_news: false, standing, is_ready: false, deputy, bystander }
    }

    pub fn askers(&self) -> impl Iterator<Item = IpAddr> {
        self.askers.keys().copied()
    }

    pub fn conflicts(&self) -> BTreeSet<Conflict> {
        self.askers.values().filter_map(|(_, question)| question.conflict.clone()).collect()
    }
}
