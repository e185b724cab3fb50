//! The inventory of NICs. Claims need a kubelet and a runtime, and are in the kind tier.

use nodeweir_lab::*;

fn offered(cluster: &Cluster) -> Vec<String> {
    let slices = cluster.api.get("/apis/resource.k8s.io/v1/resourceslices");
    let devices =
        slices["items"].as_array().unwrap().iter().flat_map(|slice| slice["spec"]["devices"].as_array().unwrap());
    devices.map(|device| device["attributes"]["ifName"]["string"].as_str().unwrap().into()).collect()
}

#[test]
fn only_spare_links_are_offered_however_many() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    // A second uplink is a macvlan, on a link that thus carries it.
    node.ip("link add lower up type veth peer name Spare.1\nlink add upper link lower up type macvlan\nroute add default dev upper metric 9");
    // Two more carry the hops of one route, one of them through a macvlan in a bridge.
    node.ip("link add hop up type veth peer name deep\nlink set deep up\nlink add joint up type bridge
             link add middle link deep master joint up type macvlan\nroute add default metric 10 nexthop dev joint nexthop dev hop");
    node.start(Proxy::Nodeweir, &["--dra"]);
    let _pods = (node.pod("ours"), node.ip("link add odd0 up type veth peer name cali1\nroute add 10.9.9.9 dev odd0"));
    eventually_eq(|| offered(&cluster), ["Spare.1"]);

    node.ip(&(0..40)
        .map(|number| format!("link add ens{number} type veth peer name enp{number}\n"))
        .collect::<String>());
    eventually_eq(|| offered(&cluster).len(), 81);
    node.start(Proxy::Nodeweir, &["--dra", "--dra-links=ens1?,enp7"]);
    eventually_eq(|| offered(&cluster).len(), 11);
    assert!(node.agent().logs("no NRI connection").contains("no claim is prepared"));
}
