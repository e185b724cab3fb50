//! Which queueing disciplines each link has.

use std::collections::{BTreeSet, HashMap};

use netlink_packet_route::RouteNetlinkMessage::{GetQueueDiscipline, NewQueueDiscipline};
use netlink_packet_route::tc::{TcAttribute, TcMessage};

use crate::netlink::Message;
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
    /// Those of the `wanted` links, by index. Links that are down may be missing.
    ///
    /// It is a dump even for one link, since the kernel sends its answer to a plain request to every subscriber.
    pub fn qdiscs(&mut self, wanted: &BTreeSet<u32>) -> Result<HashMap<u32, Qdiscs>, Error> {
        let mut links = HashMap::<_, Qdiscs>::new();
        let mut request = TcMessage::default();
        match wanted.first() {
            None => return Ok(links),
            // Older kernels ignore this, and list every link's.
            Some(&only) if wanted.len() == 1 => request.header.index = only as i32,
            Some(_) => {}
        }
        let is_wanted = |answer: Message| link_of(answer).is_some_and(|link| wanted.contains(&link));
        for answer in self.dump_where("list queueing disciplines", GetQueueDiscipline(request), is_wanted)? {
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

/// `tcm_ifindex` of `struct tcmsg`.
fn link_of(answer: Message) -> Option<u32> {
    answer.payload().get(4..)?.first_chunk().copied().map(u32::from_ne_bytes)
}
