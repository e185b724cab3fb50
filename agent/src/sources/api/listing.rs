//! The requests of one list.
//!
//! We ask the API server's cache for the whole list, since for each page the server scans all the objects after it.
//! But it ends a request after `--request-timeout`, so if the whole list does not arrive, we ask for pages.

use std::io::ErrorKind;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::ListParams;
use kube::core::Status;
use kube::{Client, Error, Result};
use nodeweir_objects::Object;
use tokio::time::timeout;
use tracing::{info, warn};

use super::answer::{self, Answer, Detail};
use super::list;
use super::protobuf::{self, Decoder};
use super::selectors::Selectors;

/// The objects in a page. We go on to the next size whenever a request is cut short.
const PAGE_SIZES: [u32; 4] = [500, 125, 30, 8];
/// For a server that never ends a request.
const LONGEST_REQUEST: Duration = Duration::from_mins(5);

pub enum ListItem<K> {
    /// The list starts, or starts over.
    Beginning,
    Object(K),
}

/// The progress of a list. It is kept across errors, so that the next attempt resumes at the same page.
#[derive(Default)]
pub struct Listing {
    /// `None` asks for the whole list.
    page_size: Option<u32>,
    /// `None` before the first page has arrived.
    position: Option<ListPosition>,
}

struct ListPosition {
    /// The first page's resource version. A watch from there brings every change, even if later pages are newer.
    version: String,
    token: String,
}

impl Listing {
    /// Returns the resource version from which to watch. `oldest` is the oldest one that the cache may answer with.
    pub async fn finish<K: Object>(
        &mut self,
        client: &Client,
        selectors: &Selectors,
        decoder: Option<Decoder<K>>,
        oldest: Option<&str>,
        mut each: impl FnMut(ListItem<K>),
    ) -> Result<String> {
        loop {
            let parameters = ListParams {
                // With a version, the cache may answer, and ignore the limit.
                resource_version: if self.page_size.is_none() { oldest.map(Into::into) } else { None },
                limit: self.page_size,
                continue_token: self.position.as_ref().map(|position| position.token.clone()),
                ..ListParams::default()
            };
            let answer = timeout(LONGEST_REQUEST, request(client, selectors, parameters, decoder, &mut each)).await;
            let answer = answer.unwrap_or_else(|_| Err(Error::ReadEvents(ErrorKind::TimedOut.into())));
            let metadata = match answer {
                Ok(metadata) => metadata,
                Err(error) => {
                    self.recover(error, &K::plural(&()))?;
                    continue;
                }
            };
            let version = match self.position.take() {
                Some(position) => position.version,
                None => metadata.resource_version.clone().unwrap_or_default(),
            };
            let Some(token) = continue_token(&metadata) else {
                self.page_size = None;
                return Ok(version);
            };
            self.position = Some(ListPosition { version, token });
        }
    }

    /// Prepares the next request, and returns the error unless that request should follow at once.
    fn recover(&mut self, error: Error, resource: &str) -> Result<()> {
        let is_too_slow = match &error {
            Error::Api(status) if status.code == 429 || is_too_new(status) => false,
            Error::Api(status) => {
                // After any other refusal the token may never work again, so we start over.
                let position = self.position.take();
                // An expired token comes with a new one. If we started over instead, a slow list would never end.
                if status.code == 410
                    && let Some(position) = position
                    && let Some(token) = status.metadata.as_ref().and_then(continue_token)
                {
                    info!(resource, "the list's version has expired; reading the remaining pages from the latest");
                    self.position = Some(ListPosition { token, ..position });
                    return Ok(());
                }
                status.code == 504
            }
            Error::ReadEvents(_) => true,
            _ => false,
        };
        if !is_too_slow {
            return Err(error);
        }
        let smaller = PAGE_SIZES.into_iter().find(|&size| self.page_size.is_none_or(|present| size < present));
        let Some(size) = smaller else { return Err(error) };
        warn!(resource, "a list was cut short or timed out; asking for pages of {size}");
        self.page_size = Some(size);
        Ok(())
    }
}

/// Whether the server has not reached the version that we asked for, as after a restore of etcd.
pub fn is_too_new(status: &Status) -> bool {
    status.code == 504 && status.message.contains("Too large resource version")
}

fn continue_token(metadata: &ListMeta) -> Option<String> {
    metadata.continue_.clone().filter(|token| !token.is_empty())
}

/// Fails with [`Error::ReadEvents`] if the answer is cut short.
async fn request<K: Object>(
    client: &Client,
    selectors: &Selectors,
    parameters: ListParams,
    decoder: Option<Decoder<K>>,
    each: &mut impl FnMut(ListItem<K>),
) -> Result<ListMeta> {
    let is_first_page = parameters.continue_token.is_none();
    let request = selectors.request::<K>(parameters)?;
    let Answer { body, decoder } = answer::send(client, request, decoder, Detail::Whole).await?;
    if is_first_page {
        each(ListItem::Beginning);
    }
    let each = |object| each(ListItem::Object(object));
    let outcome = match decoder {
        Some(decoder) => protobuf::read_list(body, decoder, each).await,
        None => list::read(body, each).await,
    };
    outcome.map_err(answer::read_error)
}

#[test]
fn only_slowness_shrinks_the_pages_and_only_a_refusal_loses_the_position() {
    let answer = |code| Error::Api(Status::failure("", "").with_code(code).boxed());
    let after = |page_size, error| {
        let mut listing =
            Listing { page_size, position: Some(ListPosition { version: "1".into(), token: "next".into() }) };
        (listing.recover(error, "pods").is_ok(), listing.page_size, listing.position.is_some())
    };
    let cut_short = || Error::ReadEvents(ErrorKind::UnexpectedEof.into());
    assert_eq!(after(None, answer(504)), (true, Some(500), false));
    assert_eq!(after(Some(500), cut_short()), (true, Some(125), true));
    assert_eq!(after(Some(8), cut_short()), (false, Some(8), true));
    assert_eq!(after(Some(500), answer(429)), (false, Some(500), true));
    assert_eq!(after(Some(500), Error::Service("unreachable".into())), (false, Some(500), true));
    assert_eq!(after(Some(500), answer(410)), (false, Some(500), false));
    assert_eq!(after(None, answer(403)), (false, None, false));
}
