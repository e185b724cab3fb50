//! The settings of a bridge that decide which of its packets netfilter sees.

use netlink_packet_route::link::{InfoBridge, InfoData, LinkInfo};
use nodeweir_model::{Family, PerFamily};

use crate::sysctl;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bridge {
    pub filters_vlans: bool,
    /// Its own `nf_call_iptables` and `nf_call_ip6tables`.
    asks_for_netfilter: PerFamily<bool>,
}

impl Bridge {
    pub(crate) fn read(info: &LinkInfo) -> Option<Self> {
        let LinkInfo::Data(InfoData::Bridge(settings)) = info else { return None };
        let call = |family| match family {
            Family::V4 => InfoBridge::NfCallIpTables(true),
            Family::V6 => InfoBridge::NfCallIp6Tables(true),
        };
        Some(Self {
            filters_vlans: settings.contains(&InfoBridge::VlanFiltering(true)),
            asks_for_netfilter: PerFamily::from_fn(|family| settings.contains(&call(family))),
        })
    }

    /// Whether `br_netfilter` shows the untagged packets between its ports to the family's hooks. No event tells of a
    /// change.
    pub fn calls_netfilter(self, family: Family) -> bool {
        let tables = if family == Family::V4 { "iptables" } else { "ip6tables" };
        // The sysctl exists only while the module is loaded.
        let for_all_bridges = sysctl::get(&format!("net/bridge/bridge-nf-call-{tables}"));
        for_all_bridges.is_ok_and(|value| value != 0 || self.asks_for_netfilter[family])
    }
}
