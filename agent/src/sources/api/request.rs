//! Single requests, and what their errors mean.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::runtime::health::SourceState;

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("the API server answers {code}: {message}")]
struct ErrorStatus {
    code: u16,
    message: String,
}

/// Sends one request, with a timeout.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await.context("the API server does not answer")? {
        Err(kube::Error::Api(status)) => Err(ErrorStatus { code: status.code, message: status.message }.into()),
        outcome => Ok(outcome?),
    }
}

/// The HTTP status with which a [`call`] failed.
pub fn code<T>(outcome: &Result<T>) -> Option<u16> {
    let status: &ErrorStatus = outcome.as_ref().err()?.downcast_ref()?;
    Some(status.code)
}

pub(super) fn describe(error: &kube::Error) -> (SourceState, String) {
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => {
            let advice = "check the credentials and the RBAC in deploy/nodeweir.yaml";
            (SourceState::Refused, format!("the API server refuses us: {}; {advice}", status.message))
        }
        kube::Error::Api(status) => {
            (SourceState::Stale, format!("the API server answers {}: {}", status.code, status.message))
        }
        _ => {
            let innermost = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).last();
            (SourceState::Stale, format!("cannot reach the API server: {}", innermost.unwrap_or(error)))
        }
    }
}
