//! What an operator can do about an error that keeps a feature from starting.

use std::io;

use nix::errno::Errno;
use nodeweir_kernel::Error as KernelError;

pub const UNKNOWN_CAUSE: &str = "remove the cause that the error names; see docs/troubleshooting.md";

pub fn of(error: &anyhow::Error) -> &'static str {
    let of_kernel = error.chain().find_map(|cause| cause.downcast_ref::<KernelError>());
    let of_system = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    match (of_kernel.and_then(KernelError::code).or(of_system).map(Errno::from_raw), of_kernel) {
        (Some(Errno::EPERM), _) => "run the agent privileged, as the chart does, on a kernel that is not locked down",
        (Some(Errno::EROFS | Errno::ENOTDIR | Errno::EEXIST), _) | (Some(Errno::EACCES), None) => {
            "make that path a folder of the node in which the agent can write"
        }
        (Some(Errno::ENOSPC), None) => "free some space on that disk",
        (Some(Errno::ENOMEM), _) => "give the agent more memory, with the chart's resources",
        (_, Some(KernelError::Bpf { .. })) => "use a kernel with CONFIG_BPF_SYSCALL and CONFIG_NET_CLS_BPF",
        (_, Some(KernelError::Netfilter { .. })) => "use a kernel with the modules of nftables, and CONFIG_XFRM",
        _ => UNKNOWN_CAUSE,
    }
}
