//! Single requests.

use std::time::Duration;

use anyhow::{Context, Result};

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
