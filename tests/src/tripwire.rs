//! Kills a process just before one of its threads makes a chosen change, with no hook in its code.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::thread;

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::Process;

impl Process {
    /// Does `action`, and kills the process before the change number `step` of its thread `name`, or else after
    /// `action`. Returns whether the thread came that far.
    pub fn kill_at_step(&self, name: &str, step: usize, action: impl FnOnce()) -> bool {
        let process = Pid::from_raw(self.id() as i32);
        let traced = self.thread(name);
        let (seized, is_seized) = mpsc::channel();
        thread::scope(|scope| {
            let tracer = scope.spawn(move || {
                ptrace::seize(traced, Options::PTRACE_O_TRACESYSGOOD).and_then(|()| ptrace::interrupt(traced)).unwrap();
                seized.send(()).unwrap();
                trace(process, traced, step)
            });
            is_seized.recv().unwrap();
            let ends_the_tracer = KillOnDrop(process);
            action();
            drop(ends_the_tracer);
            tracer.join().unwrap()
        })
    }

    fn thread(&self, name: &str) -> Pid {
        let mut threads = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
        let found = threads.find(|it| fs::read_to_string(it.path().join("comm")).is_ok_and(|own| own.trim() == name));
        Pid::from_raw(found.expect("a thread of that name").file_name().to_str().unwrap().parse().unwrap())
    }
}

struct KillOnDrop(Pid);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
    }
}

fn trace(process: Pid, thread: Pid, step: usize) -> bool {
    let mut changes = 0;
    loop {
        let signal = match waitpid(thread, Some(WaitPidFlag::__WALL)) {
            Ok(WaitStatus::PtraceSyscall(_)) if is_about_to_change(thread) == Some(true) => {
                changes += 1;
                if changes > step {
                    drop(KillOnDrop(process));
                    continue;
                }
                None
            }
            Ok(WaitStatus::PtraceSyscall(_) | WaitStatus::PtraceEvent(..)) => None,
            Ok(WaitStatus::Stopped(_, signal)) => Some(signal),
            _ => return changes > step,
        };
        let _ = ptrace::syscall(thread, signal);
    }
}

/// A change is a netlink request that is no question, a mount, a pin, or a file that goes to the disk.
fn is_about_to_change(thread: Pid) -> Option<bool> {
    const BPF_OBJ_PIN: u64 = 6;
    if ptrace::syscall_info(thread).ok()?.op != libc::PTRACE_SYSCALL_INFO_ENTRY {
        return Some(false);
    }
    let call = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let (number, arguments) = call.split_once(' ')?;
    let argument = |index| u64::from_str_radix(arguments.split(' ').nth(index)?.strip_prefix("0x")?, 16).ok();
    Some(match number.parse().ok()? {
        libc::SYS_sendto => {
            let mut header = [0; 6];
            File::open(format!("/proc/{thread}/mem")).ok()?.read_exact_at(&mut header, argument(1)?).ok()?;
            u16::from_ne_bytes([header[4], header[5]]) % 4 != libc::RTM_GETLINK % 4
        }
        libc::SYS_fsync => {
            let file = fs::read_link(format!("/proc/{thread}/fd/{}", argument(0)?)).ok()?;
            !file.is_dir() && !file.to_string_lossy().ends_with("-journal")
        }
        libc::SYS_bpf => argument(0)? == BPF_OBJ_PIN,
        libc::SYS_mount | libc::SYS_umount2 => true,
        _ => false,
    })
}
