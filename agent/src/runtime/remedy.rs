//! What an operator can do about an error that keeps a feature from starting.

use std::io;

use nix::errno::Errno;
use nodeweir_kernel::Error as KernelError;

pub const UNKNOWN_CAUSE: &str = "remove the cause that the error names; see docs/troubleshooting.md";
const WRITABLE_FOLDER: &str = "make that path a folder of the node in which the agent can write";

pub fn of(error: &anyhow::Error) -> &'static str {
    let of_kernel = error.chain().find_map(|cause| cause.downcast_ref::<KernelError>());
    let of_system = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    let is_bpf = matches!(of_kernel, Some(KernelError::Bpf { .. } | KernelError::Bpffs { .. }));
    let is_bpffs = matches!(of_kernel, Some(KernelError::Bpffs { .. }));
    let is_file = of_kernel.is_none();
    match of_kernel.and_then(KernelError::code).or(of_system).map(Errno::from_raw) {
        Some(Errno::EPERM) => "run the agent privileged, as the chart does, on a kernel that is not locked down",
        Some(Errno::EROFS | Errno::ENOTDIR) => WRITABLE_FOLDER,
        // Making a folder fails so where a file is, and in a file system that takes none.
        Some(Errno::ENOENT) if is_bpffs => WRITABLE_FOLDER,
        Some(Errno::EEXIST | Errno::EACCES) if is_file || is_bpffs => WRITABLE_FOLDER,
        Some(Errno::ENOSPC) if is_file => "free some space on that disk",
        Some(Errno::ENOMEM) => "give the agent more memory, with the chart's resources",
        Some(Errno::ENOSYS | Errno::ENODEV) if is_bpf => "use a kernel with CONFIG_BPF_SYSCALL and CONFIG_NET_CLS_BPF",
        Some(Errno::EOPNOTSUPP | Errno::ENOENT) if !is_file && !is_bpf => {
            "use a kernel with the modules of nftables, and CONFIG_XFRM"
        }
        _ => UNKNOWN_CAUSE,
    }
}
