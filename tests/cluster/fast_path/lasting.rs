//! A silent connection stays in the cache, and yet its next packet meets every change that is two seconds old.

use std::io::{Read, Write};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_lab::*;

use super::rig::{Ends, Rig, exchange};

/// Longer than an entry lasts if nobody vouches for it.
const SILENCE: Duration = Duration::from_millis(1200);
const TAKES_EFFECT: Duration = Duration::from_secs(2);
const LIFETIME: &str = "nodeweir_fast_path_entry_lifetime_seconds";
const NFT_DROP: &str = "nft 'table inet other { chain closed { type filter hook forward priority 5; drop; }; }'";

/// Through the Service and masqueraded, in each of the families.
fn connect(rig: &Rig, families: &[Family]) -> Vec<Ends> {
    let targets = rig.targets.iter().filter(|target| families.contains(&Family::of(target.to.ip())));
    targets.map(|target| rig.connect(target)).collect()
}

/// Waits until a round trip after this silence takes no packet through the stack.
fn outlast(rig: &Rig, connections: &[Ends], silence: Duration) {
    within(Duration::from_secs(20) + silence, || {
        connections.iter().for_each(|ends| rig.get_ahead(ends));
        sleep(silence);
        let before = rig.node.counted("data");
        connections.iter().for_each(exchange);
        let seen = rig.node.counted("data") - before;
        if seen == 0 { Ok(()) } else { Err(format!("the stack saw {seen} packets")) }
    });
}

fn rig(cluster: &Cluster) -> Rig<'_> {
    let rig = Rig::new(cluster);
    // Conntrack must see the last acknowledgement before a silence, so those are not counted. A connection that
    // it has forgotten is not picked up again.
    rig.node.sh("nft 'table inet tally {
        chain data { type filter hook forward priority 0; tcp flags & psh != 0 counter; }
        chain unknown { type filter hook prerouting priority -195; ct state new tcp flags & syn == 0 drop; }
    }'");
    rig
}

fn lasting(rig: &Rig, families: &[Family]) -> Vec<Ends> {
    let connections = connect(rig, families);
    outlast(rig, &connections, SILENCE);
    connections
}

#[track_caller]
fn are_cut(connections: &[Ends]) {
    sleep(TAKES_EFFECT);
    for [client, _] in connections {
        (&*client).write_all(b"x").unwrap();
    }
    for [_, server] in connections {
        server.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        assert!((&*server).read(&mut [0]).is_err(), "a packet has reached {:?}", server.local_addr());
    }
}

/// `change` must stop the connections of these families.
fn cuts(families: &[Family], change: impl FnOnce(&Rig)) {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    let connections = lasting(&rig, families);
    change(&rig);
    are_cut(&connections);
}

