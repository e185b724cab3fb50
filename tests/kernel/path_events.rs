//! Which flows the kernel's events about paths concern.

use std::collections::BTreeSet;

use nodeweir_lab::*;
use nodeweir_link::{Mac, PathEvents};
use nodeweir_model::Concern;

use crate::{DUAL, Rig};

/// The lab's own links take a moment to settle.
fn quiet_events(rig: &Rig) -> PathEvents {
    let mut events = rig.node.enter(PathEvents::open).unwrap();
    eventually("no address is tentative", || !rig.node.ip("address").contains("tentative"));
    eventually("all is read", || take(&mut events).is_empty());
    events
}

fn index(rig: &Rig, link: &str) -> u32 {
    rig.node.sh(&format!("ip -json link show {link} | jq .[0].ifindex")).parse().unwrap()
}

fn take(events: &mut PathEvents) -> BTreeSet<Concern> {
    events.take().unwrap().concerns
}

#[test]
fn a_pod_that_comes_and_goes_concerns_only_its_link_and_its_addresses() {
    let rig = Rig::new(&DUAL);
    let _first = rig.add("first");
    let mut events = quiet_events(&rig);
    let (pod, call) = rig.add("second");
    let link = pod.sh("ip -json link show eth0 | jq .[0].link_index").parse().unwrap();
    let mut expected = BTreeSet::from(Family::ALL.map(|family| Concern::Address(pod.address(family))));
    expected.insert(Concern::Link(link));
    assert_eq!(take(&mut events), expected);
    call.run("DEL").unwrap();
    let mut concerns = take(&mut events);
    concerns.retain(|concern| !matches!(concern, Concern::Neighbour { link: found, .. } if *found == link));
    assert!(concerns.contains(&Concern::Link(link)) && concerns.is_subset(&expected), "{concerns:?}");
}

#[test]
fn each_change_concerns_its_flows() {
    let rig = Rig::new(&DUAL);
    rig.node.ip("neighbour add 198.51.100.1 dev eth0 lladdr 02:00:00:00:00:01
                 address add 2001:db8::1/128 dev eth0 nodad noprefixroute valid_lft 100 preferred_lft 100
                 link add tunnel type vxlan id 7 dstport 4790");
    let [link, tunnel] = ["eth0", "tunnel"].map(|it| index(&rig, it));
    let via = |link, last| Some(Concern::Neighbour { link, mac: Mac([2, 0, 0, 0, 0, last]) });
    let everything = Some(Concern::Everything);
    let mut events = quiet_events(&rig);
    let cases = [
        ("ip neighbour replace 198.51.100.1 dev eth0 lladdr 02:00:00:00:00:01 nud stale", None),
        ("ip neighbour replace 198.51.100.1 dev eth0 lladdr 02:00:00:00:00:02", via(link, 1)),
        ("ip neighbour replace 198.51.100.1 dev eth0 nud failed", via(link, 2)),
        ("ip neighbour replace 198.51.100.1 dev eth0 lladdr 02:00:00:00:00:03", None),
        ("ip neighbour delete 198.51.100.1 dev eth0", via(link, 3)),
        ("bridge fdb add 02:00:00:00:00:04 dev tunnel dst 198.51.100.1", via(tunnel, 4)),
        ("bridge fdb add 00:00:00:00:00:00 dev tunnel dst 198.51.100.1", everything),
        ("ip address change 2001:db8::1/128 dev eth0 nodad noprefixroute valid_lft 300 preferred_lft 300", None),
        ("ip route add blackhole 203.0.113.0/24", Some(Concern::Range("203.0.113.0/24".parse().unwrap()))),
        ("ip route add blackhole default table 7", everything),
        ("ip rule add from 203.0.113.1 lookup 7", everything),
        ("ip link set eth0 mtu 1400", everything),
        ("echo 1 > /proc/sys/net/ipv4/conf/eth0/rp_filter", everything),
        ("ip xfrm policy add dst 203.0.113.1 dir fwd action block", everything),
    ];
    for (command, expected) in cases {
        rig.node.sh(command);
        assert_eq!(take(&mut events), BTreeSet::from_iter(expected), "{command}");
    }
}

#[test]
fn after_a_flood_the_neighbours_are_known_again() {
    let rig = Rig::new(&DUAL);
    let mut events = quiet_events(&rig);
    let set = |last: u32| format!("neighbour replace 198.51.100.1 dev eth0 lladdr 02:00:00:00:00:0{last}\n");
    rig.node.sh(&format!("(yes '{}{}' | head -5000; echo '{}') | ip -batch -", set(1), set(2).trim(), set(3).trim()));
    assert!(take(&mut events).contains(&Concern::Everything));
    eventually("all is read", || take(&mut events).is_empty());
    rig.node.ip(&set(4));
    let link = index(&rig, "eth0");
    assert_eq!(take(&mut events), [Concern::Neighbour { link, mac: Mac([2, 0, 0, 0, 0, 3]) }].into());
}
