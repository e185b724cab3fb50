//! FRR, from Debian's package.

use std::io::{self, BufRead, BufReader, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;

use super::{Neighbour, Place};
use crate::{Host, Process, cache, eventually};

const DAEMONS: [&str; 3] = ["zebra", "bfdd", "bgpd"];

pub fn configuration(identifier: IpAddr, asn: u32, neighbours: &[Neighbour]) -> String {
    let mut text = format!(
        "router bgp {asn}
         bgp router-id {identifier}
         no bgp ebgp-requires-policy
         no bgp network import-check
         bgp bestpath as-path multipath-relax\n"
    );
    for neighbour in neighbours {
        let (name, kind) = match neighbour.place {
            Place::At(address) => (address.to_string(), ""),
            Place::Unnumbered(link) => (link.into(), "interface "),
        };
        let mut settings = vec![format!("{kind}remote-as {}", neighbour.asn)];
        settings.extend(neighbour.password.map(|password| format!("password {password}")));
        settings
            .extend(neighbour.multihop.iter().flat_map(|own| ["ebgp-multihop".into(), format!("update-source {own}")]));
        settings.extend(neighbour.uses_bfd.then(|| "bfd".into()));
        text.extend(settings.iter().map(|setting| format!("neighbor {name} {setting}\n")));
        text += &format!("address-family ipv6 unicast\nneighbor {name} activate\nexit-address-family\n");
    }
    text + "address-family ipv4 unicast\nnetwork 198.18.0.0/15\nexit-address-family\n"
}

pub fn start(host: &Host, configuration: &str) -> Vec<Process> {
    let folder = format!("/run/frr/{}", host.name);
    // The mounts end with the lab. The daemons insist on a group that only the package's installation makes.
    host.sh(&format!(
        "rm -rf {folder}; mkdir -p {folder}
         if ! grep -q '^frrvty:.*root' /etc/group; then
           (grep -v ^frr /etc/group; echo frrvty:x:64179:root) >/run/frr/group
           mount --bind /run/frr/group /etc/group
           mount -t tmpfs frr /var/tmp
         fi"
    ));
    let libraries = cache(&format!("frr/usr/lib/{}-linux-gnu/frr", std::env::consts::ARCH));
    let start = |name: &str| {
        let file = format!("{folder}/{name}.conf");
        let own = match name {
            "zebra" => "ip nht resolve-via-default\nipv6 nht resolve-via-default\n",
            "bgpd" => configuration,
            _ => "",
        };
        std::fs::write(&file, own).unwrap();
        let mut command = host.command(cache(&format!("frr/usr/lib/frr/{name}")));
        command.args(["-N", &host.name, "-u", "root", "-g", "root", "-P", "0", "-f", &file, "--log", "stdout"]);
        // Otherwise it changes an IPv6 route by deleting it first, which loses packets.
        command.args((name == "zebra").then_some("--v6-rr-semantics"));
        let daemon = host.spawn(name, command.env("LD_LIBRARY_PATH", &libraries));
        eventually(&format!("{name} runs"), || ask(host, name, "show version").is_ok());
        daemon
    };
    DAEMONS.map(start).into()
}

pub fn describe(host: &Host, address: IpAddr) -> String {
    let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
    let text = ask(host, "bgpd", &format!("show bgp {family} unicast {address}")).unwrap();
    text.replace("graceful-shutdown", "65535:0").replace("no-export", "65535:65281")
}

/// As `vtysh` does, which works only once it is installed. A zero ends both the question and the answer.
fn ask(host: &Host, daemon: &str, question: &str) -> io::Result<String> {
    let mut socket = UnixStream::connect(format!("/run/frr/{}/{daemon}.vty", host.name))?;
    write!(socket, "{question}\0")?;
    let mut answer = Vec::new();
    BufReader::new(socket).read_until(0, &mut answer)?;
    Ok(String::from_utf8_lossy(&answer).into())
}
