//! The `.on` files, and the table that each stands for.

use nodeweir_lab::*;

use super::restore;

const FEATURES: [(&str, &str, u16); 3] =
    [("services.on", "nodeweir", 81), ("network-policy.on", "nodeweir-policy", 82), ("dns.on", "nodeweir-dns", 83)];

pub fn each_makes_an_agent_without_the_feature_remove_its_table(cluster: &Cluster) {
    let mut node = cluster.idle_node("c", Subnet::Near);
    let outside = &cluster.router;
    let _servers = FEATURES.map(|(.., port)| node.serve(port));
    // Each table refuses a port of its own, so packets tell which are left.
    for (_, table, port) in FEATURES {
        for family in ["ip", "ip6"] {
            node.sh(&format!(
                "nft 'add table {family} {table}
                      add chain {family} {table} input {{ type filter hook input priority 0; }}
                      add rule {family} {table} input tcp dport {port} reject with tcp reset'"
            ));
        }
    }

    let mut expected = [["refused"; 2]; 3];
    for (index, (marker, ..)) in FEATURES.into_iter().enumerate() {
        node.agent = None;
        restore(&node, &[marker]);
        node.start_agent(&["--services=false"]);
        expected[index] = ["c"; 2];
        let answers = |(_, _, port)| Family::ALL.map(|family| outside.ask(Tcp, node.at(family, port)).label());
        eventually_eq(|| FEATURES.map(answers), expected);
    }
}
