//! What the hop to an egress gateway costs, and what the other pods of its nodes pay.

use nodeweir_lab::egress::{near_addresses, on_nodes};
use nodeweir_lab::*;

use super::rounds;
use super::workloads::Connections;
use crate::chart;
use crate::figure::Figure;
use crate::report::{Column, Table};

pub fn cost() -> Table {
    allow_many_files();
    let cluster = chart::cluster();
    cluster.allow_load_balancers();
    let [plain, worker, gateway] = ["plain", "worker", "gateway"].map(|name| chart::node(&cluster, name, &[]));
    let [address, _] = near_addresses(230);
    cluster.egress_address("shop", &[address], on_nodes(&["gateway"]));
    let paths = [
        ("Masqueraded, on a node without selected pods", &plain, "default/alone", plain.address(V4)),
        ("Masqueraded, beside a selected pod", &worker, "default/beside", worker.address(V4)),
        ("Selected, on the gateway", &gateway, "shop/local", address),
        ("Selected, on another node", &worker, "shop/remote", address),
    ];
    let open = |&(_, node, name, source): &(&str, &Node, &str, _)| {
        let pod = cluster.pod(node, name, json!({}));
        let server = cluster.host(&format!("outside-{}", pod.name), Subnet::Far);
        let to = server.at(V4, PORT);
        let check = server.serve(PORT + 1);
        pod.is_seen_as(Tcp, server.at(V4, PORT + 1), &server, source);
        drop(check);
        Connections::between(&pod, to, &server)
    };
    let measured = rounds::busy(&Vec::from_iter(paths.iter().map(open)));
    let row = |(index, (name, ..)): (usize, &(&str, _, _, _))| {
        let mut row = Column::new(name);
        for (workload, rounds) in &measured {
            let (value, unit) = workload.figure(rounds.seconds(index));
            row.add(workload.label(), Figure::Compared { value, unit, ratio: rounds.speed_ratio(index, 0) });
        }
        row
    };
    let title = "A pod's packets to the outside over IPv4, and their speed as a ratio to the first row's";
    Table::grid("egress-packets", title, "Pod", Vec::from_iter(paths.iter().enumerate().map(row)))
}
