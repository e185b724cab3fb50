use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use dhcproto::v4::{DhcpOption, Message, MessageType, Opcode, OptionCode};
use dhcproto::{Decodable, Encodable};
use jiff::Timestamp;

use super::*;
use crate::Mac;

const XID: u32 = 7;
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 5);
const SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const SERVER_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

fn client() -> ClientIdentity {
    ClientIdentity { mac: Mac([2; 6]), id: "claim-0".into(), mtu: 9000 }
}

fn start() -> DhcpTime {
    DhcpTime { monotonic: Instant::now(), wall: Timestamp::UNIX_EPOCH }
}

fn after(time: DhcpTime, seconds: u64) -> DhcpTime {
    let delay = Duration::from_secs(seconds);
    DhcpTime { monotonic: time.monotonic + delay, wall: time.wall + delay }
}

/// For 80 seconds, with routes to 10.96.0.0/16 and 11.0.0.0/8.
fn reply(kind: MessageType, xid: u32, server: Ipv4Addr) -> Vec<u8> {
    let none = Ipv4Addr::UNSPECIFIED;
    let mut message = Message::new_with_id(xid, none, ADDRESS, none, none, &[2; 6]);
    message.set_opcode(Opcode::BootReply);
    let routes = ["10.96.0.0/16", "11.0.0.0/8"].map(|net| (net.parse().unwrap(), SERVER));
    let options = message.opts_mut();
    options.insert(DhcpOption::MessageType(kind));
    options.insert(DhcpOption::ServerIdentifier(server));
    options.insert(DhcpOption::SubnetMask(Ipv4Addr::new(255, 255, 255, 0)));
    options.insert(DhcpOption::AddressLeaseTime(80));
    options.insert(DhcpOption::ClasslessStaticRoute(routes.into()));
    message.to_vec().unwrap()
}

fn received(payload: &[u8]) -> DhcpEvent<'_> {
    DhcpEvent::Received { sender: SERVER_MAC, payload }
}

fn sent<T>(action: Result<DhcpAction<T>, DhcpError>) -> Datagram {
    let Ok(DhcpAction::Send { datagram, .. }) = action else { panic!("nothing is sent") };
    datagram
}

fn type_of(datagram: &Datagram) -> Option<MessageType> {
    Message::from_bytes(&datagram.payload).unwrap().opts().msg_type()
}

fn acquire(node_address: &str, cluster_range: &str, now: DhcpTime) -> AcquireExchange {
    let node_addresses = vec![node_address.parse().unwrap()];
    let cluster_ranges = vec![cluster_range.parse().unwrap()];
    AcquireExchange::new(client(), node_addresses, cluster_ranges, XID, now.monotonic + ACQUIRE_TIMEOUT, now)
}

#[test]
fn a_lease_comes_from_the_chosen_server_and_has_no_route_into_the_cluster() {
    let now = start();
    let mut exchange = acquire("10.0.0.9", "10.96.0.0/12", now);
    assert_eq!(type_of(&sent(exchange.handle(DhcpEvent::Timer, now))), Some(MessageType::Discover));

    // A late offer still leaves the request its whole time.
    let offer = reply(MessageType::Offer, XID, SERVER);
    assert_eq!(type_of(&sent(exchange.handle(received(&offer), after(now, 11)))), Some(MessageType::Request));
    assert_eq!(type_of(&sent(exchange.handle(DhcpEvent::Timer, after(now, 13)))), Some(MessageType::Request));

    let of_other_client = reply(MessageType::Ack, XID + 1, SERVER);
    let of_other_server = reply(MessageType::Nak, XID, Ipv4Addr::new(10, 0, 0, 2));
    for stray in [of_other_client, of_other_server, offer, vec![1, 2, 3]] {
        assert!(matches!(exchange.handle(received(&stray), after(now, 14)), Ok(DhcpAction::Listen { .. })));
    }
    let ack = reply(MessageType::Ack, XID, SERVER);
    let Ok(DhcpAction::Finish(lease)) = exchange.handle(received(&ack), after(now, 14)) else { panic!("no lease") };
    assert_eq!(lease.expires.as_second(), 11 + 80);
    assert!(lease.routes.iter().map(|route| route.destination.to_string()).eq(["11.0.0.0/8"]));
}

