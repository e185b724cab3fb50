//! A list is read whole or refused, wherever its answers are cut, and its objects convert to usable model types.
//!
//! The input's first byte chooses the kind and the size of the chunks. The API server's answers follow, with `NEXT`
//! between them. Each is a byte that chooses the HTTP status, and a body in protobuf or JSON.
#![no_main]

#[expect(dead_code, reason = "only watches ask for metadata")]
#[path = "../../agent/src/sources/api/answer.rs"]
mod answer;
#[expect(dead_code, reason = "only Services and EndpointSlices are checked in depth")]
#[path = "../../agent/src/sources/api/convert.rs"]
mod convert;
#[path = "../../agent/src/sources/api/list.rs"]
mod list;
#[path = "../../agent/src/sources/api/listing.rs"]
mod listing;
#[path = "../../agent/src/options/addresses.rs"]
mod options;
#[path = "../../agent/src/sources/api/protobuf.rs"]
mod protobuf;
#[expect(dead_code, reason = "every list here is of all objects")]
#[path = "../../agent/src/sources/api/selectors.rs"]
mod selectors;

use std::io;
use std::sync::{Arc, Mutex};

use convert::Problems;
use futures_util::{FutureExt, stream};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Response};
use listing::{ListItem, Listing};
use nodeweir_model::Family;
use nodeweir_model::services::Interner;
use nodeweir_objects::{self as objects, Object};
use prost::Message;
use protobuf::Decoder;

const SEPARATOR: &[u8] = b"NEXT";
const STATUSES: [u16; 5] = [200, 410, 429, 504, 403];

#[derive(Clone)]
struct Answer {
    status: u16,
    body: Bytes,
}

impl Answer {
    fn is_protobuf(&self) -> bool {
        self.body.starts_with(b"k")
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, rest)) = bytes.split_first() else { return };
    let chunk_size = usize::from(choice / 2) + 1;
    let answers = split_answers(rest);
    read_as_watch(rest);
    if choice % 2 == 0 {
        check_list(&answers, chunk_size, objects::protobuf::service).into_iter().for_each(check_service);
    } else {
        check_list(&answers, chunk_size, objects::protobuf::slice).into_iter().for_each(check_slice);
    }
});

/// The same bytes as events of pods and of Nodes, which must be refused or converted without a panic.
fn read_as_watch(mut input: &[u8]) {
    while let Ok(Some((_, object))) = protobuf::read_event(&mut input).now_or_never().unwrap() {
        let _ = objects::protobuf::pod(object.clone());
        if let Ok(node) = objects::protobuf::node(object) {
            let node = convert::node(node, &mut Problems::default()).unwrap();
            assert_eq!(node.clone().with_body_of(&node), node);
        }
    }
}

fn split_answers(mut input: &[u8]) -> Vec<Answer> {
    let mut answers = Vec::new();
    while let Some((&choice, rest)) = input.split_first() {
        let end = rest.windows(SEPARATOR.len()).position(|bytes| bytes == SEPARATOR).unwrap_or(rest.len());
        let status = STATUSES[usize::from(choice) % STATUSES.len()];
        answers.push(Answer { status, body: Bytes::copy_from_slice(&rest[..end]) });
        input = rest.get(end + SEPARATOR.len()..).unwrap_or_default();
    }
    answers
}

