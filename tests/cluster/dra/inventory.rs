//! Which NICs are offered.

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

    // Each version of the health API that the driver names reports the devices. That stream has no end.
    std::fs::write(cluster.path("empty"), [0; 5]).unwrap();
    let call = |method: &str| {
        node.sh(&format!(
            "curl -s --max-time 1 --http2-prior-knowledge --unix-socket {} -H content-type:application/grpc \
             --noproxy '*' --data-binary @/run/lab/empty http://localhost/{method} | tr -c '[:alnum:].' ' '",
            node.folder("kubelet/plugins/dra.nodeweir.io/dra.sock").display()
        ))
    };
    for service in ["v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"] {
        eventually("it is advertised", || call("pluginregistration.Registration/GetInfo").contains(service));
        eventually("it reports", || call(&format!("{service}/NodeWatchResources")).contains("enp7"));
    }
}

#[test]
fn without_its_api_the_driver_waits_and_an_old_kubelet_does_not_hold_up_the_agent() {
    let cluster = Cluster::start_with(&["--runtime-config=resource.k8s.io/v1=false"]);
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--dra"]);
    node.ip("link add spare type veth peer name wire");
    // A RegistrationStatus with the error "old", in a gRPC frame.
    std::fs::write(cluster.path("refusal"), b"\0\0\0\0\x05\x12\x03old").unwrap();
    node.sh(&format!(
        "curl -s --http2-prior-knowledge --unix-socket {} -H content-type:application/grpc --noproxy '*' \
         --data-binary @/run/lab/refusal http://localhost/pluginregistration.Registration/NotifyRegistrationStatus",
        node.folder("kubelet/plugins_registry/dra.nodeweir.io@reg.sock").display()
    ));
    node.agent().logs("the kubelet refuses the DRA driver");
    let states = || {
        assert_eq!(node.health("/readyz").unwrap().status, 200);
        let features = node.status()["features"].take();
        ["dra", "dra-publisher", "dra-leases", "dra-nri", "dra-kubelet"].map(|name| features[name]["state"].clone())
    };
    eventually_eq(states, ["Waiting"; 5]);
    assert_eq!(node.metric("nodeweir_feature_ready{feature=\"dra"), 5.0);
    let diagnosis = node.run("doctor").unwrap();
    assert!(diagnosis.contains("the cluster has no ResourceSlice in resource.k8s.io/v1"), "{diagnosis}");

    cluster.api.restart_with(&cluster, &[]);
    eventually_eq(|| offered(&cluster), ["spare", "wire"]);
    eventually_eq(states, ["Ready", "Ready", "Ready", "Unavailable", "Unavailable"]);
    assert!(node.run("doctor").unwrap_err().contains("found a fault in: nri"));
}
