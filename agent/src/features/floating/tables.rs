//! Keeps the floating addresses' tables, and the routes by which replies stay on the link of their request.

use anyhow::Result;
use nodeweir_kernel::floating::{Content, FloatingTable, TABLE};
use nodeweir_link::{Netlink, sysctl};
use nodeweir_model::floating::Steering;
use nodeweir_model::{Family, PerFamily};

use super::routers::RouterMacs;
use crate::runtime::{ManagedTable, TableSpec};

pub const SPEC: TableSpec = TableSpec::named(TABLE);

pub struct Tables {
    pub managed: ManagedTable<FloatingTable>,
    /// The kernel is known to have no table.
    is_absent: PerFamily<bool>,
    /// What the routes were last written for. `None` if they must be checked.
    routed: Option<(Vec<Steering>, RouterMacs)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evictions {
    Keep,
    End,
}

impl Tables {
    pub fn new(managed: ManagedTable<FloatingTable>) -> Self {
        Self { managed, is_absent: PerFamily::default(), routed: None }
    }

    /// A node that answers for nothing, and steers nothing, has no table.
    pub fn write(&mut self, family: Family, content: Content, evictions: Evictions) -> Result<()> {
        if content.is_empty() {
            if !self.is_absent[family] {
                self.managed.remove(family)?;
                if family == Family::V4 {
                    FloatingTable::remove_arp_table(&self.managed.nftables)?;
                }
                self.is_absent[family] = true;
            }
            return Ok(());
        }
        self.is_absent[family] = false;
        if evictions == Evictions::End || self.managed.get(family).is_none_or(|table| *table.content() != content) {
            let load = |nftables| FloatingTable::load(nftables, family, content.clone());
            self.managed.write(family, load, |table| table.update(content.clone()))?;
        }
        Ok(())
    }

    pub fn check_routes_again(&mut self) {
        self.routed = None;
    }

    pub fn steer(&mut self, steerings: &[Steering], routers: &RouterMacs, netlink: &mut Netlink) -> Result<()> {
        let wanted = (steerings.to_vec(), routers.clone());
        if self.routed.as_ref() == Some(&wanted) {
            return Ok(());
        }
        for steering in steerings.iter().filter(|steering| steering.family == Family::V4) {
            sysctl::loosen_reverse_path(&steering.name)?;
        }
        netlink.steer_replies(steerings, routers)?;
        self.routed = Some(wanted);
        Ok(())
    }
}
