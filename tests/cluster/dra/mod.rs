//! Secondary NICs. The kind tier has the same with a real kubelet and runtime.

mod addresses;
mod crashes;
mod dhcp;
mod gates;
mod inventory;
mod links;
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

#[track_caller]
fn fails_with(outcome: Result<(), String>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|problem| problem.contains(words)), "{outcome:?} lacks {words:?}");
}
