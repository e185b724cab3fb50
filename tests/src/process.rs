use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;

use crate::eventually;

/// What the command printed, on success or on failure.
pub fn output(command: &mut Command) -> Result<String, String> {
    let done = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}; run `make test`"));
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if done.status.success() { Ok(text(&done.stdout)) } else { Err(text(&done.stdout) + &text(&done.stderr)) }
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    match output(command) {
        Ok(text) => text,
        Err(error) => panic!("{command:?} failed: {error}"),
    }
}

/// A daemon, which ends with this value. A failing test prints the end of its log.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn lines_with(&self, text: &str) -> Vec<String> {
        self.log().lines().filter(|line| line.contains(text)).map(Into::into).collect()
    }

    #[track_caller]
    pub fn logs(&self, text: &str) -> String {
        eventually(&format!("the log has {text:?}"), || self.log().contains(text));
        self.lines_with(text).remove(0)
    }

    /// Waits for a stop to reach every thread, since until then the process may still answer.
    pub fn signal(&self, signal: Signal) {
        let id = Pid::from_raw(self.id() as i32);
        kill(id, signal).unwrap();
        if signal == Signal::SIGSTOP {
            waitid(Id::Pid(id), WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        }
    }

    /// Of every thread, and so of those that they start later.
    pub fn set_niceness(&self, niceness: i8) {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
        let mut renice = Command::new("renice");
        renice.arg(niceness.to_string()).arg("-p").args(threads.map(|thread| thread.file_name()));
        // A thread may have ended meanwhile.
        let _ = output(&mut renice);
    }

    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        eventually("the process exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// Its own, to the nanosecond, and that of the children that it has waited for, to the tick.
    pub fn cpu(&self) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        let ticks: u64 =
            stat.rsplit(") ").next().unwrap().split(' ').skip(13).take(2).map(|it| it.parse::<u64>().unwrap()).sum();
        let own = clock_getcpuclockid(Pid::from_raw(self.id() as i32)).and_then(ClockId::now).unwrap();
        Duration::from(own) + Duration::from_millis(10 * ticks)
    }

    /// A line of `/proc/PID/status`, such as `VmHWM`, in KiB.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains(" INFO ")).collect();
            let shown = if self.log.to_string_lossy().contains("nodeweir.") { 15 } else { 1 };
            eprintln!("--- {}\n{}", self.log.display(), lines[lines.len().saturating_sub(shown)..].join("\n"));
        }
    }
}

/// For a test that holds thousands of sockets.
pub fn allow_many_files() {
    let most = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}