#[test]
fn each_failure_to_acquire_is_named() {
    let now = start();
    let failure = |node_address, cluster_range, answer| {
        let mut exchange = acquire(node_address, cluster_range, now);
        exchange.handle(received(&reply(MessageType::Offer, XID, SERVER)), now)?;
        exchange.handle(received(&reply(answer, XID, SERVER)), now)
    };
    assert!(matches!(failure("10.0.0.5", "10.96.0.0/12", MessageType::Ack), Err(DhcpError::AddressOfNode { .. })));
    assert!(matches!(failure("10.0.0.9", "10.0.0.0/8", MessageType::Ack), Err(DhcpError::AddressOfCluster { .. })));
    assert!(matches!(failure("10.0.0.9", "10.96.0.0/12", MessageType::Nak), Err(DhcpError::OfferWithdrawn { .. })));
    let silence = acquire("10.0.0.9", "10.96.0.0/12", now).handle(DhcpEvent::Timer, after(now, 12)).unwrap_err();
    assert_eq!(silence.to_string(), "no DHCP server has answered in 12s");
}

#[test]
fn a_renewal_asks_its_server_first_and_changes_only_the_times() {
    let ack = reply(MessageType::Ack, XID, SERVER);
    let lease = Lease { routes: Vec::new(), ..Lease::decode(&ack, SERVER_MAC, Timestamp::UNIX_EPOCH).unwrap() };
    let now = after(start(), 40);
    let mut exchange = RenewExchange::with_address(&client(), lease.clone(), XID, now);
    let request = sent(exchange.handle(DhcpEvent::Timer, now));
    assert_eq!(request.source, ADDRESS);
    assert_eq!(request.destination, Destination { mac: SERVER_MAC, ip: SERVER });
    let Ok(DhcpAction::Finish(Renewal::Extended(new))) = exchange.handle(received(&ack), now) else {
        panic!("not extended")
    };
    assert_eq!(new.expires.as_second(), 40 + 80);
    assert_eq!(new.routes, []);

    let mut exchange = RenewExchange::without_address(&client(), lease.clone(), XID, now);
    assert_eq!(sent(exchange.handle(DhcpEvent::Timer, now)).source, Ipv4Addr::UNSPECIFIED);
    let nak = reply(MessageType::Nak, XID, SERVER);
    assert_eq!(exchange.handle(received(&nak), now).unwrap(), DhcpAction::Finish(Renewal::Refused));

    let late = after(now, 30);
    let mut exchange = RenewExchange::with_address(&client(), lease, XID, late);
    assert_eq!(sent(exchange.handle(DhcpEvent::Timer, late)).destination, Destination::BROADCAST);
    assert_eq!(exchange.handle(DhcpEvent::Timer, after(late, 4)).unwrap(), DhcpAction::Finish(Renewal::Unanswered));
}

#[test]
fn a_silent_server_is_asked_less_and_less_often() {
    let began = start();
    let mut now = began;
    let mut exchange = acquire("10.0.0.9", "10.96.0.0/12", now);
    let mut seconds = Vec::new();
    while let Ok(DhcpAction::Send { datagram, listen_until }) = exchange.handle(DhcpEvent::Timer, now) {
        let size = Message::from_bytes(&datagram.payload).unwrap().opts().get(OptionCode::MaxMessageSize).cloned();
        assert_eq!(size, Some(DhcpOption::MaxMessageSize(1500)));
        seconds.push((now.monotonic - began.monotonic).as_secs());
        now.monotonic = listen_until;
    }
    assert_eq!(seconds, [0, 1, 3, 7]);
    let pause = |failures| next_attempt(None, failures, Timestamp::UNIX_EPOCH).as_second();
    assert_eq!([1, 2, 3, 6, 7, u32::MAX].map(pause), [2, 4, 8, 64, 64, 64]);
}
