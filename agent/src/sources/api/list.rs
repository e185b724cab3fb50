//! Reads a list in JSON as it arrives, holding one object at a time.

use std::io;

use futures_util::{AsyncRead, AsyncReadExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::core::Status;
use serde::de::{DeserializeOwned, IgnoredAny};

/// etcd stores nothing near this size.
pub const MAX_OBJECT: usize = 32 << 20;
const CHUNK: usize = 64 << 10;

/// The result has a resource version. An answer that is no list fails with [`io::ErrorKind::InvalidData`].
pub async fn read<T: DeserializeOwned>(body: impl AsyncRead + Unpin, mut each: impl FnMut(T)) -> io::Result<ListMeta> {
    let mut json = JsonReader { body, buffer: Vec::new(), consumed: 0 };
    let mut metadata = ListMeta::default();
    json.expect(b'{').await?;
    while !json.skip_if(b'}').await? {
        let key: String = json.value().await?;
        json.expect(b':').await?;
        match &*key {
            "items" if json.skip_if(b'[').await? => {
                while !json.skip_if(b']').await? {
                    each(json.value().await?);
                    json.skip_if(b',').await?;
                }
            }
            "metadata" => metadata = json.value().await?,
            _ => {
                json.value::<IgnoredAny>().await?;
            }
        }
        json.skip_if(b',').await?;
    }
    require_version(metadata)
}

pub fn require_version(metadata: ListMeta) -> io::Result<ListMeta> {
    match metadata.resource_version {
        Some(_) => Ok(metadata),
        None => Err(invalid("the list has no resourceVersion")),
    }
}

/// A proxy may answer in plain text, which becomes the status's message.
pub async fn read_status(body: impl AsyncRead + Unpin) -> io::Result<Status> {
    let mut text = String::new();
    body.take(CHUNK as u64).read_to_string(&mut text).await?;
    Ok(serde_json::from_str(&text).unwrap_or_else(|_| Status::failure(&text, "")))
}

struct JsonReader<R> {
    body: R,
    buffer: Vec<u8>,
    consumed: usize,
}

impl<R: AsyncRead + Unpin> JsonReader<R> {
    async fn value<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        loop {
            let mut values = serde_json::Deserializer::from_slice(&self.buffer[self.consumed..]).into_iter();
            let error = match values.next() {
                Some(Ok(value)) => {
                    self.consumed += values.byte_offset();
                    return Ok(value);
                }
                Some(Err(error)) => error.into(),
                None => cut_short(),
            };
            // Input that ends inside a number gives a syntax error, not an EOF error, so read more after any error.
            if !self.fill().await? {
                return Err(error);
            }
        }
    }

    /// Skips white space, and then `sign` if that comes next. Returns whether it did.
    async fn skip_if(&mut self, sign: u8) -> io::Result<bool> {
        loop {
            match self.buffer.get(self.consumed).copied() {
                Some(byte) if byte.is_ascii_whitespace() => self.consumed += 1,
                Some(byte) => {
                    self.consumed += usize::from(byte == sign);
                    return Ok(byte == sign);
                }
                None if self.fill().await? => {}
                None => return Err(cut_short()),
            }
        }
    }

    async fn expect(&mut self, sign: u8) -> io::Result<()> {
        if self.skip_if(sign).await? { Ok(()) } else { Err(invalid("the answer is not a list in JSON")) }
    }

    /// Returns whether more input arrived. The buffer at least doubles, so that a large object is not parsed many
    /// times.
    async fn fill(&mut self) -> io::Result<bool> {
        self.buffer.drain(..self.consumed);
        self.consumed = 0;
        let room = MAX_OBJECT.saturating_sub(self.buffer.len());
        let wanted = self.buffer.len().max(CHUNK).min(room);
        let received = (&mut self.body).take(wanted as u64).read_to_end(&mut self.buffer).await?;
        Ok(received > 0)
    }
}

pub fn invalid(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

fn cut_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the list is cut short")
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use nodeweir_model::arbitrary::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn parse(bytes: &[u8]) -> io::Result<(String, Vec<Value>)> {
        let mut items = Vec::new();
        read(bytes, |item| items.push(item)).now_or_never().unwrap().map(|it| (it.resource_version.unwrap(), items))
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn a_list_is_whole_wherever_a_chunk_ends_and_refused_wherever_it_is_cut(
            items in vec(("[]\\[{}\",\\\\é ]{0,9}", any::<i32>()), 0..5),
            before_the_chunk_ends in 0..300_usize,
            pretty: bool,
            cut: prop::sample::Index,
        ) {
            let items: Vec<_> = items.into_iter().map(|(text, n)| json!({"a": [text, f64::from(n) / 2.0, null]})).collect();
            let list = json!({"kind": "List", "items": items, "metadata": {"resourceVersion": "7"}});
            let text = if pretty { format!("{list:#}") } else { list.to_string() };
            let padded = " ".repeat(CHUNK - before_the_chunk_ends) + &text;
            prop_assert_eq!(parse(padded.as_bytes()).unwrap(), ("7".into(), items));
            prop_assert!(parse(&text.as_bytes()[..cut.index(text.len())]).is_err());
        }
    }

    #[test]
    fn items_may_be_null_or_large_and_an_error_is_no_empty_list() {
        let list = |items| json!({"metadata": {"resourceVersion": "7"}, "items": items}).to_string();
        assert_eq!(parse(list(Value::Null).as_bytes()).unwrap().1.len(), 0);
        assert_eq!(parse(list(json!(["x".repeat(5 * CHUNK), {}])).as_bytes()).unwrap().1.len(), 2);
        for other in [r#"{"kind": "Status", "metadata": {}}"#, "{}", "<html>", ""] {
            assert!(parse(other.as_bytes()).is_err());
        }
    }
}
