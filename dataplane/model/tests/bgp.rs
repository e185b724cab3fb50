//! A BGP session against a model router, which reads our messages with an independent library.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::capabilities::BgpCapability;
use netgauze_bgp_pkt::path_attribute::{AsPath, MpReach, MpUnreach, PathAttributeValue};
use netgauze_bgp_pkt::update::BgpUpdateMessage;
use netgauze_bgp_pkt::wire::deserializer::BgpParsingContext;
use netgauze_parse_utils::reader::SliceReader;
use netgauze_parse_utils::traits::ParseFromWithOneInput;
use nodeweir_model::Family;
use nodeweir_model::arbitrary::{noise, seeded};
use nodeweir_model::bgp::*;
use proptest::prelude::*;

const ROUTER_ASN: u32 = 64512;
const OWN_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const OWN_V6: &str = "2001:db8:1::2";
const BOTH_FAMILIES: [u8; 12] = [1, 4, 0, 1, 0, 1, 1, 4, 0, 2, 0, 1];
const FOUR_BYTE_ASN: [u8; 6] = [65, 4, 0, 0, 0xfc, 0];
const EXTENDED_NEXT_HOP: [u8; 8] = [5, 6, 0, 1, 0, 1, 0, 2];

#[derive(Clone, Debug, Default, PartialEq)]
struct Route {
    next_hop: Option<IpAddr>,
    path: Vec<u32>,
    local_pref: Option<u32>,
    communities: BTreeSet<Community>,
}

struct Rig {
    session: Session,
    offer: Offer,
    now: Instant,
    context: BgpParsingContext,
    unread: Vec<u8>,
    table: BTreeMap<IpNet, Route>,
    ends_of_rib: usize,
    updates: usize,
    others: Vec<BgpMessage>,
}

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[0xff; 16][..], &(19 + body.len() as u16).to_be_bytes(), &[kind], body].concat()
}

/// An OPEN with these optional parameters, and a KEEPALIVE.
fn greeting_with(hold_seconds: u8, parameters: &[u8]) -> Vec<u8> {
    [message(1, &[&[4, 0xfc, 0, 0, hold_seconds, 192, 0, 2, 1], parameters].concat()), message(4, &[])].concat()
}

fn greeting(hold_seconds: u8, capabilities: &[u8]) -> Vec<u8> {
    let length = capabilities.len() as u8;
    greeting_with(hold_seconds, &[&[length + 2, 2, length], capabilities].concat())
}

impl Rig {
    fn new(own_asn: u32) -> Self {
        let peer = Peer {
            router: Router::Address("2001:db8:1::1".parse().unwrap()),
            port: 179,
            source: None,
            own_asn,
            router_asn: ROUTER_ASN,
            hold_seconds: 30,
            is_multihop: false,
            uses_bfd: false,
            password: None,
        };
        let hops = NextHops { v4: Some(OWN_V4), v6: OWN_V6.parse().ok(), can_extend: true };
        let introduction = Introduction { identifier: OWN_V4, restart_seconds: 120 };
        let offer = Offer::default();
        let now = Instant::now();
        Self {
            session: Session::new(peer, introduction, hops, &offer, now),
            offer,
            now,
            context: BgpParsingContext::asn2_default(),
            unread: Vec::new(),
            table: BTreeMap::new(),
            ends_of_rib: 0,
            updates: 0,
            others: Vec::new(),
        }
    }

    fn established(hold_seconds: u8) -> Self {
        let mut rig = Self::new(64513);
        rig.offer.routes = Arc::new([("203.0.113.1/32".parse().unwrap(), Arc::default())].into());
        rig.session.receive(&greeting(hold_seconds, &BOTH_FAMILIES), rig.now);
        rig.settle();
        rig
    }

    /// The router reads at most this many bytes.
    fn read(&mut self, most: usize) {
        self.session.advance(&self.offer, self.now);
        let count = most.min(self.session.unsent().len());
        self.unread.extend(&self.session.unsent()[..count]);
        if count > 0 {
            self.session.note_sent(count, self.now);
        }
        while let Some(&[high, low]) = self.unread.get(16..18)
            && let length = usize::from(u16::from_be_bytes([high, low]))
            && length <= self.unread.len()
        {
            assert!(length <= 4096);
            let bytes = Vec::from_iter(self.unread.drain(..length));
            match BgpMessage::parse(&mut SliceReader::new(&bytes[..]), &mut self.context).unwrap() {
                BgpMessage::Update(update) if update.end_of_rib().is_some() => self.ends_of_rib += 1,
                BgpMessage::Update(update) => self.apply(&update),
                other => self.others.push(other),
            }
        }
    }

    fn settle(&mut self) {
        (0..2).for_each(|_| self.read(usize::MAX));
    }

