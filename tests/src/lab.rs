//! The sealed world of one test.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use nix::sched::{CloneFlags, unshare};

use crate::{Family, Host, run};

pub fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// One of our programs or packages, from `NODEWEIR_DIST` or else from `dist`.
pub fn binary(name: &str) -> PathBuf {
    let path = project().join(std::env::var_os("NODEWEIR_DIST").unwrap_or("dist".into())).join(name);
    assert!(path.exists(), "{} is missing; run `make dist`", path.display());
    path
}

/// A file that `scripts/setup` has installed.
pub fn cache(name: &str) -> PathBuf {
    let default = || std::env::home_dir().unwrap().join(".cache/nodeweir");
    let path = std::env::var_os("NODEWEIR_CACHE").map_or_else(default, PathBuf::from).join(name);
    assert!(path.exists(), "{} is missing; run `scripts/setup lab`", path.display());
    path
}

/// Hosts on one subnet share a link. The router joins the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subnet {
    Near = 10,
    Far = 20,
}

impl Subnet {
    pub fn address(self, family: Family, host: u8) -> IpAddr {
        let text = match family {
            Family::V4 => format!("192.168.{}.{host}", self as u8),
            Family::V6 => format!("fd00:{}::{host}", self as u8),
        };
        text.parse().unwrap()
    }
}

pub struct Lab {
    /// The namespace of the test's own thread. It has no route out.
    pub router: Host,
    hosts: AtomicU8,
}

impl Lab {
    /// Moves this thread, and all that it starts, into new network and mount namespaces with an empty `/run`.
    pub fn enter() -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("the lab needs root");
        let script =
            "mount --make-rprivate / && mount -t tmpfs lab /run && mkdir /run/lab && ip netns attach router $$";
        run(Command::new("sh").args(["-c", script]));
        let router = Host::adopt("router", Family::ALL.map(|family| Subnet::Near.address(family, 1)).into());
        router.sysctl("net/ipv4/ip_forward", 1);
        router.sysctl("net/ipv6/conf/all/forwarding", 1);
        for subnet in [Subnet::Near, Subnet::Far] {
            let id = subnet as u8;
            let [v4, v6] = Family::ALL.map(|family| subnet.address(family, 1));
            router.ip(&format!(
                "link add br{id} address 02:00:00:00:00:{id} up type bridge mcast_snooping 0
                 address add {v4}/24 dev br{id}
                 address add {v6}/64 dev br{id}"
            ));
        }
        Self { router, hosts: AtomicU8::new(10) }
    }

    /// A path that ends with the lab.
    pub fn path(&self, name: &str) -> PathBuf {
        Path::new("/run/lab").join(name)
    }

    /// A dual-stack host whose default routes lead to the router.
    pub fn host(&self, name: &str, subnet: Subnet) -> Host {
        let number = self.hosts.fetch_add(1, Ordering::Relaxed);
        let mut host = Host::new(name);
        let [[v4, via4], [v6, via6]] = Family::ALL.map(|family| [number, 1].map(|n| subnet.address(family, n)));
        self.router
            .ip(&format!("link add port{number} master br{} up type veth peer name eth0 netns {name}", subnet as u8));
        host.ip(&format!(
            "link set eth0 up
             address add {v4}/24 dev eth0
             address add {v6}/64 dev eth0
             route add default via {via4}
             route add default via {via6}"
        ));
        host.addresses = vec![v4, v6];
        // The kernel starts each end, the bridge port and the IPv6 addresses in the background, in any order. A
        // solicitation that comes earlier is lost, which costs a second.
        crate::eventually("the link is up", || {
            let port = self.router.sh(&format!("ip -details link show dev port{number}"));
            let own = host.ip("address show dev eth0");
            port.contains("state forwarding")
                && [&port, &own].iter().all(|end| end.contains("state UP"))
                && own.contains("fe80::")
                && !own.contains("tentative")
        });
        host
    }
}
