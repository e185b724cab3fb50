//! Which queueing disciplines each link has.

use std::collections::HashMap;

use netlink_packet_route::RouteNetlinkMessage::{GetQueueDiscipline, NewQueueDiscipline};
use netlink_packet_route::tc::{TcAttribute, TcMessage};

use crate::{Error, Netlink};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Qdiscs {
    /// What the link sends can wait, and so may be limited, delayed or dropped.
    pub has_queue: bool,
    pub filters: Option<FilterQdisc>,
}

/// A link can have only one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FilterQdisc {
    Clsact,
    /// It has no place for egress filters.
    Ingress,
}

impl Netlink {
    /// By the index of the link. Links that are down may be missing.
    pub fn qdiscs(&mut self) -> Result<HashMap<u32, Qdiscs>, Error> {
        let mut links = HashMap::<_, Qdiscs>::new();
        for answer in self.dump("list queueing disciplines", GetQueueDiscipline(TcMessage::default()))? {
            let NewQueueDiscipline(TcMessage { header, attributes, .. }) = answer else { continue };
            let [TcAttribute::Kind(kind), ..] = &attributes[..] else { continue };
            let link = links.entry(header.index as u32).or_default();
            match &**kind {
                "clsact" => link.filters = Some(FilterQdisc::Clsact),
                "ingress" => link.filters = Some(FilterQdisc::Ingress),
                "noqueue" => {}
                _ => link.has_queue = true,
            }
        }
        Ok(links)
    }
}
