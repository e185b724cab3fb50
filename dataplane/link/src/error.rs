use std::io;

#[derive(Debug, thiserror::Error)]
#[error("cannot {operation}: {cause}{}", advice(.cause))]
pub struct Error {
    operation: String,
    cause: io::Error,
}

impl Error {
    /// For `map_err`. The message reads "cannot {operation}".
    pub(crate) fn during(operation: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self { operation: operation.to_string(), cause }
    }

    /// The link, route or file is not there.
    pub fn is_missing(&self) -> bool {
        matches!(self.cause.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ESRCH | libc::EADDRNOTAVAIL))
    }

    pub fn code(&self) -> Option<i32> {
        self.cause.raw_os_error()
    }
}

/// Turns the error for a missing link, route or file into `None`.
pub(crate) fn optional<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error) if error.is_missing() => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Takes the error for something that is already there as success.
pub(crate) fn allow_existing<T>(outcome: Result<T, Error>) -> Result<(), Error> {
    match outcome {
        Err(error) if error.code() != Some(libc::EEXIST) => Err(error),
        _ => Ok(()),
    }
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EPERM) => "; run as root with CAP_NET_ADMIN",
        Some(libc::EROFS) => "; run in a privileged container, where /proc/sys is writable",
        Some(libc::EOPNOTSUPP) => "; load the kernel module for it",
        Some(libc::EADDRINUSE) => "; another program has its UDP port",
        _ => "",
    }
}
