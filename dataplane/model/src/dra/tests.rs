use serde_json::{Value, json};

use super::routes::{PrimaryRoutes, pod_rules, primary_routes};
use super::*;
use crate::nic::RdmaScope;
use crate::{Family, Mac};

/// Plans a claim of the device `eth1`, for a pod of the same name as the claim.
fn plan_claim(name: &str, class: Value, stored: &[&Prepared]) -> Result<Prepared, String> {
    let claim = Claim {
        uid: name.into(),
        name: name.into(),
        consumers: vec![Consumer { is_pod: true, name: name.into(), uid: name.into() }],
        allocations: vec![Allocation { device: "eth1".into(), ..Allocation::default() }],
        ..Claim::default()
    };
    let mac = Mac([2; 6]);
    let nic = NicFacts {
        device: Device { name: "eth1".into(), link: "eth1".into(), ..Device::default() },
        link: LowerLink { name: "eth1".into(), mac, mtu: 1500 },
        max_mtu: Some(9000),
        original: Original { mac, up: true, ..Original::default() },
        rdma_scope: RdmaScope::AllNamespaces,
        virtual_functions: Vec::new(),
        physical_function: None,
        foreign_vlan: None,
        node_addresses: Vec::new(),
    };
    let parameters = Parameters::merge(&[class], &[]).unwrap();
    plan(&claim, &[parameters], &[Some(nic)], stored).map_err(|error| error.to_string())
}

#[test]
fn a_nic_is_shared_only_by_children_of_one_mode_and_by_vlans() {
    let children = plan_claim("a", json!({"mode": "macvlan"}), &[]).unwrap();
    let vlan = plan_claim("b", json!({"mode": "move", "vlan": 7}), &[&children]).unwrap();
    let third = |class| plan_claim("c", class, &[&children, &vlan]);
    assert_ne!(third(json!({"mode": "macvlan"})).unwrap().attachments[0].mac, children.attachments[0].mac);
    assert_eq!(third(json!({"mode": "ipvlan"})).unwrap_err(), "device eth1 is held by claim a");
    assert_eq!(third(json!({})).unwrap_err(), "device eth1 is held by claim a");
    assert_eq!(third(json!({"vlan": 7})).unwrap_err(), "VLAN 7 of device eth1 is held by claim b");
}

#[test]
fn only_a_nic_that_moves_can_get_a_larger_mtu() {
    plan_claim("a", json!({"interface": {"mtu": 9000}}), &[]).unwrap();
    let problem = plan_claim("a", json!({"mode": "macvlan", "interface": {"mtu": 9000}}), &[]).unwrap_err();
    assert_eq!(problem, "interface.mtu: 9000 is more than the 1500 that eth1 allows");
}

#[test]
fn the_cluster_stays_on_the_primary_interface_unless_the_claim_routes_it() {
    let class = json!({
    "routes": [{"destination": "0.0.0.0/0"}, {"destination": "10.244.0.0/16"}, {"destination": "0.0.0.0/0", "table": 7}],
    "rules": [{"source": "192.168.77.2", "table": 7}],
    });
    let claim = plan_claim("a", class, &[]).unwrap();
    let cluster = ["10.96.0.0/12", "10.244.0.0/16"].map(|range| range.parse().unwrap());
    let expected = PrimaryRoutes { family: Family::V4, table: MAIN_TABLE, ranges: vec![cluster[0]] };
    assert_eq!(primary_routes(&claim.attachments[0], &cluster), [expected]);
    assert_eq!(pod_rules(&claim.attachments[0]).len(), 1);
}