#[test]
fn ten_seconds_of_silence_end_nothing() {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    // Its counters move, which is no change.
    rig.node.sh("iptables-legacy -A INPUT -i lo; ip6tables-legacy -t mangle -A INPUT -i lo");
    let _counted = Family::ALL.map(|family| Flood::start(&rig.node, &[rig.node.at(family, 9)]));
    let connections = connect(&rig, &Family::ALL);
    outlast(&rig, &connections, Duration::from_secs(10));
    rig.all_live(&connections);
    assert_eq!(rig.node.sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names"), "filter\nmangle");
}

/// The rules of these tests are in the raw table, where the agent opens nothing for established connections.
#[test]
fn a_legacy_rule_cuts_it() {
    cuts(&[V4], |rig| _ = rig.node.sh("iptables-legacy -t raw -A PREROUTING -p tcp -j DROP"));
}

#[test]
fn a_legacy_rule_of_the_same_size_cuts_it() {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    rig.node.sh("ip6tables-legacy -t raw -A PREROUTING -s 2001:db8::99 -j DROP");
    let connections = lasting(&rig, &[V6]);
    rig.node.sh(&format!("ip6tables-legacy -t raw -R PREROUTING 1 -s {} -j DROP", rig.client.address(V6)));
    are_cut(&connections);
}

#[test]
fn an_nftables_rule_cuts_it() {
    cuts(&Family::ALL, |rig| _ = rig.node.sh(NFT_DROP));
}

#[test]
fn an_ipsets_new_member_cuts_it() {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    let ipset = |arguments: &str| rig.node.sh(&format!("{} {arguments}", cache("firewalls/usr/sbin/ipset").display()));
    ipset("create banned hash:ip");
    let connections = lasting(&rig, &[V4]);
    rig.node.sh("iptables-legacy -t raw -A PREROUTING -m set --match-set banned src -j DROP");
    rig.node.finds("fast-path", "ok", &["entries last only a second", "banned"]);
    connections.iter().for_each(|ends| rig.get_ahead(ends));
    ipset(&format!("add banned {}", rig.client.address(V4)));
    are_cut(&connections);
}

#[test]
fn a_route_cuts_it() {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    // The agent would put a pod's route back.
    let [_, _, v4, v6] = &rig.targets;
    let connections = [v4, v6].map(|target| rig.connect(target));
    outlast(&rig, &connections, SILENCE);
    rig.node.ip(&format!("route add blackhole {}\nroute add blackhole {}/120", v4.to.ip(), v6.to.ip()));
    are_cut(&connections);
}

#[test]
fn the_end_of_a_routes_lifetime_cuts_it() {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    let [.., target] = &rig.targets;
    let server = target.to.ip();
    // The kernel's collector would delete the route, and report that.
    rig.node.sysctl("net/ipv6/route/gc_interval", 600);
    let way = rig.node.sh(&format!("ip -6 route get {server} | grep -o 'via .* dev [^ ]*'"));
    let route = format!("route append {server} {} expires", way.trim());
    rig.node.ip(&format!("{route} 600\nroute add blackhole {server}/120"));
    let connections = [rig.connect(target)];
    outlast(&rig, &connections, SILENCE);
    // The kernel refuses a second route, but gives the first this lifetime with no event, as an advertisement would.
    rig.node.sh(&format!("! ip {route} 1"));
    eventually("it has expired", || rig.node.ip(&format!("route show table all {server}")).contains("expires -"));
    are_cut(&connections);
}

#[test]
fn a_neighbours_new_mac_cuts_it() {
    cuts(&Family::ALL, |rig| {
        rig.node.sh("ip neighbour show nud reachable nud stale nud delay | while read ip _ link _; do
                       ip neighbour replace $ip dev $link lladdr 02:00:00:00:00:99
                     done");
    });
}

#[test]
fn the_end_of_forwarding_cuts_it() {
    cuts(&[V4], |rig| rig.node.sysctl("net/ipv4/ip_forward", 0));
}

#[test]
fn a_rule_cuts_it_while_the_agent_is_stopped() {
    cuts(&Family::ALL, |rig| {
        rig.node.agent().signal(Signal::SIGSTOP);
        rig.node.sh(NFT_DROP);
    });
}

#[test]
fn a_rule_cuts_it_after_the_agent_is_killed() {
    cuts(&Family::ALL, |rig| {
        rig.node.agent().signal(Signal::SIGKILL);
        rig.node.sh(NFT_DROP);
    });
}

#[test]
fn the_deletion_of_its_conntrack_entry_cuts_it() {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    let connections = lasting(&rig, &Family::ALL);
    for [client, _] in &connections {
        let from = client.local_addr().unwrap();
        rig.node.sh(&format!("conntrack -D -p tcp -s {} --sport {}", from.ip(), from.port()));
    }
    are_cut(&connections);
}

#[test]
fn a_connection_whose_deletion_would_go_unreported_does_not_last() {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    let target = &rig.targets[0];
    let [unreported, reported] = [0, 1].map(|setting| {
        rig.node.sysctl("net/netfilter/nf_conntrack_events", setting);
        rig.connect(target)
    });
    let mut conntrack = rig.node.enter(Conntrack::open).unwrap();
    let reports = [&unreported, &reported].map(|[client, _]| {
        let entry = conntrack.tcp_connection(client.local_addr().unwrap(), target.to).unwrap().unwrap();
        conntrack.reports_deletion(&entry).unwrap()
    });
    assert_eq!(reports, [false, true]);

    outlast(&rig, &[reported], SILENCE);
    rig.get_ahead(&unreported);
    rig.node.sh(&format!("conntrack -D -p tcp --sport {}", unreported[0].local_addr().unwrap().port()));
    are_cut(&[unreported]);
}

#[test]
fn a_connection_with_a_short_time_out_of_its_own_keeps_its_conntrack_entry() {
    let cluster = Cluster::start();
    let rig = rig(&cluster);
    rig.node.sh("nft 'table ip other {
        ct timeout brief { protocol tcp; l3proto ip; policy = { established: 4 }; }
        chain assign { type filter hook prerouting priority 0; ct state new meta l4proto tcp ct timeout set \"brief\"; }
    }'");
    let connections = connect(&rig, &[V4]);
    for _ in 0..6 {
        sleep(SILENCE);
        rig.all_live(&connections);
    }
    connections.iter().for_each(|ends| assert!(matches!(rig.entry_of(ends), (_, 1..=4))));
}

#[test]
fn the_agent_says_how_long_entries_last_and_why() {
    let cluster = Cluster::start();
    let node = super::node(&cluster, "a", &[]);
    let lasts = |seconds: u32| eventually_eq(|| node.metric(LIFETIME), f64::from(seconds));
    lasts(100);
    assert!(!node.finding("fast-path").to_string().contains("entries last"));
    node.sysctl("net/netfilter/nf_conntrack_tcp_timeout_max_retrans", 30);
    lasts(10);
    assert_eq!(node.status()["fastPath"][0]["entryLifetimeSeconds"], 10);

    let in_table = |text| format!("nft 'table inet other {{ {text}; }}'");
    let causes = [
        ("\"timed\"", in_table("set timed { type ipv4_addr; flags timeout; }")),
        (
            "\"plain\"",
            in_table("set plain { type ipv4_addr; }")
                + "; nft add chain inet other c; nft add rule inet other c add @plain { ip saddr }",
        ),
        ("\"other\" matches the time", in_table("chain c { meta hour \"08:00\"-\"09:00\" drop; }")),
        ("marks of connections", in_table("chain c { ct mark 7 drop; }")),
        ("\"raw\" matches the time", "iptables-nft -t raw -A OUTPUT -m time --weekdays Mon".into()),
        (
            "iptables-legacy matches the time",
            "iptables-nft -t raw -F; iptables-legacy -A INPUT -m time --weekdays Mon".into(),
        ),
        (
            "too many rules",
            "(echo '*filter'; yes -- '-A INPUT -s 192.0.2.9' | head -2000; echo COMMIT) | iptables-legacy-restore"
                .into(),
        ),
        ("\"knocks\"", "iptables-legacy -F; iptables-legacy -A INPUT -m recent --name knocks --rcheck".into()),
        ("nf_conntrack_events", "echo 0 > /proc/sys/net/netfilter/nf_conntrack_events".into()),
    ];
    for (word, script) in causes {
        node.sh(&format!("nft add table inet other; nft delete table inet other; {script}"));
        node.finds("fast-path", "ok", &["entries last only a second", word]);
        lasts(1);
    }
    node.sh("iptables-legacy -F; echo 1 > /proc/sys/net/netfilter/nf_conntrack_events");
    lasts(10);
}
