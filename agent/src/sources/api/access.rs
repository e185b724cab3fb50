//! Notices that our rights or credentials have changed, or that the server has stopped taking requests.
//!
//! The API server authorises a watch only when it opens, and keeps watches open for a minute while it shuts down. So we
//! poll our permissions, and reopen every watch when the answer changes.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::authorization::v1::{SelfSubjectRulesReview, SelfSubjectRulesReviewSpec};
use kube::api::PostParams;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::client::Api;

const PERIOD: Duration = Duration::from_secs(6);

#[derive(PartialEq)]
enum Access {
    /// A set, since the server lists rules in no fixed order.
    Rules(BTreeSet<String>),
    Denied(u16),
    Unreachable,
}

pub async fn check_access(api: Api) {
    let (mut ticks, mut last) = (interval(PERIOD), None);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let Some(access) = review(&api.client).await else { continue };
        if last.replace(access).is_some_and(|earlier| Some(earlier) != last) {
            api.restart_watches.notify_waiters();
        }
    }
}

/// Returns `None` if the server is only overloaded, since reopening the watches would add to its load.
async fn review(client: &kube::Client) -> Option<Access> {
    let spec = SelfSubjectRulesReviewSpec { namespace: Some(client.default_namespace().into()) };
    let (reviews, question) = (kube::Api::all(client.clone()), SelfSubjectRulesReview { spec, ..Default::default() });
    match timeout(Duration::from_mins(1), reviews.create(&PostParams::default(), &question)).await.ok()? {
        Ok(answer) => {
            Some(Access::Rules(answer.status?.resource_rules.iter().map(|rule| format!("{rule:?}")).collect()))
        }
        Err(kube::Error::Api(status)) => matches!(status.code, 401 | 403).then_some(Access::Denied(status.code)),
        Err(_) => Some(Access::Unreachable),
    }
}
