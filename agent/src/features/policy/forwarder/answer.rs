//! What a DNS answer says about names and their addresses.

use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData};
use nodeweir_model::policy::{DomainName, Resolution};

/// The most names from the question to the addresses. It also ends a loop of CNAMEs.
const LONGEST_CHAIN: usize = 16;

/// The addresses that `reply` gives to the `wanted` names on the way from the question through its CNAMEs. Any other
/// record counts for nothing.
pub fn resolutions(query: &[u8], reply: &[u8], wanted: impl Fn(&DomainName) -> bool) -> Vec<Resolution> {
    let (Ok(query), Ok(reply)) = (Message::from_vec(query), Message::from_vec(reply)) else { return Vec::new() };
    let [question] = &query.queries[..] else { return Vec::new() };
    let header = (reply.metadata.message_type, reply.metadata.op_code, reply.metadata.response_code);
    // A server may echo the records of a query, and the pod has written those.
    if header != (MessageType::Response, OpCode::Query, ResponseCode::NoError)
        || reply.queries != query.queries
        || !query.answers.is_empty()
    {
        return Vec::new();
    }

    let records = |owner: &Name| {
        Vec::from_iter(reply.answers.iter().filter(|it| it.dns_class == DNSClass::IN && it.name == *owner))
    };
    // Each wanted name so far, with the shortest TTL since.
    let (mut owner, mut names, mut found) = (&question.name, Vec::new(), Vec::new());
    for _ in 0..LONGEST_CHAIN {
        names.extend(DomainName::from_labels(owner).filter(&wanted).map(|name| (name, Duration::MAX)));
        let records = records(owner);
        let alias =
            records.iter().find_map(|it| if let RData::CNAME(to) = &it.data { Some((&to.0, it.ttl)) } else { None });
        let Some((target, seconds)) = alias else {
            for (address, seconds) in records.iter().filter_map(|it| Some((it.data.ip_addr()?, it.ttl))) {
                let resolution = |(name, least): &(DomainName, Duration)| Resolution {
                    name: name.clone(),
                    address,
                    ttl: ttl(seconds).min(*least),
                };
                found.extend(names.iter().map(resolution));
            }
            break;
        };
        names.iter_mut().for_each(|(_, least)| *least = ttl(seconds).min(*least));
        owner = target;
    }
    found
}

/// A TTL with its highest bit set means zero (RFC 2181, section 8).
fn ttl(seconds: u32) -> Duration {
    Duration::from_secs(if seconds.cast_signed() < 0 { 0 } else { seconds.into() })
}

/// A reply that makes the client try again.
pub fn failure(query: &[u8]) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok()?;
    let mut reply = Message::error_msg(query.metadata.id, query.metadata.op_code, ResponseCode::ServFail);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.add_queries(query.queries).to_vec().ok()
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use hickory_proto::op::Query;
    use hickory_proto::rr::rdata::CNAME;
    use hickory_proto::rr::{Record, RecordType};
    use nodeweir_model::arbitrary::{noise, seeded};
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// `data` is an address, or else the target of a CNAME.
    fn record(owner: &str, ttl: u32, data: &str) -> Record {
        let name = |text| Name::from_ascii(text).unwrap();
        let data = data.parse::<IpAddr>().map_or_else(|_| RData::CNAME(CNAME(name(data))), RData::from);
        Record::from_rdata(name(owner), ttl, data)
    }

    fn exchange(question: &str, answers: Vec<Record>) -> [Message; 2] {
        let mut query = Message::new(7, MessageType::Query, OpCode::Query);
        query.add_query(Query::query(Name::from_ascii(question).unwrap(), RecordType::A));
        let mut reply = query.clone().into_response();
        reply.add_answers(answers);
        [query, reply]
    }

    fn learnt(messages: &[Message; 2]) -> Vec<String> {
        let [query, reply] = messages.each_ref().map(|it| it.to_vec().unwrap());
        let found = resolutions(&query, &reply, |name| name.as_str().ends_with(".ok.io"));
        found.iter().map(|it| format!("{} {} {}", it.name, it.address, it.ttl.as_secs())).collect()
    }

    #[test]
    fn only_the_chain_from_the_question_counts_in_any_order_and_case() {
        let answers = vec![
            record("cdn.net.", 60, "192.0.2.1"),
            record("other.ok.io.", 60, "192.0.2.66"),
            record("B.ok.io.", 30, "CDN.net."),
            record("cdn.net.", u32::MAX, "2001:db8::1"),
            record("a.OK.io.", 5, "b.ok.io."),
        ];
        let mut messages = exchange("A.ok.IO.", answers);
        messages[1].add_additional(record("a.ok.io.", 60, "192.0.2.67"));
        let expected =
            ["a.ok.io 192.0.2.1 5", "b.ok.io 192.0.2.1 30", "a.ok.io 2001:db8::1 0", "b.ok.io 2001:db8::1 0"];
        assert_eq!(learnt(&messages), expected);
    }

    #[test]
    fn errors_echoes_loops_and_odd_labels_teach_nothing() {
        let good = exchange("a.ok.io.", vec![record("a.ok.io.", 9, "192.0.2.1")]);
        assert_eq!(learnt(&good), ["a.ok.io 192.0.2.1 9"]);
        let harms: [fn(&mut [Message; 2]); 5] = [
            |[_, reply]| reply.metadata.response_code = ResponseCode::Refused,
            |[_, reply]| reply.metadata.op_code = OpCode::Notify,
            |[_, reply]| reply.answers[0].dns_class = DNSClass::CH,
            |[query, _]| query.queries[0].name = Name::from_ascii("b.ok.io.").unwrap(),
            |[query, reply]| query.answers = reply.answers.clone(),
        ];
        for harm in harms {
            let mut messages = good.clone();
            harm(&mut messages);
            assert_eq!(learnt(&messages), [""; 0]);
        }
        let looping = vec![record("a.ok.io.", 9, "b.ok.io."), record("b.ok.io.", 9, "a.ok.io.")];
        assert_eq!(learnt(&exchange("a.ok.io.", looping)), [""; 0]);
        assert_eq!(learnt(&exchange(r"a\.ok.io.", vec![record(r"a\.ok.io.", 9, "192.0.2.1")])), [""; 0]);
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_damaged_reply_yields_at_most_the_addresses_that_it_holds(
            damage in vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
            tail in noise(20),
        ) {
            let messages = exchange("a.ok.io.", vec![record("a.ok.io.", 9, "b.net."), record("b.net.", 9, "192.0.2.1")]);
            let [query, mut reply] = messages.map(|it| it.to_vec().unwrap());
            reply.extend(tail);
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut reply) = byte);
            for found in resolutions(&query, &reply, |name| name.as_str() == "a.ok.io") {
                let IpAddr::V4(address) = found.address else { panic!("{found:?}") };
                prop_assert!(reply.windows(4).any(|bytes| bytes == address.octets()));
            }
            prop_assert!(failure(&reply).is_none_or(|failure| failure[..2] == reply[..2]));
        }
    }
}
