use std::error::Error as Cause;
use std::io;
use std::path::PathBuf;

/// Linux 5.10 counts eBPF's memory as locked, and the loader then has to raise that limit.
const BPF_RIGHTS: &str = "; eBPF needs CAP_BPF, CAP_NET_ADMIN and CAP_SYS_ADMIN, and on Linux 5.10 CAP_SYS_RESOURCE";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {operation}: {cause}{}", advice(.cause))]
    Netfilter { operation: String, cause: io::Error },
    #[error("cannot {operation}: {cause}")]
    Bpf { operation: String, cause: String, code: Option<i32> },
    #[error("cannot mount a bpffs at {}: {cause}{}", .directory.display(), bpf_advice(.cause.raw_os_error()))]
    Bpffs { directory: PathBuf, cause: io::Error },
    #[error(transparent)]
    Link(#[from] nodeweir_link::Error),
}

impl Error {
    /// For `map_err`. The message reads "cannot {operation}".
    pub(crate) fn during(operation: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Netfilter { operation: operation.into(), cause }
    }

    /// Like `during`, for eBPF's nested errors, of which the innermost is the most informative.
    pub(crate) fn bpf<E: Into<Box<dyn Cause>>>(operation: impl Into<String>) -> impl FnOnce(E) -> Self {
        |error| {
            let error = error.into();
            let cause = std::iter::successors(Some(&*error), |&error| error.source()).last().unwrap_or(&*error);
            let code = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
            Self::Bpf { operation: operation.into(), cause: format!("{cause}{}", bpf_advice(code)), code }
        }
    }

    /// The system's number for the error.
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Netfilter { cause, .. } | Self::Bpffs { cause, .. } => cause.raw_os_error(),
            Self::Bpf { code, .. } => *code,
            Self::Link(error) => error.code(),
        }
    }

    /// A set has reached its limit.
    pub(crate) fn is_full(&self) -> bool {
        matches!(self, Self::Netfilter { cause, .. } if cause.raw_os_error() == Some(libc::ENFILE))
    }

    pub(crate) fn is_busy(&self) -> bool {
        matches!(self, Self::Netfilter { cause, .. } if cause.kind() == io::ErrorKind::ResourceBusy)
    }

    pub(crate) fn is_missing(&self) -> bool {
        matches!(self, Self::Netfilter { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

fn bpf_advice(code: Option<i32>) -> &'static str {
    if code == Some(libc::EPERM) { BPF_RIGHTS } else { "" }
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EPERM) => {
            "; run as root with CAP_NET_ADMIN, in the node's network namespace, and with no other agent on the node"
        }
        Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::EAFNOSUPPORT | libc::ENOENT) => {
            "; check that the kernel is 5.10 or later, with the modules nf_tables, nf_conntrack_netlink, nft_chain_nat, \
             nft_ct, nft_fib, nft_masq, nft_nat, nft_numgen and nft_reject"
        }
        _ => "",
    }
}
