//! What a DHCP server has granted. Its message is outside input.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use dhcproto::v4::{DhcpOption, Message, OptionCode};
use ipnet::Ipv4Net;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use nodeweir_link::Mac;
use serde::{Deserialize, Serialize};

use crate::features::dra::parameters::{RouteEntry, is_usable};

const MAX_ROUTES: usize = 64;
/// In seconds. It keeps a server from making us ask without pause.
const LEAST_TIME: u32 = 2;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    pub address: Ipv4Net,
    pub routes: Vec<RouteEntry>,
    pub mtu: Option<u32>,
    pub server: Ipv4Addr,
    /// Of the server, or of its relay.
    pub next_hop: Mac,
    /// From then on we ask the server for more time.
    pub renews: Timestamp,
    /// From then on we ask any server.
    pub rebinds: Timestamp,
    pub expires: Timestamp,
}

macro_rules! option {
    ($message:expr, $name:ident) => {
        match $message.opts().get(OptionCode::$name) {
            Some(DhcpOption::$name(value)) => Some(value),
            _ => None,
        }
    };
}

pub fn server(message: &Message) -> Option<Ipv4Addr> {
    option!(message, ServerIdentifier).copied()
}

impl Lease {
    /// Its times count from when we `asked`.
    pub fn read(ack: &Message, next_hop: Mac, asked: Timestamp) -> Result<Self> {
        let ip = ack.yiaddr();
        ensure!(is_usable(ip.into()), "{ip} is not an address that a link can have");
        let mask = *option!(ack, SubnetMask).context("it has no subnet mask")?;
        let address = Ipv4Net::with_netmask(ip, mask).ok().filter(|net| net.prefix_len() > 0);

        let whole = (*option!(ack, AddressLeaseTime).context("it has no lease time")?).max(2 * LEAST_TIME);
        let rebinds = option!(ack, Rebinding).map_or(whole - whole / 8, |&time| time).clamp(LEAST_TIME, whole);
        let renews = option!(ack, Renewal).map_or(whole / 2, |&time| time).clamp(LEAST_TIME, rebinds);
        let after = |seconds: u32| asked.checked_add(SignedDuration::from_secs(seconds.into()));
        Ok(Self {
            address: address.with_context(|| format!("{mask} is not a subnet mask"))?,
            routes: routes(ack),
            mtu: option!(ack, InterfaceMtu).map(|&mtu| mtu.into()).filter(|&mtu| mtu >= 576),
            server: server(ack).context("it names no server")?,
            next_hop,
            renews: after(renews)?,
            rebinds: after(rebinds)?,
            expires: after(whole)?,
        })
    }
}

/// Classless routes, if there are any, replace the router (RFC 3442).
fn routes(ack: &Message) -> Vec<RouteEntry> {
    let default = || option!(ack, Router).into_iter().flatten().take(1).map(|&to| (Ipv4Net::default(), to)).collect();
    let route = |(destination, gateway): (Ipv4Net, Ipv4Addr)| {
        let gateway = Some(IpAddr::V4(gateway)).filter(|ip| !ip.is_unspecified());
        let fits = gateway.is_none_or(|ip| is_usable(ip) && ip != ack.yiaddr());
        fits.then(|| RouteEntry { destination: destination.trunc().into(), gateway, table: None })
    };
    let all = option!(ack, ClasslessStaticRoute).cloned().unwrap_or_else(default);
    all.into_iter().filter_map(route).take(MAX_ROUTES).collect()
}

#[cfg(test)]
mod tests {
    use dhcproto::{Decodable, Encodable};
    use nodeweir_model::arbitrary::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// An answer with all that it must have, and then the `more` options, each as its code and its value.
    fn read(more: &[(u8, Vec<u8>)]) -> Result<Lease> {
        let none = Ipv4Addr::UNSPECIFIED;
        let own = Ipv4Addr::new(10, 0, 0, 5);
        let mut bytes = Message::new(none, own, none, none, &[2; 6]).to_vec()?;
        bytes.extend([1, 4, 255, 255, 255, 0, 51, 4, 0, 0, 0, 80, 54, 4, 10, 0, 0, 1, 0]);
        more.iter().for_each(|(code, value)| bytes.extend([&[*code, value.len() as u8], &**value].concat()));
        Lease::read(&Message::from_bytes(&bytes)?, Mac::default(), Timestamp::UNIX_EPOCH)
    }

    #[test]
    fn classless_routes_replace_the_router_and_times_have_defaults() {
        let routes = |lease: Lease| {
            lease.routes.iter().map(|it| format!("{} {:?}", it.destination, it.gateway)).collect::<Vec<_>>()
        };
        let router = (3, vec![10, 0, 0, 1]);
        let classless = (121, vec![8, 11, 10, 0, 0, 2, 16, 12, 1, 0, 0, 0, 0]);
        let lease = read(std::slice::from_ref(&router)).unwrap();
        assert_eq!([lease.renews, lease.rebinds, lease.expires].map(Timestamp::as_second), [40, 70, 80]);
        assert_eq!(routes(lease), ["0.0.0.0/0 Some(10.0.0.1)"]);
        assert_eq!(routes(read(&[router, classless]).unwrap()), ["11.0.0.0/8 Some(10.0.0.2)", "12.1.0.0/16 None"]);
    }

    proptest! {
        #![proptest_config(seeded(3000))]

        #[test]
        fn any_options_give_an_error_or_an_orderly_lease(
            options in vec((prop_oneof![any::<u8>(), 51..60_u8], prop_oneof![vec(any::<u8>(), 0..12), vec(0..2_u8, 4)]), 0..4),
        ) {
            if let Ok(lease) = read(&options) {
                prop_assert!([Timestamp::from_second(2).unwrap(), lease.renews, lease.rebinds, lease.expires].is_sorted());
                prop_assert!(lease.routes.iter().flat_map(|route| route.gateway).all(is_usable));
            }
        }
    }
}
