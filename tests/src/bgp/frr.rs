//! FRR, from Debian's package.

use std::net::IpAddr;
use std::process::Command;

use super::{Neighbour, Place};
use crate::{Host, Process, cache, eventually, output};

const DAEMONS: [&str; 3] = ["zebra", "bfdd", "bgpd"];

pub fn configuration(identifier: IpAddr, asn: u32, neighbours: &[Neighbour]) -> String {
    let mut text = format!(
        "ip nht resolve-via-default
         ipv6 nht resolve-via-default
         router bgp {asn}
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
    let start = |name: &str| {
        let mut command = program(host, &format!("usr/lib/frr/{name}"));
        command.args(["-u", "root", "-g", "root", "-P", "0", "-f", "/dev/null", "--log", "stdout"]);
        let daemon = host.spawn(name, &mut command);
        eventually(&format!("{name} runs"), || shell(host, &["-d", name, "-c", "show version"]).is_ok());
        daemon
    };
    let daemons = DAEMONS.map(start).into();
    let file = format!("{folder}/lab.conf");
    std::fs::write(&file, configuration).unwrap();
    shell(host, &["-f", &file]).unwrap();
    daemons
}

pub fn describe(host: &Host, address: IpAddr) -> String {
    let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
    let text = shell(host, &["-c", &format!("show bgp {family} unicast {address}")]).unwrap();
    text.replace("graceful-shutdown", "65535:0").replace("no-export", "65535:65281")
}

fn shell(host: &Host, arguments: &[&str]) -> Result<String, String> {
    output(program(host, "usr/bin/vtysh").args(arguments))
}

fn program(host: &Host, path: &str) -> Command {
    let libraries = cache(&format!("frr/usr/lib/{}-linux-gnu/frr", std::env::consts::ARCH));
    let mut command = host.command(cache(&format!("frr/{path}")));
    command.env("LD_LIBRARY_PATH", libraries).args(["-N", &host.name]);
    command
}
