//! A reply opens only addresses that it gives to the question's name, and a query gets a failure that matches it.
//!
//! The input is a byte that says where to cut the stream, a query after its length, and a reply.
#![no_main]

#[path = "../../agent/src/features/policy/forwarder/answer.rs"]
mod answer;
#[path = "../../agent/src/features/policy/forwarder/framing.rs"]
mod framing;

use std::time::Duration;

use answer::Answer;
use futures_util::FutureExt;
use hickory_proto::op::{Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData};
use hickory_proto::serialize::binary::BinDecodable;
use nodeweir_model::policy::{DomainName, RECORD_LIMIT};
use tokio::io::AsyncReadExt;

const LONGEST_QUERY: usize = 1024;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&cut, stream)) = bytes.split_first() else { return };
    let Some(query) = read_query(stream, cut.into()) else { return };
    let reply = &stream[2 + query.len()..];
    check_answer(&query, reply);
    check_failure(&query);
});

/// The message does not depend on where the stream is cut, and is written back as it came.
fn read_query(stream: &[u8], cut: usize) -> Option<Vec<u8>> {
    let (head, tail) = stream.split_at(cut.min(stream.len()));
    let in_parts = framing::read_message(&mut head.chain(tail), LONGEST_QUERY).now_or_never().unwrap().ok();
    let whole = framing::read_message(&mut &*stream, LONGEST_QUERY).now_or_never().unwrap().ok();
    assert_eq!(whole, in_parts);

    let query = whole?;
    assert!(query.len() <= LONGEST_QUERY);
    let mut written = Vec::new();
    framing::write_message(&mut written, &query).now_or_never().unwrap().unwrap();
    assert!(stream.starts_with(&written));
    Some(query)
}

fn check_answer(query: &[u8], reply: &[u8]) {
    let is_wanted = |name: &DomainName| !name.as_str().starts_with('x');
    assert!(Answer::overheard(reply).is_none_or(|(_, addresses)| (1..=RECORD_LIMIT).contains(&addresses.len())));
    let Some(answer) = Answer::parse(query, reply, is_wanted) else { return };
    assert!(!answer::is_failure(reply));
    assert!(Answer::parse(query, reply, |_| false).is_none());

    let question = Query::from_bytes(&query[12..]).unwrap();
    let reply = Message::from_vec(reply).unwrap();
    assert_eq!(reply.metadata.message_type, MessageType::Response);
    let names = names_reached_from(&question.name, &reply);
    let resolutions = answer.resolutions();
    assert!((1..=RECORD_LIMIT).contains(&resolutions.len()));
    for resolution in resolutions {
        assert!(is_wanted(&resolution.name));
        assert!(names.iter().any(|&name| DomainName::from_labels(name).as_ref() == Some(&resolution.name)));
        assert!(resolution.ttl.as_secs() < 1 << 31);
        assert!(reply.answers.iter().any(|record| {
            record.dns_class == DNSClass::IN
                && names.contains(&&record.name)
                && record.data.ip_addr() == Some(resolution.address)
                && resolution.ttl <= Duration::from_secs(record.ttl.into())
        }));
    }
}

/// `start`, and every name to which the reply's CNAMEs lead from it.
fn names_reached_from<'a>(start: &'a Name, reply: &'a Message) -> Vec<&'a Name> {
    let mut names = vec![start];
    let mut visited = 0;
    while let Some(&owner) = names.get(visited) {
        for record in &reply.answers {
            if let RData::CNAME(target) = &record.data
                && record.name == *owner
                && !names.contains(&&target.0)
            {
                names.push(&target.0);
            }
        }
        visited += 1;
    }
    names
}

fn check_failure(query: &[u8]) {
    let Some(failure) = answer::failure(query) else { return };
    assert!(answer::is_failure(&failure));
    assert!(Answer::parse(query, &failure, |_| true).is_none());
    assert!(u16::try_from(failure.len()).is_ok());

    let query = Message::from_vec(query).unwrap();
    let failure = Message::from_vec(&failure).unwrap();
    assert_eq!(failure.metadata.id, query.metadata.id);
    assert_eq!(failure.metadata.message_type, MessageType::Response);
    assert_eq!(failure.metadata.response_code, ResponseCode::ServFail);
    assert_eq!(failure.queries, query.queries);
    assert_eq!(failure.all_sections().count(), 0);
}
