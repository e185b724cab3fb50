//! BIRD 2, from Debian's package.

use std::net::IpAddr;

use super::{Neighbour, Place};
use crate::{Host, Process, cache, eventually, output};

pub fn configuration(identifier: IpAddr, asn: u32, neighbours: &[Neighbour]) -> String {
    let mut text = format!(
        r#"router id {identifier};
        protocol device {{}}
        protocol direct {{ ipv4; ipv6; }}
        protocol bfd {{}}
        protocol static {{ ipv4; route 198.18.0.0/15 blackhole; }}
        protocol kernel {{ learn; ipv4 {{ import all; export where source = RTS_BGP; }}; merge paths; }}
        protocol kernel {{ learn; ipv6 {{ import all; export where source = RTS_BGP; }}; merge paths; }}
        "#
    );
    for neighbour in neighbours {
        let mut channel = "import all; export where source = RTS_STATIC;".to_owned();
        let mut settings = vec![format!("local as {asn}")];
        match neighbour.place {
            Place::At(address) => settings.push(format!("neighbor {address} as {}", neighbour.asn)),
            Place::Unnumbered(link) => {
                text += &format!("protocol radv {{ interface \"{link}\" {{ default lifetime 0; min delay 1; }}; }}\n");
                settings.push(format!("neighbor range fe80::/64 as {}; interface \"{link}\"", neighbour.asn));
                channel += " extended next hop;";
            }
        }
        settings.extend(neighbour.password.map(|password| format!("password \"{password}\"")));
        settings.extend(neighbour.multihop.map(|own| format!("multihop; source address {own}")));
        settings.extend(neighbour.uses_bfd.then(|| "bfd".into()));
        // By default it turns a neighbour away for a minute after an error.
        settings.push("error wait time 1, 2".into());
        if let (Place::At(address), true, None) = (neighbour.place, neighbour.uses_bfd, neighbour.multihop) {
            settings.push(format!("source address {}", first_of_subnet(address)));
        }
        text += &format!("protocol bgp {{ {}; ipv4 {{ {channel} }}; ipv6 {{ {channel} }}; }}\n", settings.join("; "));
    }
    text
}

/// BIRD takes iBGP for multihop, whose BFD needs a source.
fn first_of_subnet(address: IpAddr) -> String {
    address.to_string().trim_end_matches(char::is_alphanumeric).to_owned() + "1"
}

fn socket(host: &Host) -> String {
    format!("/run/lab/{}-bird.sock", host.name)
}

pub fn start(host: &Host, configuration: &str) -> Vec<Process> {
    let file = format!("/run/lab/{}-bird.conf", host.name);
    std::fs::write(&file, format!("log stderr all;\n{configuration}")).unwrap();
    let mut command = host.command(cache("bird/usr/sbin/bird"));
    let bird = host.spawn("bird", command.args(["-f", "-c", &file, "-s", &socket(host)]));
    eventually("BIRD runs", || ask(host, "show status").is_ok_and(|text| text.contains("up and running")));
    vec![bird]
}

pub fn describe(host: &Host, address: IpAddr) -> String {
    let text = ask(host, &format!("show route for {address} all")).unwrap_or_else(|text| text);
    text.replace(", ", ":").replace(',', ":").replace("BGP.local_pref:", "localpref")
}

fn ask(host: &Host, question: &str) -> Result<String, String> {
    output(host.command(cache("bird/usr/sbin/birdcl")).args(["-s", &socket(host), question]))
}
