//! Makes the C library's allocator hold less memory than it would by default.
#![allow(unsafe_code)]

use nix::libc::{M_ARENA_MAX, M_MMAP_THRESHOLD, mallopt};

/// Call before the first thread starts.
pub fn tune() {
    // With one arena, a worker reuses what the watches have freed. With a fixed threshold, a large buffer goes back to
    // the kernel when it is freed.
    for (setting, value) in [(M_ARENA_MAX, 1), (M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: the call takes two numbers, and no other thread allocates yet.
        unsafe { mallopt(setting, value) };
    }
}