    fn apply(&mut self, update: &BgpUpdateMessage) {
        self.updates += 1;
        let mut route = Route::default();
        let mut gone = Vec::from_iter(update.withdraw_routes().iter().map(|it| IpNet::V4(it.network().address())));
        let mut new = Vec::from_iter(update.nlri().iter().map(|it| IpNet::V4(it.network().address())));
        for attribute in update.path_attributes() {
            match attribute.value() {
                PathAttributeValue::Origin(_) => {}
                PathAttributeValue::NextHop(hop) => route.next_hop = Some(hop.next_hop().into()),
                PathAttributeValue::LocalPreference(preference) => route.local_pref = Some(preference.metric()),
                PathAttributeValue::AsPath(AsPath::As2PathSegments(segments)) => {
                    route.path = segments.iter().flat_map(|it| it.as_numbers()).map(|&asn| asn.into()).collect();
                }
                PathAttributeValue::AsPath(AsPath::As4PathSegments(segments)) => {
                    route.path = segments.iter().flat_map(|it| it.as_numbers()).copied().collect();
                }
                PathAttributeValue::As4Path(path) => {
                    assert!(route.path.iter().all(|&asn| asn == 23456));
                    route.path = path.segments().iter().flat_map(|it| it.as_numbers()).copied().collect();
                }
                PathAttributeValue::Communities(all) => {
                    let parts = |value: u32| Community::Standard([(value >> 16) as u16, value as u16]);
                    route.communities.extend(all.communities().iter().map(|it| parts(it.value())));
                }
                PathAttributeValue::LargeCommunities(all) => {
                    let all =
                        all.communities().iter().map(|it| [it.global_admin(), it.local_data1(), it.local_data2()]);
                    route.communities.extend(all.map(Community::Large));
                }
                PathAttributeValue::MpReach(MpReach::Ipv4Unicast { next_hop, nlri, .. }) => {
                    route.next_hop = Some(*next_hop);
                    new.extend(nlri.iter().map(|it| IpNet::V4(it.network().address())));
                }
                PathAttributeValue::MpReach(MpReach::Ipv6Unicast { next_hop_global, nlri, .. }) => {
                    route.next_hop = Some((*next_hop_global).into());
                    new.extend(nlri.iter().map(|it| IpNet::V6(it.network().address())));
                }
                PathAttributeValue::MpUnreach(MpUnreach::Ipv6Unicast { nlri }) => {
                    gone.extend(nlri.iter().map(|it| IpNet::V6(it.network().address())));
                }
                other => panic!("unexpected {other:?}"),
            }
        }
        gone.iter().for_each(|prefix| assert!(self.table.remove(prefix).is_some(), "{prefix} was not announced"));
        self.table.extend(new.into_iter().map(|prefix| (prefix, route.clone())));
    }

    fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(deadline) = self.session.deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.settle();
        }
        self.now = end;
    }
}

fn attributes() -> impl Strategy<Value = Arc<Attributes>> {
    let community =
        prop_oneof![any::<[u16; 2]>().prop_map(Community::Standard), any::<[u32; 3]>().prop_map(Community::Large)];
    let preference = prop::sample::select(&[Preference::Usual, Preference::Fallback, Preference::LastResort][..]);
    (prop::collection::btree_set(community, 0..=Community::LIMIT), any::<Option<u32>>(), preference)
        .prop_map(|(communities, local_pref, preference)| Arc::new(Attributes { communities, local_pref, preference }))
}

