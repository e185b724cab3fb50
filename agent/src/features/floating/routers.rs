//! Learns the MAC of a link's router where no route names it.

use std::collections::BTreeMap;

use anyhow::Result;
use nodeweir_kernel::floating::FloatingTable;
use nodeweir_link::Netlink;
use nodeweir_model::floating::Steering;
use nodeweir_model::{Family, Mac};

use crate::runtime::ManagedTable;

/// By the link's index.
pub type RouterMacs = BTreeMap<(u32, Family), Mac>;

#[derive(Default)]
pub struct Routers {
    /// Those that replies go to.
    pub known: RouterMacs,
    /// Those of them from which this node gets connections now. It tells the others, which are then ready to take over.
    pub seen: RouterMacs,
}

impl Routers {
    /// `heard` is what the other nodes see. Says whether [`seen`](Self::seen) has changed.
    pub fn learn(
        &mut self,
        steerings: &[Steering],
        tables: &ManagedTable<FloatingTable>,
        heard: &RouterMacs,
    ) -> Result<bool> {
        let mut new = Self::default();
        for &Steering { link, family, .. } in steerings.iter().filter(|steering| steering.router.is_none()) {
            let key = (link, family);
            let known = self.known.get(&key).copied();
            let clients = tables.get(family).map(|table| table.routers(link)).transpose()?.unwrap_or_default();
            // A host on the link that sends from another of its addresses looks like a router with one client.
            let seen =
                clients.into_iter().max_by_key(|&(mac, clients)| (clients, Some(mac) == known)).map(|(mac, _)| mac);
            new.seen.extend(seen.map(|mac| (key, mac)));
            new.known.extend(seen.or(heard.get(&key).copied()).or(known).map(|mac| (key, mac)));
        }
        Ok(std::mem::replace(self, new).seen != self.seen)
    }

    /// Takes over what an earlier agent has learnt.
    pub fn inherit(&mut self, steerings: &[Steering], netlink: &mut Netlink) -> Result<()> {
        for &Steering { link, family, .. } in steerings.iter().filter(|steering| steering.router.is_none()) {
            if !self.known.contains_key(&(link, family)) {
                self.known.extend(netlink.learnt_router(link, family)?.map(|mac| ((link, family), mac)));
            }
        }
        Ok(())
    }
}
