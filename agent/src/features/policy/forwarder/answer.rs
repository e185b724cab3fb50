//! What a DNS answer says about names and their addresses.

use std::net::IpAddr;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record};
use hickory_proto::serialize::binary::BinDecodable;
use nodeweir_model::policy::{DomainName, RECORD_LIMIT, Resolution};

/// The most names from the question to the addresses. It also ends a loop of CNAMEs.
const LONGEST_CHAIN: usize = 16;
const HEADER_LENGTH: usize = 12;

/// Each of the names resolves to each of the addresses.
pub struct Answer {
    /// In order from the question, each with the shortest TTL of the CNAMEs that follow it.
    names: Vec<(DomainName, Duration)>,
    addresses: Vec<(IpAddr, Duration)>,
}

impl Answer {
    /// Follows the reply's CNAMEs from the question to the addresses, and keeps the `wanted` names on that path. Other
    /// records are ignored. Returns `None` if no name or no address is left.
    pub fn parse(query: &[u8], reply: &[u8], wanted: impl Fn(&DomainName) -> bool) -> Option<Self> {
        Self::follow(question(query)?, reply, wanted)
    }

    /// The name that a reply is about, and its addresses. Nothing shows that anyone has asked for it.
    pub fn overheard(reply: &[u8]) -> Option<(DomainName, Vec<IpAddr>)> {
        let question = Query::from_bytes(reply.get(HEADER_LENGTH..)?).ok()?;
        let name = DomainName::from_labels(&question.name)?;
        let answer = Self::follow(question, reply, |_| true)?;
        Some((name, answer.addresses.iter().map(|&(address, _)| address).collect()))
    }

    fn follow(question: Query, reply: &[u8], wanted: impl Fn(&DomainName) -> bool) -> Option<Self> {
        let reply = Message::from_vec(reply).ok()?;
        if !is_successful_reply(&reply, &question) {
            return None;
        }

        let mut owner = &question.name;
        let mut names: Vec<(DomainName, Duration)> = Vec::new();
        for _ in 0..LONGEST_CHAIN {
            if let Some(name) = DomainName::from_labels(owner)
                && wanted(&name)
            {
                names.push((name, Duration::MAX));
            }
            let records: Vec<&Record> =
                reply.answers.iter().filter(|it| it.dns_class == DNSClass::IN && it.name == *owner).collect();
            let alias = records.iter().find_map(|it| match &it.data {
                RData::CNAME(target) => Some((&target.0, ttl(it.ttl))),
                _ => None,
            });
            let Some((target, alias_ttl)) = alias else {
                let addresses = records.iter().filter_map(|it| Some((it.data.ip_addr()?, ttl(it.ttl))));
                let addresses: Vec<_> = addresses.take(RECORD_LIMIT).collect();
                if names.is_empty() || addresses.is_empty() {
                    return None;
                }
                return Some(Self { names, addresses });
            };
            for (_, name_ttl) in &mut names {
                *name_ttl = alias_ttl.min(*name_ttl);
            }
            owner = target;
        }
        None
    }

    /// Returns at most as many as a pod can hold. The first name gets all its addresses before the second gets any, so
    /// that the limit costs as few addresses as possible.
    pub fn resolutions(self) -> Vec<Resolution> {
        let pairs = self.names.iter().flat_map(|name| self.addresses.iter().map(move |address| (name, address)));
        let mut resolutions = Vec::new();
        for ((name, name_ttl), &(address, address_ttl)) in pairs.take(RECORD_LIMIT) {
            resolutions.push(Resolution { name: name.clone(), address, ttl: address_ttl.min(*name_ttl) });
        }
        resolutions
    }
}

fn is_successful_reply(reply: &Message, question: &Query) -> bool {
    reply.metadata.message_type == MessageType::Response
        && reply.metadata.op_code == OpCode::Query
        && reply.metadata.response_code == ResponseCode::NoError
        && reply.queries == std::slice::from_ref(question)
}