/// Returns every object that was delivered, even if the list then failed.
fn check_list<K: Object>(answers: &[Answer], chunk_size: usize, decoder: Decoder<K>) -> Vec<K> {
    let queries = Arc::default();
    let mut delivered = Vec::new();
    let mut has_begun = false;
    let deliver = |item| match item {
        ListItem::Beginning => has_begun = true,
        ListItem::Object(object) => {
            assert!(has_begun);
            delivered.push(object);
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let outcome = runtime.block_on(async {
        let client = mock_client(answers.to_vec(), chunk_size, Arc::clone(&queries));
        Listing::default().finish(&client, &selectors::Selectors::default(), Some(decoder), Some("0"), deliver).await
    });

    let queries = queries.lock().unwrap();
    let has_parameter = |query: &str, name: &str| query.split('&').any(|it| it.starts_with(name));
    // The server's cache would ignore the limit.
    assert!(!queries.iter().any(|query| has_parameter(query, "limit=") && has_parameter(query, "resourceVersion=")));
    let Ok(version) = outcome else { return delivered };

    let first_page = queries.iter().rposition(|query| !has_parameter(query, "continue=")).unwrap();
    assert_eq!(read_page(&answers[first_page], decoder).version, version);
    let last_page = read_page(&answers[queries.len() - 1], decoder);
    assert!(!last_page.has_more);
    let last_delivered = &delivered[delivered.len() - last_page.objects.len()..];
    assert_eq!(format!("{last_delivered:?}"), format!("{:?}", last_page.objects));
    delivered
}

/// Gives the answers in turn, and records each request's query string.
fn mock_client(answers: Vec<Answer>, chunk_size: usize, queries: Arc<Mutex<Vec<String>>>) -> kube::Client {
    let mut answers = answers.into_iter();
    let service = tower::service_fn(move |request: Request<kube::client::Body>| {
        queries.lock().unwrap().push(request.uri().query().unwrap_or_default().into());
        let answer = answers.next();
        async move {
            let answer = answer.ok_or(io::Error::from(io::ErrorKind::ConnectionRefused))?;
            let media_type = if answer.is_protobuf() { protobuf::MEDIA_TYPE } else { "application/json" };
            let chunks: Vec<io::Result<_>> =
                answer.body.chunks(chunk_size).map(|chunk| Ok(Frame::data(answer.body.slice_ref(chunk)))).collect();
            let head = Response::builder().status(answer.status).header(CONTENT_TYPE, media_type);
            head.body(StreamBody::new(stream::iter(chunks))).map_err(io::Error::other)
        }
    });
    kube::Client::new(service, "default")
}

struct Page<K> {
    version: String,
    has_more: bool,
    objects: Vec<K>,
}

/// Reads, in one piece, an answer that was accepted in chunks.
fn read_page<K: Object>(answer: &Answer, decoder: Decoder<K>) -> Page<K> {
    assert_eq!(answer.status, 200);
    let mut objects = Vec::new();
    let mut unread = &answer.body[..];
    let outcome = if answer.is_protobuf() {
        protobuf::read_list(&mut unread, decoder, |object| objects.push(object)).now_or_never()
    } else {
        list::read(&mut unread, |object| objects.push(object)).now_or_never()
    };
    let metadata = outcome.unwrap().unwrap();
    if answer.is_protobuf() {
        check_envelope(&answer.body[..answer.body.len() - unread.len()], objects.len(), decoder);
    }
    let has_more = metadata.continue_.is_some_and(|token| !token.is_empty());
    Page { version: metadata.resource_version.unwrap(), has_more, objects }
}

#[derive(Message)]
struct Envelope {
    #[prost(message, required, tag = 2)]
    list: RawList,
}

#[derive(Message)]
struct RawList {
    #[prost(bytes = "vec", repeated, tag = 2)]
    items: Vec<Vec<u8>>,
}

/// prost finds as many objects as we did, and the answer is refused once it is cut short.
fn check_envelope<K>(body: &[u8], count: usize, decoder: Decoder<K>) {
    // We skip unknown fields whose numbers prost refuses.
    if let Ok(envelope) = Envelope::decode(&body[4..]) {
        assert_eq!(envelope.list.items.len(), count);
    }
    for length in [body.len() / 2, body.len() - 1] {
        let error = protobuf::read_list(&body[..length], decoder, drop).now_or_never().unwrap().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}

fn check_service(object: objects::Service) {
    let asked_ranges = object.spec.load_balancer_source_ranges.as_ref().map_or(0, Vec::len);
    let asked_ports = object.spec.ports.iter().flatten().filter(|port| port.port.unwrap_or(0) != 0).count();
    let mut problems = Problems::default();
    let Some(service) = convert::service(object, &mut problems) else { return };

    assert!(service.ports.iter().all(|port| port.port != 0 && port.node_port != Some(0)));
    assert_ne!(service.health_check_port, Some(0));
    assert!(service.affinity_seconds.is_none_or(|seconds| (1..=86400).contains(&seconds)));
    let mut addresses = service.cluster_ips.iter().chain(&service.external_ips).chain(&service.load_balancer_ips);
    assert!(addresses.all(|ip| *ip == ip.to_canonical()));
    assert!(service.source_ranges.iter().all(|range| *range == range.trunc()));
    if problems.0.is_empty() {
        assert_eq!(service.ports.len(), asked_ports);
        assert_eq!(service.source_ranges.len(), asked_ranges);
    }
    // A malformed source range must not open a load balancer to all.
    if service.source_ranges.len() < asked_ranges {
        for &ip in &service.load_balancer_ips {
            assert!(service.source_ranges.iter().any(|range| Family::of(ip).has(range.addr())));
        }
    }
}

fn check_slice(object: objects::EndpointSlice) {
    let has_address = |endpoint: &&objects::Endpoint| endpoint.addresses.as_ref().is_some_and(|all| !all.is_empty());
    let asked_endpoints = object.endpoints.iter().flatten().filter(has_address).count();
    let mut problems = Problems::default();
    let converted = convert::slice(object, "here", &mut Interner::default(), &mut problems);
    let Some(convert::TimedSlice { slice, .. }) = converted else { return };

    assert!(slice.ports.iter().all(|port| port.port != 0));
    assert!(slice.endpoints.iter().all(|endpoint| slice.family.has(endpoint.ip)));
    if problems.0.is_empty() {
        assert_eq!(slice.endpoints.len(), asked_endpoints);
    }
}
