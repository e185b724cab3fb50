//! The fields that we read of each message, by their numbers in Kubernetes' `generated.proto`.
//!
//! Texts are read as bytes, since the server stores some without checking their encoding, and one object that failed to
//! parse would fail its whole list.

mod nodes;
mod pods;
mod services;

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use k8s_openapi::jiff::Timestamp;
use prost::bytes::Bytes;
use prost::{DecodeError, Message};

pub use self::nodes::node;
pub use self::pods::pod;
pub use self::services::{service, slice};

macro_rules! messages {
    ($(struct $name:ident { $($number:literal $field:ident: $type:ty [$($kind:tt)*],)* })*) => {$(
        #[derive(Message)]
        struct $name { $(#[prost($($kind)*, tag = $number)] $field: $type,)* }
    )*};
}
use messages;

messages! {
    struct ListMeta {
        2 resource_version: Option<String> [string, optional],
        3 continue_token: Option<String> [string, optional],
    }
    struct Status {
        1 metadata: ListMeta [message, required],
        3 message: Bytes [bytes = "bytes"],
        4 reason: Bytes [bytes = "bytes"],
        6 code: i32 [int32],
    }
    struct ObjectMeta {
        1 name: Bytes [bytes = "bytes"],
        3 namespace: Bytes [bytes = "bytes"],
        5 uid: Bytes [bytes = "bytes"],
        6 resource_version: Bytes [bytes = "bytes"],
        8 created: Time [message, required],
        9 deleted: Option<Time> [message, optional],
        11 labels: Vec<Pair> [message, repeated],
        12 annotations: Vec<Pair> [message, repeated],
    }
    struct Time {
        1 seconds: i64 [int64],
    }
    struct Pair {
        1 key: Bytes [bytes = "bytes"],
        2 value: Bytes [bytes = "bytes"],
    }
}

fn text<T: for<'a> From<Cow<'a, str>>>(bytes: Bytes) -> T {
    String::from_utf8_lossy(&bytes).into()
}

/// Protobuf has an empty text where JSON leaves the field out.
fn optional_text<T: for<'a> From<Cow<'a, str>>>(bytes: Bytes) -> Option<T> {
    if bytes.is_empty() { None } else { Some(text(bytes)) }
}

/// Protobuf has an empty list where JSON leaves the field out.
fn list<T, U>(items: Vec<T>, convert: impl Fn(T) -> U) -> Option<Vec<U>> {
    if items.is_empty() { None } else { Some(items.into_iter().map(convert).collect()) }
}

pub fn list_metadata(bytes: Bytes) -> Result<meta::ListMeta, DecodeError> {
    ListMeta::decode(bytes).map(Into::into)
}

impl From<ListMeta> for meta::ListMeta {
    fn from(ListMeta { resource_version, continue_token }: ListMeta) -> Self {
        Self { resource_version, continue_: continue_token, ..Self::default() }
    }
}

pub fn status(bytes: Bytes) -> Result<kube::core::Status, DecodeError> {
    Status::decode(bytes).map(Into::into)
}

impl From<Status> for kube::core::Status {
    fn from(Status { metadata, message, reason, code }: Status) -> Self {
        let status = Self::failure(&text::<String>(message), &text::<String>(reason))
            .with_code(code.try_into().unwrap_or_default());
        Self { metadata: Some(metadata.into()), ..status }
    }
}

/// Which labels of an object we read.
#[derive(Clone, Copy)]
enum KeptLabels {
    All,
    Only(&'static str),
}

fn metadata(object: ObjectMeta, kept_labels: KeptLabels, kept_annotations: &[&str]) -> meta::ObjectMeta {
    let ObjectMeta { name, namespace, uid, resource_version, created, deleted, mut labels, mut annotations } = object;
    if let KeptLabels::Only(key) = kept_labels {
        labels.retain(|pair| pair.key == key);
    }
    annotations.retain(|pair| kept_annotations.iter().any(|key| pair.key == key));
    let map = |pairs: Vec<Pair>| BTreeMap::from_iter(pairs.into_iter().map(|pair| (text(pair.key), text(pair.value))));
    let time = |Time { seconds }| Timestamp::from_second(seconds).ok().map(meta::Time);
    meta::ObjectMeta {
        name: Some(text(name)),
        namespace: optional_text(namespace),
        uid: optional_text(uid),
        resource_version: optional_text(resource_version),
        creation_timestamp: time(created),
        deletion_timestamp: deleted.and_then(time),
        labels: Some(map(labels)),
        annotations: Some(map(annotations)),
        ..meta::ObjectMeta::default()
    }
}