/// The query's only question. A query with answers yields `None`, since a server could echo what the pod has forged.
fn question(query: &[u8]) -> Option<Query> {
    let (header, rest) = query.split_first_chunk::<HEADER_LENGTH>()?;
    let counts_of_questions_and_answers = &header[4..8];
    if counts_of_questions_and_answers == [0, 1, 0, 0] { Query::from_bytes(rest).ok() } else { None }
}

/// Whether the reply is SERVFAIL or REFUSED.
pub fn is_failure(reply: &[u8]) -> bool {
    let code = reply.get(3).map(|flags| ResponseCode::from_low(flags & 0x0f));
    matches!(code, Some(ResponseCode::ServFail | ResponseCode::Refused))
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
    use hickory_proto::rr::rdata::CNAME;
    use hickory_proto::rr::{Name, RecordType};
    use nodeweir_model::arbitrary::{noise, seeded};
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn resolutions(query: &[u8], reply: &[u8], wanted: impl Fn(&DomainName) -> bool) -> Vec<Resolution> {
        Answer::parse(query, reply, wanted).map(Answer::resolutions).unwrap_or_default()
    }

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
            ["a.ok.io 192.0.2.1 5", "a.ok.io 2001:db8::1 0", "b.ok.io 192.0.2.1 30", "b.ok.io 2001:db8::1 0"];
        assert_eq!(learnt(&messages), expected);
    }

    #[test]
    fn errors_echoes_loops_and_odd_labels_open_no_addresses() {
        let good = exchange("a.ok.io.", vec![record("a.ok.io.", 9, "192.0.2.1")]);
        assert_eq!(learnt(&good), ["a.ok.io 192.0.2.1 9"]);
        let defects: [fn(&mut [Message; 2]); 5] = [
            |[_, reply]| reply.metadata.response_code = ResponseCode::Refused,
            |[_, reply]| reply.metadata.op_code = OpCode::Notify,
            |[_, reply]| reply.answers[0].dns_class = DNSClass::CH,
            |[query, _]| query.queries[0].name = Name::from_ascii("b.ok.io.").unwrap(),
            |[query, reply]| query.answers = reply.answers.clone(),
        ];
        for defect in defects {
            let mut messages = good.clone();
            defect(&mut messages);
            assert_eq!(learnt(&messages), [""; 0]);
        }
        let looping = vec![record("a.ok.io.", 9, "b.ok.io."), record("b.ok.io.", 9, "a.ok.io.")];
        assert_eq!(learnt(&exchange("a.ok.io.", looping)), [""; 0]);
        assert_eq!(learnt(&exchange(r"a\.ok.io.", vec![record(r"a\.ok.io.", 9, "192.0.2.1")])), [""; 0]);
    }

    proptest! {
        #![proptest_config(seeded(20))]

        #[test]
        fn a_long_answer_yields_what_a_pod_can_hold_and_the_first_addresses(aliases in 0..16_usize, count in 1..3000_u32) {
            let name = |number: usize| format!("n{number}.ok.io.");
            let addresses = Vec::from_iter((0..count).map(|number| IpAddr::from(number.to_be_bytes())));
            let mut answers = Vec::from_iter((0..aliases).map(|number| record(&name(number), 9, &name(number + 1))));
            answers.extend(addresses.iter().map(|address| record(&name(aliases), 9, &address.to_string())));
            let [query, reply] = exchange(&name(0), answers).map(|it| it.to_vec().unwrap());
            let sent = Message::from_vec(&reply).unwrap().answers.len() - aliases;
            let found = resolutions(&query, &reply, |_| true);
            prop_assert_eq!(found.len(), RECORD_LIMIT.min(sent * (aliases + 1)));
            prop_assert!(found.iter().zip(&addresses[..sent]).all(|(found, &address)| found.address == address));
        }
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
            for (at, byte) in damage {
                *at.get_mut(&mut reply) = byte;
            }
            for found in resolutions(&query, &reply, |name| name.as_str() == "a.ok.io") {
                let IpAddr::V4(address) = found.address else { panic!("{found:?}") };
                prop_assert!(reply.windows(4).any(|bytes| bytes == address.octets()));
            }
            prop_assert!(failure(&reply).is_none_or(|failure| failure[..2] == reply[..2]));
        }
    }
}
