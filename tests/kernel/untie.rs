//! Masqueraded connections outlive their link once they are untied from it.

use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_lab::*;

use crate::{DUAL, Rig};

#[test]
fn only_the_untied_connections_outlive_their_link() {
    let rig = Rig::new(&DUAL);
    let node = &rig.node;
    let pod = rig.add("client").0;
    let servers = ["untied", "tied"].map(|name| rig.lab.host(name, Subnet::Near));
    let _servers = servers.each_ref().map(|server| server.serve(PORT));
    ["ipv4/ip_forward", "ipv6/conf/all/forwarding", "ipv6/conf/eth0/keep_addr_on_down"]
        .into_iter()
        .for_each(|name| node.sysctl(&format!("net/{name}"), 1));
    node.sh("nft 'table inet own { chain out { type nat hook postrouting priority 100; masquerade fully-random; }; }'");
    let entries = |server: &Host, family| {
        node.sh(&format!("conntrack -L -d {} 2>/dev/null | wc -l", server.address(family))).parse::<u32>().unwrap()
    };
    for family in Family::ALL {
        let flows = servers.each_ref().map(|server| [Tcp, Udp].map(|it| pod.flow(it, server.at(family, PORT))));
        let answered = |server| Outcome::from(server, node.address(family));
        for (server, flows) in servers.iter().zip(&flows) {
            flows.iter().for_each(|flow| eventually_eq(|| flow.ask(), answered(server)));
        }
        let [untied, tied] = &servers;
        let mut conntrack = node.enter(Conntrack::open).unwrap();
        assert_eq!(
            conntrack
                .recreate_masqueraded(family, &Default::default(), |server| server == untied.address(family))
                .unwrap(),
            2
        );

        node.ip("link set eth0 down\nlink set eth0 up");
        eventually_eq(|| entries(tied, family), 0);
        assert_eq!(entries(untied, family), 2);
        flows[0].iter().for_each(|flow| eventually_eq(|| flow.ask(), answered(untied)));
    }
}
