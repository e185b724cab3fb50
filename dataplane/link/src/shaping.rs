//! Rate limits.

use netlink_packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_EXCL, Nla};
use netlink_packet_route::RouteNetlinkMessage::{GetQueueDiscipline, NewQueueDiscipline, NewTrafficFilter};
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute, TcFilterU32Option,
    TcHandle, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcU32Key, TcU32Selector, TcU32SelectorFlags,
};

use crate::error::allow_existing;
use crate::packet_path::clsact;
use crate::{Error, Link, Netlink};

const TBF_PARAMETERS: u16 = 1;
const TBF_RATE: u16 = 4;
const TBF_BURST: u16 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub bytes_per_second: u64,
    /// In bytes. By default, what the rate allows in 20 ms.
    pub burst: Option<u64>,
}

impl Netlink {
    /// Limits what `link` sends.
    pub fn limit(&mut self, link: &Link, Limit { bytes_per_second: rate, burst }: Limit) -> Result<(), Error> {
        let narrow = |value: u64| u32::try_from(value).unwrap_or(u32::MAX).to_ne_bytes();
        let burst = burst.unwrap_or(rate / 50).max(2 * u64::from(link.mtu));
        // 50 ms, and at least one offloaded packet.
        let queue = burst.saturating_add((rate / 20).max(64 * 1024));
        // `struct tc_tbf_qopt`: a rate on Ethernet, no peak rate, the queue, and two fields that the burst replaces.
        let parameters = [&[0, 1, 0, 0, 0, 0, 0, 0][..], &narrow(rate), &[0; 12], &narrow(queue), &[0; 8]].concat();
        let options =
            [(TBF_PARAMETERS, parameters), (TBF_RATE, rate.to_ne_bytes().into()), (TBF_BURST, narrow(burst).into())];
        let options = options.map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value)));
        let request = message(link, TcHandle::ROOT, "tbf", options.into());
        self.ask(
            format_args!("limit the rate of {}", link.name),
            NewQueueDiscipline(request),
            NLM_F_CREATE | NLM_F_EXCL,
        )
        .map(drop)
    }

    /// The bytes a second that `link` may send, capped at `u32::MAX`.
    pub fn rate(&mut self, link: &Link) -> Result<Option<u32>, Error> {
        let answers = self.dump("list queueing disciplines", GetQueueDiscipline(TcMessage::default()))?;
        Ok(answers.into_iter().find_map(|answer| match answer {
            NewQueueDiscipline(qdisc) if qdisc.header.index == link.index as i32 => tbf_rate(&qdisc.attributes),
            _ => None,
        }))
    }

    /// Limits what `link` receives, by sending it through a new device, where it can queue.
    pub fn limit_received(&mut self, link: &Link, ifb_name: &str, limit: Limit) -> Result<(), Error> {
        self.delete_link(ifb_name)?;
        let ifb = self.create_ifb(ifb_name, link.mtu)?;
        self.limit(&ifb, limit)?;
        self.set_up(ifb_name)?;
        self.redirect(link, &ifb)
    }

    fn redirect(&mut self, link: &Link, ifb: &Link) -> Result<(), Error> {
        let mut hooks = message(link, TcHandle::CLSACT, "clsact", Vec::new());
        hooks.header.handle = TcHandle { major: 0xffff, minor: 0 };
        allow_existing(self.ask(
            format_args!("add clsact to {}", link.name),
            NewQueueDiscipline(hooks),
            NLM_F_CREATE | NLM_F_EXCL,
        ))?;

        let mut mirror = TcMirror::default();
        mirror.generic.action = TcActionType::Stolen;
        mirror.eaction = TcMirrorActionType::EgressRedir;
        mirror.ifindex = ifb.index;
        let mut action = TcAction::default();
        action.attributes = vec![
            TcActionAttribute::Kind("mirred".into()),
            TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror))]),
        ];
        let mut everything = TcU32Selector::default();
        everything.flags = TcU32SelectorFlags::Terminal;
        everything.nkeys = 1;
        everything.keys = vec![TcU32Key::default()];
        let options =
            [TcFilterU32Option::Selector(everything), TcFilterU32Option::Action(vec![action])].map(TcOption::U32);
        let mut filter = message(link, TcHandle { major: 0xffff, minor: TcHandle::MIN_INGRESS }, "u32", options.into());
        filter.header.info = u32::from(clsact::BANDWIDTH_LIMIT) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        self.ask(
            format_args!("redirect {} to {}", link.name, ifb.name),
            NewTrafficFilter(filter),
            NLM_F_CREATE | NLM_F_EXCL,
        )
        .map(drop)
    }
}

fn message(link: &Link, parent: TcHandle, kind: &str, options: Vec<TcOption>) -> TcMessage {
    let mut message = TcMessage::default();
    message.header.index = link.index as i32;
    message.header.parent = parent;
    message.attributes = vec![TcAttribute::Kind(kind.into()), TcAttribute::Options(options)];
    message
}

fn tbf_rate(attributes: &[TcAttribute]) -> Option<u32> {
    let [TcAttribute::Kind(kind), TcAttribute::Options(options), ..] = attributes else { return None };
    // The parser leaves the options whole: an attribute header, then `tc_tbf_qopt`.
    let option = options.first().filter(|_| kind == "tbf")?;
    let mut bytes = vec![0; option.value_len()];
    option.emit_value(&mut bytes);
    Some(u32::from_ne_bytes(*bytes.get(12..)?.first_chunk()?))
}
