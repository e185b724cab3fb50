//! Secondary NICs. The kind tier has the same with a real kubelet and runtime.

mod addresses;
mod conflicts;
mod crashes;
mod dhcp;
mod gates;
mod guard;
mod hand_over;
mod hardware;
mod inventory;
mod links;
mod offloads;
mod policy;
mod routing;
mod start;

use std::net::IpAddr;

use nodeweir_lab::{Value, json};

fn ip(address: &str) -> IpAddr {
    address.split('/').next().unwrap().parse().unwrap()
}

fn pinned(addresses: &[&str]) -> Value {
    json!({"interface": {"addresses": addresses}})
}

/// A class whose claims may choose their addresses and their MAC.
fn open_macvlan() -> Value {
    json!({"mode": "macvlan", "limits": {"addresses": ["0.0.0.0/0", "::/0"], "hardwareAddr": true, "maxMtu": 9000}})
}

#[track_caller]
fn fails_with(outcome: Result<(), String>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|problem| problem.contains(words)), "{outcome:?} lacks {words:?}");
}
