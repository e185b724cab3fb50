//! What commit 177b715 released, which every later version must keep.
//!
//! The literals and fixtures here are that version's. If a test fails, change the product and not them.

mod claims;
mod flags;
mod hashes;
mod interface;
mod leases;
mod maps;
mod markers;
mod requests;

use std::fs;

use nodeweir_lab::*;

const EVERYTHING: [&str; 3] = ["--network-policy", "--dra", dns::FLAG];

#[test]
fn the_stored_files_open_whole() {
    let cluster = Cluster::start();
    // First, since its fixture has the addresses of the first node.
    leases::opens_whole(&cluster);
    claims::opens_whole(&cluster);
    markers::each_makes_an_agent_without_the_feature_remove_its_table(&cluster);
}

/// Gives the node files that the released programs wrote.
fn restore(node: &Node, files: &[&str]) {
    let from = project().join("tests/cluster/released/state");
    let to = node.folder("state-dir");
    fs::create_dir_all(&to).unwrap();
    for file in files {
        fs::copy(from.join(file), to.join(file)).unwrap();
    }
}

/// Later versions may add keys, so the others are left out.
fn columns(list: &Value, keys: &[&str]) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| keys.iter().map(|&key| item[key].clone()).collect()).collect()
}

/// The lines of a fixture, without its comments.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}
