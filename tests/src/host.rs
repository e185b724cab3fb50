use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sched::{CloneFlags, setns};

use crate::{Family, Process, output, run};

/// A named network namespace.
#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

/// Takes the thread back to this namespace, also when a stage fails.
struct Home(File);

impl Drop for Home {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
    }
}

impl Host {
    /// With only loopback, and the kernel's defaults, as a runtime makes it.
    pub fn bare(name: &str) -> Self {
        run(Command::new("ip").args(["netns", "add", name]));
        Self { name: name.into(), addresses: Vec::new() }
    }

    pub(crate) fn new(name: &str) -> Self {
        Self::adopt(&Self::bare(name).name, Vec::new())
    }

    pub(crate) fn adopt(name: &str, addresses: Vec<IpAddr>) -> Self {
        let host = Self { name: name.into(), addresses };
        host.ip("link set lo up");
        // A refusal that is rate-limited looks like a drop, and a tentative address like a dead one.
        host.sysctl("net/ipv4/icmp_ratemask", 0);
        host.sysctl("net/ipv6/icmp/ratemask", "\n");
        host.sysctl("net/ipv6/conf/default/accept_dad", 0);
        host.sysctl("net/ipv6/conf/all/accept_dad", 0);
        // Strict, as many distributions have it, so that an asymmetric path fails.
        host.sysctl("net/ipv4/conf/all/rp_filter", 1);
        host
    }

    pub fn path(&self) -> PathBuf {
        PathBuf::from("/run/netns").join(&self.name)
    }

    pub fn delete(&self) {
        run(Command::new("ip").args(["netns", "delete", &self.name]));
    }

    #[track_caller]
    pub fn address(&self, family: Family) -> IpAddr {
        *self.addresses.iter().find(|&&ip| family.has(ip)).expect("an address of that family")
    }

    pub fn at(&self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.address(family), port)
    }

    /// Sockets, threads and processes that `action` makes stay in this host.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        let _home = Home(File::open("/proc/thread-self/ns/net").unwrap());
        setns(File::open(self.path()).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        action()
    }

    /// The command also sees this host's `/sys`, and dies with the thread that starts it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name, "setpriv", "--pdeathsig", "KILL"]).arg(program);
        command.env_clear().env("PATH", format!("/run/lab/{}/tools:/usr/sbin:/usr/bin:/sbin:/bin", self.name));
        command
    }

    /// The same, but what it mounts under a shared mount point appears in the lab too.
    pub(crate) fn sharing_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("/usr/bin/nsenter");
        command
            .arg(format!("--net={}", self.path().display()))
            .args("unshare -m --propagation unchanged sh -ec".split(' '));
        command.args([r#"mount -t sysfs sysfs /sys; exec setpriv --pdeathsig KILL "$@""#, "sh"]).arg(program);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    }

    pub fn spawn(&self, label: &str, command: &mut Command) -> Process {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        Process::spawn(command, format!("/run/lab/{}-{label}.{number}.log", self.name).into())
    }

    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        self.enter(|| output(Command::new("sh").args(["-ec", script])))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        match self.try_sh(script) {
            Ok(text) => text,
            Err(error) => panic!("{script:?} failed on {}: {error}", self.name),
        }
    }

    /// Runs each line with `ip`.
    #[track_caller]
    pub fn ip(&self, lines: &str) -> String {
        self.sh(&format!("ip -batch - <<END\n{lines}\nEND"))
    }

    /// Only settings under `net/`, which belong to the namespace.
    pub fn sysctl(&self, name: &str, value: impl ToString) {
        assert!(name.starts_with("net/"));
        self.enter(|| fs::write(format!("/proc/sys/{name}"), value.to_string())).unwrap();
    }
}