/// Runs of neighbouring prefixes, some too long for one message.
fn routes() -> impl Strategy<Value = Routes> {
    let run = (any::<bool>(), 0..50_u128, prop_oneof![0..20_u128, 0..1200_u128], 0..10_u8, attributes());
    prop::collection::vec(run, 0..4).prop_map(|runs| {
        let prefixes = runs.into_iter().flat_map(|(is_v4, first, count, host_bits, attributes)| {
            let (family, base, bits) =
                if is_v4 { (Family::V4, 10 << 24, 32) } else { (Family::V6, 0x2001 << 112, 128) };
            let prefix =
                move |number| IpNet::new_assert(family.address(base + (number << host_bits)), bits - host_bits);
            (first..first + count).map(move |number| (prefix(number), attributes.clone()))
        });
        prefixes.collect()
    })
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn however_slowly_a_router_reads_it_ends_with_the_last_offer(
        own_asn in prop::sample::select(&[ROUTER_ASN, 64513, 4_200_000_000][..]),
        [has_four_bytes, extends] in any::<[bool; 2]>(),
        steps in prop::collection::vec((routes(), 0..9000_usize), 1..6),
    ) {
        let mut rig = Rig::new(own_asn);
        let offered = [(true, &BOTH_FAMILIES[..]), (has_four_bytes, &FOUR_BYTE_ASN), (extends, &EXTENDED_NEXT_HOP)];
        let capabilities = Vec::from_iter(offered.iter().filter(|it| it.0).flat_map(|it| it.1).copied());
        rig.settle();
        rig.context.set_asn4(has_four_bytes);
        rig.session.receive(&greeting(30, &capabilities), rig.now);
        for (routes, most) in steps {
            rig.offer.routes = routes.into();
            rig.read(most);
        }
        prop_assert_eq!(rig.ends_of_rib, 0);
        rig.offer.is_complete = true;
        rig.settle();

        let expected = rig.offer.routes.iter().map(|(&prefix, attributes)| {
            let usual = attributes.local_pref.unwrap_or(100);
            let mut communities = attributes.communities.clone();
            let (length, local_pref) = match attributes.preference {
                Preference::Usual => (1, usual),
                Preference::Fallback => (3, usual / 2),
                Preference::LastResort => {
                    communities.insert(Community::GRACEFUL_SHUTDOWN);
                    (5, 0)
                }
            };
            let is_internal = own_asn == ROUTER_ASN;
            let next_hop = if prefix.addr().is_ipv4() && !extends { Some(OWN_V4.into()) } else { OWN_V6.parse().ok() };
            let path = vec![own_asn; if is_internal { 0 } else { length }];
            (prefix, Route { next_hop, path, local_pref: is_internal.then_some(local_pref), communities })
        });
        prop_assert_eq!(&rig.table, &expected.collect());
        prop_assert_eq!(rig.ends_of_rib, 2);
    }

    #[test]
    fn noise_ends_a_session_or_changes_nothing(kind in 1..7_u8, body in noise(60), is_framed: bool) {
        for mut rig in [Rig::new(64513), Rig::established(30)] {
            let before = rig.session.phase();
            rig.session.receive(&if is_framed { message(kind, &body) } else { body.clone() }, rig.now);
            rig.session.advance(&rig.offer, rig.now);
            match rig.session.phase() {
                Phase::Ended(Ending::ByRouter(_)) => prop_assert!(rig.session.unsent().is_empty()),
                Phase::Ended(_) => {
                    rig.settle();
                    prop_assert!(matches!(rig.others.last(), Some(BgpMessage::Notification(_))));
                }
                phase => prop_assert_eq!(phase, before),
            }
        }
    }
}

#[test]
fn our_open_asks_the_router_to_keep_both_families_through_a_restart() {
    let mut rig = Rig::new(4_200_000_000);
    rig.settle();
    let [BgpMessage::Open(open)] = &rig.others[..] else { panic!("{:?}", rig.others) };
    assert_eq!((open.my_as(), open.my_asn4(), open.hold_time()), (23456, 4_200_000_000, 30));
    let restart = open.capabilities().into_iter().find_map(|it| match it {
        BgpCapability::GracefulRestartCapability(restart) => Some(restart),
        _ => None,
    });
    let restart = restart.unwrap();
    assert!(restart.restart() && restart.time() == 120);
    assert_eq!(Vec::from_iter(restart.address_families().iter().map(|it| it.forwarding_state())), [true; 2]);
}

#[test]
fn a_router_may_have_unknown_capabilities_long_parameters_or_none() {
    let carries = |greeting: Vec<u8>| {
        let mut rig = Rig::new(64513);
        rig.session.receive(&greeting, rig.now);
        let Phase::Established { carriage, .. } = rig.session.phase() else { panic!("{:?}", rig.session.phase()) };
        Family::ALL.map(|family| carriage[family] != Carriage::RouterDeclines)
    };
    let unknown = [1, 4, 0x7f, 0, 0, 99, 8, 4, 0, 1, 4, 2, 200, 1, 0];
    assert_eq!(carries(greeting(30, &[&unknown, &BOTH_FAMILIES[6..]].concat())), [false, true]);
    assert_eq!(carries(greeting_with(30, &[&[255, 255, 0, 15, 2, 0, 12][..], &BOTH_FAMILIES].concat())), [true, true]);
    assert_eq!(carries(greeting_with(30, &[0])), [true, false]);
}

#[test]
fn the_lower_hold_time_sets_the_keepalives_and_ends_a_silent_routers_session() {
    let mut rig = Rig::established(9);
    rig.others.clear();
    rig.pass(8);
    rig.session.receive(&message(4, &[]), rig.now);
    rig.pass(8);
    assert_eq!(rig.others, vec![BgpMessage::KeepAlive; 5]);
    rig.pass(1);
    assert_eq!(rig.session.phase(), Phase::Ended(Ending::ByUs(Notification::HOLD_TIMER_EXPIRED)));
}

#[test]
fn a_router_that_stops_reading_is_left_even_without_a_hold_time() {
    let mut rig = Rig::established(0);
    rig.pass(3600);
    rig.offer.routes = Arc::default();
    rig.read(0);
    assert!(matches!(rig.session.phase(), Phase::Established { .. }));
    rig.now = rig.session.deadline().unwrap();
    rig.read(0);
    assert_eq!(rig.session.phase(), Phase::Ended(Ending::RouterStalls));
}

#[test]
fn a_router_gets_its_refresh_but_only_once_a_second() {
    let mut rig = Rig::established(30);
    for _ in 0..100 {
        rig.session.receive(&message(5, &[0, 1, 0, 1]), rig.now);
        rig.settle();
    }
    assert_eq!(rig.updates, 2);
    rig.pass(5);
    assert_eq!(rig.updates, 3);
}
