//! Lists and watches in Kubernetes' protobuf encoding, which costs the API server and us a fraction of what JSON does.
//!
//! An answer is a magic number and an envelope, whose second field holds the list or the error. A watch is a
//! series of events, each after its length, and each with its object in such an envelope.

use std::io;

use futures_util::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::core::Status;
use nodeweir_objects::protobuf as messages;
use prost::bytes::{Bytes, BytesMut};
use prost::{DecodeError, Message};

use super::list::{MAX_OBJECT, invalid, require_version};

pub const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: [u8; 4] = *b"k8s\0";

/// The wire type of a message, in the low three bits of a field's key. Envelopes and lists have no other fields.
const LENGTH_DELIMITED: u64 = 2;
const ENVELOPE_TYPE_KEY: u64 = 1 << 3 | LENGTH_DELIMITED;
const ENVELOPE_CONTENT_KEY: u64 = 2 << 3 | LENGTH_DELIMITED;
const LIST_METADATA_KEY: u64 = 1 << 3 | LENGTH_DELIMITED;
const LIST_ITEM_KEY: u64 = 2 << 3 | LENGTH_DELIMITED;

pub type Decoder<K> = fn(Bytes) -> Result<K, DecodeError>;

#[derive(Message)]
struct Event {
    #[prost(string, tag = 1)]
    kind: String,
    #[prost(message, required, tag = 2)]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "bytes", tag = 1)]
    raw: Bytes,
}

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = 2)]
    content: Bytes,
}

/// Returns the event's type and its object, or `None` at the end of the watch.
pub async fn read_event(body: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<(String, Bytes)>> {
    if body.fill_buf().await?.is_empty() {
        return Ok(None);
    }
    let mut length = [0; 4];
    body.read_exact(&mut length).await?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_OBJECT {
        return Err(invalid("the watch has an event that is too large"));
    }
    let mut frame = vec![0; length];
    body.read_exact(&mut frame).await?;
    let Event { kind, object } = Event::decode(Bytes::from(frame))?;
    if !object.raw.starts_with(&MAGIC) {
        return Err(invalid("an event's object is not in Kubernetes' protobuf"));
    }
    Ok(Some((kind, Envelope::decode(object.raw.slice(MAGIC.len()..))?.content)))
}

/// As [`list::read`](super::list::read).
pub async fn read_list<K>(
    body: impl AsyncBufRead + Unpin,
    decode: Decoder<K>,
    mut each: impl FnMut(K),
) -> io::Result<ListMeta> {
    let mut list = open_envelope(body).await?;
    let mut metadata = ListMeta::default();
    let mut buffer = BytesMut::new();
    while list.limit() > 0 {
        match field(&mut list, &mut buffer).await? {
            (LIST_METADATA_KEY, bytes) => metadata = messages::list_metadata(bytes)?,
            (LIST_ITEM_KEY, bytes) => each(decode(bytes)?),
            _ => {}
        }
    }
    require_version(metadata)
}

pub async fn read_status(body: impl AsyncBufRead + Unpin) -> io::Result<Status> {
    let mut bytes = Vec::new();
    open_envelope(body).await?.take(MAX_OBJECT as u64).read_to_end(&mut bytes).await?;
    Ok(messages::status(bytes.into())?)
}

async fn open_envelope<R: AsyncBufRead + Unpin>(mut body: R) -> io::Result<futures_util::io::Take<R>> {
    let not_an_envelope = || invalid("the answer is not in Kubernetes' protobuf");
    let mut magic = [0; 4];
    body.read_exact(&mut magic).await?;
    if magic != MAGIC {
        return Err(not_an_envelope());
    }
    let (first_key, _) = field(&mut body, &mut BytesMut::new()).await?;
    if first_key != ENVELOPE_TYPE_KEY || varint(&mut body).await? != ENVELOPE_CONTENT_KEY {
        return Err(not_an_envelope());
    }
    let length = varint(&mut body).await?;
    Ok(body.take(length))
}

/// Returns the next field's key and content. `buffer` reuses its memory once the content is dropped.
async fn field(body: &mut (impl AsyncBufRead + Unpin), buffer: &mut BytesMut) -> io::Result<(u64, Bytes)> {
    let key = varint(body).await?;
    let length = varint(body).await?;
    if key & 7 != LENGTH_DELIMITED || length > MAX_OBJECT as u64 {
        return Err(invalid("the list has a field that is too large, or no message"));
    }
    buffer.resize(length as usize, 0);
    body.read_exact(buffer).await?;
    Ok((key, buffer.split().freeze()))
}

async fn varint(body: &mut (impl AsyncBufRead + Unpin)) -> io::Result<u64> {
    let mut bytes = [0; 10];
    for byte in bytes.chunks_mut(1) {
        body.read_exact(byte).await?;
        if byte[0] < 0x80 {
            break;
        }
    }
    Ok(prost::encoding::decode_varint(&mut &bytes[..])?)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use nodeweir_model::arbitrary::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn message(number: u32, bytes: &[u8]) -> Vec<u8> {
        let mut encoded = Vec::new();
        prost::encoding::bytes::encode(number, &bytes.to_vec(), &mut encoded);
        encoded
    }

    fn names(bytes: &[u8]) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        read_list(bytes, messages::service, |it| names.extend(it.metadata.name)).now_or_never().unwrap().map(|_| names)
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn a_list_is_whole_whatever_its_texts_hold_and_is_cut_short_wherever_it_ends(
            texts in vec(vec(any::<u8>(), 0..200), 0..5),
            cut: prop::sample::Index,
        ) {
            let items = texts.iter().flat_map(|name| message(2, &message(1, &message(1, name))));
            let list: Vec<_> = message(1, &message(2, b"7")).into_iter().chain(items).collect();
            let answer = [&MAGIC[..], &message(1, b""), &message(2, &list)].concat();
            prop_assert_eq!(names(&answer).unwrap(), Vec::from_iter(texts.iter().map(|it| String::from_utf8_lossy(it))));
            prop_assert_eq!(names(&answer[..cut.index(answer.len())]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        }

        #[test]
        fn an_event_is_whole_or_refused_wherever_it_ends(object in vec(any::<u8>(), 0..300), cut: prop::sample::Index) {
            let envelope = [&MAGIC[..], &message(1, b""), &message(2, &object)].concat();
            let event = [message(1, b"ADDED"), message(2, &message(1, &envelope))].concat();
            let frame = [&(event.len() as u32).to_be_bytes()[..], &event].concat();
            let read = |mut bytes: &[u8]| read_event(&mut bytes).now_or_never().unwrap();
            prop_assert_eq!(read(&frame).unwrap(), Some(("ADDED".into(), object.into())));
            prop_assert!(read(&frame[..1 + cut.index(frame.len() - 1)]).is_err());
            prop_assert_eq!(read(&[]).unwrap(), None);
        }

        #[test]
        fn noise_is_no_list(noise in vec(any::<u8>(), 0..60)) {
            prop_assert!(names(&[&MAGIC[..], &message(1, b""), &message(2, &message(2, &noise))].concat()).is_err());
        }
    }
}
