//! Where a policy table is: on the node for all its pods, or in a pod for one claimed NIC.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nodeweir_link::packet_path::log_group;
use nodeweir_model::Family;
use nodeweir_model::drops::Cause;
use nodeweir_model::policy::{Check, Direction, Layout, NicSubject};

use super::settings::Settings;
use super::{causes, hooks, nic_hooks};
use crate::drops::Drops;
use crate::mutex::lock;
use crate::nft::{Chain, Field};

pub const TABLE: &str = "nodeweir-policy";
pub const STANDBY: &str = "nodeweir-policy-standby";

pub const DROPS: Drops = Drops {
    table: TABLE,
    group: log_group::POLICY,
    causes: &[
        causes::denial(Direction::Ingress),
        causes::denial(Direction::Egress),
        causes::audit(Direction::Ingress),
        causes::audit(Direction::Egress),
        Cause::FORGED_SOURCE,
    ],
};

#[derive(Clone, Copy)]
pub enum Place {
    Node(Settings),
    Nic { link: u32, subject: NicSubject },
}

/// The names of a NIC's table and of its standby. A table's name lasts as long as the process, so pods share these.
pub fn nic_names(link: u32) -> [&'static str; 2] {
    static NAMES: Mutex<BTreeMap<u32, [&str; 2]>> = Mutex::new(BTreeMap::new());
    let new = || ["", "-standby"].map(|suffix| &*format!("nodeweir-nic-{link}{suffix}").leak());
    *lock(&NAMES).entry(link).or_insert_with(new)
}

pub fn nic_drops(link: u32) -> Drops {
    let [table, _] = nic_names(link);
    Drops { table, group: log_group::of_nic(link), ..DROPS }
}

impl Place {
    pub fn drops(self) -> Drops {
        match self {
            Self::Node(_) => DROPS,
            Self::Nic { link, .. } => nic_drops(link),
        }
    }

    pub fn standby(self) -> &'static str {
        match self {
            Self::Node(_) => STANDBY,
            Self::Nic { link, .. } => nic_names(link)[1],
        }
    }

    pub fn layout(self, family: Family) -> Layout {
        match self {
            Self::Node(_) => Layout::new(family),
            Self::Nic { subject, .. } => Layout::of_subject(subject.address(family)),
        }
    }

    pub fn hooks(self, family: Family, is_needed: impl Fn(Check) -> bool) -> Vec<Chain> {
        match self {
            Self::Node(settings) => hooks::all(family, settings, is_needed),
            Self::Nic { link, subject } => nic_hooks::all(link, subject.address(family), is_needed),
        }
    }

    /// The server's address and port, as policies mean them. Inside a pod, a mesh's proxy may translate what arrives.
    pub fn server(self, direction: Direction) -> [Field; 2] {
        match (self, direction) {
            (Self::Nic { .. }, Direction::Ingress) => [Field::Addressed, Field::AddressedPort],
            _ => [Field::Server, Field::ServerPort],
        }
    }
}
