//! What a DHCP server has granted. Its message is outside input.

use std::net::{IpAddr, Ipv4Addr};

use dhcproto::v4::{DhcpOption, Message, OptionCode};
use ipnet::Ipv4Net;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::overload;
use crate::Mac;
use crate::dra::parameters::{RouteEntry, is_usable};

const MAX_ROUTES: usize = 64;
/// Every IPv4 host must accept a packet of this size.
const LEAST_MTU: u32 = 576;
const LEAST_RETRY_PAUSE: SignedDuration = SignedDuration::from_secs(2);
/// RFC 2131 doubles the pause up to this.
const LONGEST_RETRY_PAUSE: SignedDuration = SignedDuration::from_secs(64);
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

#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error("it is not a DHCP message")]
    Malformed,
    #[error("{0} is not an address that a link can have")]
    UnusableAddress(Ipv4Addr),
    #[error("it has no subnet mask")]
    NoMask,
    #[error("{0} is not a subnet mask")]
    BadMask(Ipv4Addr),
    #[error("it has no lease time")]
    NoLeaseTime,
    #[error("it names no server")]
    NoServer,
    #[error("{0}")]
    TimeOutOfRange(jiff::Error),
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
    /// Reads the lease in a reply's UDP payload. Its times count from when we `asked`. The caller checks that the reply
    /// is an ACK of its own request.
    pub fn decode(payload: &[u8], next_hop: Mac, asked: Timestamp) -> Result<Self, LeaseError> {
        let ack = overload::decode(payload).ok_or(LeaseError::Malformed)?;
        let ip = ack.yiaddr();
        if !is_usable(ip.into()) {
            return Err(LeaseError::UnusableAddress(ip));
        }
        let mask = *option!(ack, SubnetMask).ok_or(LeaseError::NoMask)?;
        let lease_time = *option!(ack, AddressLeaseTime).ok_or(LeaseError::NoLeaseTime)?;
        let address = match Ipv4Net::with_netmask(ip, mask) {
            Ok(net) if net.prefix_len() > 0 => net,
            _ => return Err(LeaseError::BadMask(mask)),
        };

        let expires = lease_time.max(2 * LEAST_TIME);
        let rebinds = option!(ack, Rebinding).copied().unwrap_or(expires - expires / 8).clamp(LEAST_TIME, expires);
        let renews = option!(ack, Renewal).copied().unwrap_or(expires / 2).clamp(LEAST_TIME, rebinds);
        let after = |seconds: u32| {
            asked.checked_add(SignedDuration::from_secs(seconds.into())).map_err(LeaseError::TimeOutOfRange)
        };
        Ok(Self {
            address,
            routes: routes(&ack),
            mtu: option!(ack, InterfaceMtu).map(|&mtu| mtu.into()).filter(|&mtu| mtu >= LEAST_MTU),
            server: server(&ack).ok_or(LeaseError::NoServer)?,
            next_hop,
            renews: after(renews)?,
            rebinds: after(rebinds)?,
            expires: after(expires)?,
        })
    }

    /// Rounded down.
    pub fn seconds_left(&self, now: Timestamp) -> u32 {
        now.duration_until(self.expires).as_secs().clamp(0, u32::MAX.into()) as u32
    }
}

/// When to ask again after some `failures` in a row. With a lease that is after half the time to its next stage, as
/// RFC 2131 has it, and without one the pause doubles each time.
pub fn next_attempt(lease: Option<&Lease>, failures: u32, now: Timestamp) -> Timestamp {
    let next_stage = match lease {
        Some(lease) if lease.rebinds > now => lease.rebinds,
        Some(lease) if lease.expires > now => lease.expires,
        _ => return now + (LEAST_RETRY_PAUSE * (1 << failures.saturating_sub(1).min(8))).min(LONGEST_RETRY_PAUSE),
    };
    now + (now.duration_until(next_stage) / 2).max(LEAST_RETRY_PAUSE)
}

/// Classless routes, if there are any, replace the router (RFC 3442).
fn routes(ack: &Message) -> Vec<RouteEntry> {
    let router = option!(ack, Router).and_then(|routers| routers.first());
    let offered = match (option!(ack, ClasslessStaticRoute), router) {
        (Some(classless), _) => classless.clone(),
        (None, Some(&router)) => vec![(Ipv4Net::default(), router)],
        (None, None) => Vec::new(),
    };
    let mut routes = Vec::new();
    for (destination, gateway) in offered {
        let gateway = if gateway.is_unspecified() { None } else { Some(IpAddr::V4(gateway)) };
        if gateway.is_none_or(|ip| is_usable(ip) && ip != ack.yiaddr()) {
            routes.push(RouteEntry::new(destination.trunc().into(), gateway));
        }
    }
    routes.truncate(MAX_ROUTES);
    routes
}

#[cfg(test)]
mod tests {
    use dhcproto::Encodable;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary::seeded;

    /// An answer with all that it must have, and then the `more` options, each as its code and its value.
    fn read(more: &[(u8, Vec<u8>)]) -> Result<Lease, LeaseError> {
        let none = Ipv4Addr::UNSPECIFIED;
        let own = Ipv4Addr::new(10, 0, 0, 5);
        let mut bytes = Message::new(none, own, none, none, &[2; 6]).to_vec().unwrap();
        bytes.extend([1, 4, 255, 255, 255, 0, 51, 4, 0, 0, 0, 80, 54, 4, 10, 0, 0, 1, 0]);
        for (code, value) in more {
            bytes.extend([*code, value.len() as u8]);
            bytes.extend(value);
        }
        Lease::decode(&bytes, Mac::default(), Timestamp::UNIX_EPOCH)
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
