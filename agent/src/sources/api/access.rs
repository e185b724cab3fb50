//! Notices what open watches do not show: that our rights have changed, or that the server no longer answers.
//!
//! The API server authorises a watch only when it opens, and keeps watches open for a minute while it shuts down. A
//! proxy in front of it can keep them open while it hangs. So we poll our permissions. When the answer changes, every
//! watch is reopened, and when it is late, all data counts as stale.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use k8s_openapi::api::authorization::v1::{SelfSubjectRulesReview, SelfSubjectRulesReviewSpec};
use kube::api::PostParams;
use tokio::time::{sleep, timeout};

use super::client::Api;
use super::watch::describe;
use crate::runtime::health::SourceState;

const PERIOD: Duration = Duration::from_secs(6);
/// An answer that takes longer is late.
const DEADLINE: Duration = Duration::from_secs(3);
/// How long we wait for a late answer before we ask again.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

#[derive(PartialEq)]
enum Access {
    /// A set, since the server lists rules in no fixed order.
    Rules(BTreeSet<String>),
    Denied(u16),
    Unreachable,
}

/// `report` gets the server's state, and the cause if that is stale.
pub async fn check_access(api: Api, report: impl Fn(SourceState, Option<String>)) {
    let spec = SelfSubjectRulesReviewSpec { namespace: Some(api.client.default_namespace().into()) };
    let question = SelfSubjectRulesReview { spec, ..Default::default() };
    let reviews = kube::Api::all(api.client.clone());
    let parameters = PostParams::default();
    let mut last_access = None;
    let mut is_stale = false;
    loop {
        let mut review = pin!(reviews.create(&parameters, &question));
        let mut answer = timeout(DEADLINE, &mut review).await;
        if answer.is_err() {
            if !is_stale {
                is_stale = true;
                report(SourceState::Stale, Some(format!("the API server has not answered within {DEADLINE:?}")));
            }
            answer = timeout(LONGEST_WAIT, review).await;
        }
        let Ok(answer) = answer else { continue };
        let (state, cause) = server_state(&answer);
        is_stale = cause.is_some();
        report(state, cause);
        if let Some(access) = access(answer) {
            if last_access.as_ref().is_some_and(|last| *last != access) {
                api.restart_watches.notify_waiters();
            }
            last_access = Some(access);
        }
        sleep(if is_stale { DEADLINE } else { PERIOD }).await;
    }
}

/// Also returns the cause, unless the state is current.
fn server_state(answer: &kube::Result<SelfSubjectRulesReview>) -> (SourceState, Option<String>) {
    match answer {
        Ok(_) => (SourceState::Current, None),
        // A cluster may forbid the review itself. That answer still shows that the server works.
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => (SourceState::Current, None),
        Err(error) => {
            let (state, cause) = describe(error);
            (state, Some(cause))
        }
    }
}

/// Returns `None` if the server is only overloaded, since reopening the watches would add to its load.
fn access(answer: kube::Result<SelfSubjectRulesReview>) -> Option<Access> {
    match answer {
        Ok(answer) => {
            Some(Access::Rules(answer.status?.resource_rules.iter().map(|rule| format!("{rule:?}")).collect()))
        }
        Err(kube::Error::Api(status)) => matches!(status.code, 401 | 403).then_some(Access::Denied(status.code)),
        Err(_) => Some(Access::Unreachable),
    }
}
