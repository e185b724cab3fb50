use std::net::IpAddr;
use std::slice::from_ref;

use ipnet::IpNet;
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::fields::Interface;
use super::*;
use crate::Family;
use crate::arbitrary::{ip, seeded};

fn merge(class: &Value, claim: &Value) -> Result<Parameters, String> {
    Parameters::merge(from_ref(class), from_ref(claim)).map_err(|error| error.to_string())
}

fn with_fields(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

fn interface(fields: Value) -> Value {
    json!({"interface": fields})
}

#[test]
fn a_claim_refines_its_class() {
    let class = json!({"vlan": 7, "interface": {"name": "data", "mtu": 1400}, "sysctls": {"ipv4.arp_ignore": "1"}});
    let class = with_fields(class, json!({"ranges": ["10.0.0.0/24"]}));
    let claim = json!({"interface": {"name": "own", "addresses": ["10.0.0.2/24"]}, "sysctls": {"ipv6.accept_ra": 0}});
    let merged = merge(&class, &claim).unwrap();
    let Interface { name, mtu, addresses, .. } = &merged.interface;
    assert_eq!((merged.mode(), name.as_deref(), *mtu, addresses.len()), (Mode::Macvlan, Some("own"), Some(1400), 1));
    let paths: Vec<_> = merged.sysctls.iter().map(|(name, value)| format!("{}={value}", name.path("a.b"))).collect();
    assert_eq!(paths, ["net/ipv4/conf/a.b/arp_ignore=1", "net/ipv6/conf/a.b/accept_ra=0"]);
}

#[test]
fn a_bad_parameter_is_named_with_its_value() {
    let open = json!({"ranges": ["10.9.0.0/24"]});
    let rule = |fields| json!({"rules": [fields]});
    for (claim, field, value) in [
        (interface(json!({"name": "../x"})), "interface.name", "../x"),
        (interface(json!({"name": "eth0"})), "interface.name", "eth0"),
        (interface(json!({"mtu": "big"})), "interface.mtu", "big"),
        (interface(json!({"mtu": 1000, "addresses": ["fd00::2/64"]})), "interface.mtu", "1000"),
        (interface(json!({"hardwareAddr": "01:00:5e:00:00:01"})), "interface.hardwareAddr", "01:00:5e"),
        (interface(json!({"hardwareAddr": "02:00"})), "interface.hardwareAddr", "02:00"),
        (interface(json!({"addresses": ["10.0.0.2"]})), "interface.addresses", "10.0.0.2"),
        (interface(json!({"addresses": ["10.0.0.300/24"]})), "interface.addresses", "10.0.0.300"),
        (interface(json!({"addresses": ["10.9.0.1/24"]})), "interface.addresses", "10.9.0.1"),
        (interface(json!({"adresses": []})), "interface", "adresses"),
        (json!({"routes": [{"destination": "::/0", "gateway": "10.0.0.1"}]}), "routes", "10.0.0.1"),
        (json!({"routes": [{"destination": "::/0", "table": 255}]}), "routes", "255"),
        (rule(json!({"table": PRIMARY_TABLE})), "rules", "28279"),
        (rule(json!({"table": 5, "priority": 40000})), "rules", "40000"),
        (rule(json!({"table": 5, "source": "10.0.0.1", "destination": "::/0"})), "rules", "family"),
        (rule(json!({"source": "10.0.0.1"})), "rules[0]", "table"),
        (json!({"neighbors": [{"destination": "10.0.0.1", "hardwareAddr": "x"}]}), "neighbors[0]", "\"x\""),
        (json!({"sysctls": {"ipv4.arp_ignore": "on"}}), "sysctls", "\"on\""),
        (json!({"sysctls": {"ipv4.../../ip_forward": "1"}}), "sysctls", "ip_forward"),
        (json!({"sysctls": {"net.ipv4.conf.all.rp_filter": "0"}}), "sysctls", "all.rp_filter"),
        (json!({"routes": [{"destination": "::/0", "source": "fd00::9"}]}), "routes", "fd00::9"),
        (json!({"routes": [{"destination": "::/0", "scope": 0}]}), "routes", "scope 0"),
        (interface(json!({"gsoMaxSize": 0})), "interface.gsoMaxSize", "0"),
        (json!({"ethtool": {"features": {"tso": "no"}}}), "ethtool.features.tso", "no"),
        (json!({"probe": false}), "probe", "only a DeviceClass"),
        (json!({"rdma": true}), "rdma", "only a DeviceClass"),
        (json!({"virtualFunction": {"trust": true}}), "virtualFunction", "only a DeviceClass"),
        (json!({"guard": false}), "guard", "only a DeviceClass"),
        (json!({"vlan": 5}), "vlan", "only a DeviceClass"),
        (json!({"limitBandwidth": false}), "limitBandwidth", "only a DeviceClass"),
    ] {
        let problem = merge(&open, &claim).unwrap_err();
        assert!(problem.contains(field) && problem.contains(value), "{problem}");
    }
    let range = |fields| json!({"ranges": [with_fields(json!({"cidr": "10.9.0.0/24"}), fields)]});
    for (class, expected) in [
        (json!({"mode": "bridge"}), "DeviceClass's parameters: mode: unknown variant `bridge`"),
        (json!({"mode": "macvlan", "virtualFunction": {}}), "virtualFunction: it needs mode move"),
        (json!({"virtualFunction": {"vlan": 4095}}), "virtualFunction.vlan: 4095"),
        (json!({"vlan": 4095}), "vlan: 4095"),
        (range(json!({"start": "10.8.0.1"})), "ranges[0]: start: 10.8.0.1"),
        (range(json!({"end": "fd00::1"})), "ranges[0]: end: fd00::1"),
        (range(json!({"start": "10.9.0.9", "end": "10.9.0.8"})), "comes after"),
        (range(json!({"exclude": ["10.8.0.0/30"]})), "exclude: 10.8.0.0/30"),
        (range(json!({"range_start": "10.9.0.9"})), "range_start"),
    ] {
        let problem = merge(&class, &json!({})).unwrap_err();
        assert!(problem.contains(expected), "{problem}");
    }
}

#[test]
fn each_limit_opens_its_own_field() {
    let all = json!({
        "maxMtu": 9000, "hardwareAddr": true, "dhcp": true, "routes": true, "tables": true, "rules": true,
        "neighbors": true, "sysctls": ["ipv4.arp_ignore"], "addresses": ["10.0.0.0/8"],
        "ethtool": ["tso"], "offloadSizes": true,
    });
    let claim = json!({
        "interface": {
            "mtu": 9000, "hardwareAddr": "02:00:00:00:00:01", "dhcp": true, "addresses": ["10.0.0.2/24"],
            "groIPv4MaxSize": 100_000,
        },
        "ethtool": {"features": {"tso": false}},
        "routes": [{"destination": "0.0.0.0/0", "table": 7, "source": "10.0.0.2", "scope": 253}], "rules": [{"table": 7}],
        "neighbors": [{"destination": "10.0.0.1", "hardwareAddr": "02:00:00:00:00:02"}],
        "sysctls": {"ipv4.arp_ignore": "1"},
    });
    merge(&json!({"limits": all}), &claim).unwrap();
    for limit in all.as_object().unwrap().keys() {
        let mut others = all.clone();
        others.as_object_mut().unwrap().remove(limit);
        let problem = merge(&json!({"limits": others}), &claim).unwrap_err();
        assert!(problem.ends_with(&format!("limits.{limit}")), "{problem}");
    }
}

#[test]
fn a_pinned_address_fills_its_range_and_leaves_other_machines_theirs() {
    let range = json!({"cidr": "10.9.0.0/24", "start": "10.9.0.100", "exclude": ["10.9.0.8/30", "10.9.0.101"]});
    let open = json!({"ranges": [range, "fd00:9::/64"]});
    let limited = with_fields(open.clone(), json!({"limits": {"addresses": ["10.9.0.0/24"]}}));
    let pin = |class, host| merge(class, &interface(json!({"addresses": [format!("10.9.0.{host}/24")]})));
    let hosts = [0, 1, 5, 9, 100, 101, 255];
    assert_eq!(hosts.map(|host| pin(&open, host).is_ok()), hosts.map(|host| host == 100));
    assert_eq!(hosts.map(|host| pin(&limited, host).is_ok()), hosts.map(|host| host == 100 || host == 5));
    assert!(pin(&open, 100).unwrap().open_ranges().map(|range| range.cidr.to_string()).eq(["fd00:9::/64"]));
}

#[test]
fn on_a_shared_nic_a_claim_chooses_no_address_or_mac_unless_the_class_opens_them() {
    let address = interface(json!({"addresses": ["10.9.0.7/24"]}));
    let mac = interface(json!({"hardwareAddr": "02:00:00:00:00:01"}));
    for shared in [json!({"mode": "macvlan"}), json!({"vlan": 7}), json!({"mode": "move", "vlan": 7})] {
        let opens = |more: Value| {
            [&address, &mac].map(|claim| merge(&with_fields(shared.clone(), more.clone()), claim).is_ok())
        };
        assert_eq!(opens(json!({})), [false, false]);
        assert_eq!(opens(json!({"ranges": ["10.8.0.0/24"]})), [false, false]);
        assert_eq!(opens(json!({"ranges": ["10.9.0.0/24"]})), [true, false]);
        assert_eq!(opens(json!({"limits": {"addresses": ["0.0.0.0/0"], "hardwareAddr": true}})), [true, true]);
        merge(&shared, &json!({"interface": {"mtu": 1400}, "routes": [{"destination": "10.0.0.0/8"}]})).unwrap();
    }
    assert!([&address, &mac].iter().all(|claim| merge(&json!({}), claim).is_ok()));
}

#[test]
fn a_vast_exclusion_is_passed_in_one_step() {
    let range = Range::try_from(json!({"cidr": "fd00::/48", "exclude": ["fd00::/49"]})).unwrap();
    assert_eq!(range.candidates(None).next(), "fd00:0:0:8000::".parse().ok());
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_claim_gets_only_addresses_within_the_limits(hosts in btree_set(1..255_u8, 1..4)) {
        let addresses: Vec<_> = hosts.iter().map(|host| format!("10.0.0.{host}/24")).collect();
        let outcome = merge(&json!({"limits": {"addresses": ["10.0.0.64/26"]}}), &interface(json!({"addresses": addresses})));
        prop_assert_eq!(outcome.is_ok(), hosts.iter().all(|host| (64..128).contains(host)));
    }

    #[test]
    fn a_range_yields_each_of_its_addresses_once_from_the_cursor_on(
        family in prop::sample::select(&Family::ALL[..]),
        (start, length, cursor) in (1..30_u8, 0..30_u8, 0..64_u8),
        holes in vec((0..64_u8, 0..4_u8), 0..5),
    ) {
        let address = |host| ip(family, 9, host);
        let net = |host, bits| IpNet::new_assert(address(host), IpNet::from(address(0)).prefix_len() - bits);
        let exclude: Vec<_> = holes.iter().map(|&(host, bits)| net(host, bits)).collect();
        let fields = json!({"cidr": net(0, 6), "start": address(start), "end": address(start + length), "exclude": exclude});
        let range = Range::try_from(fields).unwrap();

        let is_kept = |ip: &IpAddr| !exclude.iter().any(|hole| hole.contains(ip));
        let mut expected: Vec<_> = (start..=start + length).map(address).filter(is_kept).collect();
        prop_assert!((0..64).map(address).filter(|&ip| range.leases(ip)).eq(expected.iter().copied()));
        let turn = expected.iter().position(|&ip| ip == address(cursor)).map_or(0, |at| at + 1);
        expected.rotate_left(turn);
        prop_assert_eq!(range.candidates(Some(address(cursor))).collect::<Vec<_>>(), expected);
    }
}
