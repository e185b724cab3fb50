//! Notices an API server that hangs behind open connections, as it can behind a proxy that answers our pings.
//!
//! Every event of a watch shows that the server works, so a busy cluster pays nothing. After a long silence we open
//! one small watch, which passes no admission webhook, and close it at once.

use std::time::Duration;

use nodeweir_objects as objects;
use tokio::time::{Instant, sleep_until, timeout};

use super::answer::Detail;
use super::client::Api;
use super::request::describe;
use super::selectors::Selectors;
use super::stream::WatchRequest;
use crate::runtime::Backoff;
use crate::runtime::health::SourceState;

/// With the deadline it must stay under a minute, so the server's bookmarks are too rare to end it.
const LONGEST_SILENCE: Duration = Duration::from_secs(45);
const DEADLINE: Duration = Duration::from_secs(8);

/// `report` gets the server's state, and the cause if that is stale.
pub async fn check_liveness(api: Api, node_name: &str, report: impl Fn(SourceState, Option<String>)) {
    let selectors = Selectors::named(node_name);
    let mut last_answer = api.last_answer.subscribe();
    let mut backoff = Backoff::of_api_server();
    let _ = timeout(LONGEST_SILENCE, last_answer.changed()).await;
    loop {
        let silence_ends = *last_answer.borrow() + LONGEST_SILENCE;
        if Instant::now() < silence_ends {
            report(SourceState::Current, None);
            if backoff.has_waited() {
                // A proxy may have found another server, while the open watches still lead to the one that hangs.
                api.restart_watches.notify_waiters();
            }
            backoff.reset();
            sleep_until(silence_ends).await;
            continue;
        }
        last_answer.mark_unchanged();
        match probe(&api, &selectors).await {
            Ok(()) => api.note_answer(),
            Err(_) if last_answer.has_changed().unwrap_or(false) => {}
            Err(cause) => {
                report(SourceState::Stale, Some(cause));
                let _ = timeout(backoff.next_delay(), last_answer.changed()).await;
            }
        }
    }
}

async fn probe(api: &Api, selectors: &Selectors) -> Result<(), String> {
    let decoder = Some(objects::protobuf::node as _);
    // The server accepts a watch before it finds the version too old, and so need not read any object.
    let request = WatchRequest { selectors, version: "1", decoder, detail: Detail::Metadata, length: DEADLINE };
    match timeout(DEADLINE, request.open(&api.client)).await {
        Ok(Ok(_)) => Ok(()),
        // A refusal is an answer too, and the watches that are open go on delivering.
        Ok(Err(kube::Error::Api(status))) if status.code < 500 => Ok(()),
        Ok(Err(error)) => Err(describe(&error).1),
        Err(_) => Err(format!("the API server has not answered within {DEADLINE:?}")),
    }
}
