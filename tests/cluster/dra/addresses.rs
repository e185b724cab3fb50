//! Leases of addresses, across nodes.

use std::io::Read;
use std::os::fd::AsRawFd;

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{MsgFlags, sendto};
use nodeweir_ebpf_common::ELECTION_ETHER_TYPE;
use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

use super::{fails_with, ip, open_macvlan, pinned};

const LEASES: &str = "/apis/networking.k8s.io/v1/ipaddresses";

fn leased(cluster: &Cluster) -> Vec<String> {
    let ours = cluster.api.get(&format!("{LEASES}?labelSelector=dra.nodeweir.io/claim"));
    ours["items"].as_array().unwrap().iter().map(|it| it["metadata"]["name"].as_str().unwrap().into()).collect()
}

/// The guard passes the EtherType next to that of the floating addresses' elections.
fn cannot_join_elections(pod: &Host, switch: &Host) {
    let types = [ELECTION_ETHER_TYPE, ELECTION_ETHER_TYPE + 1];
    let open = |host: &Host, ether_type: u16| {
        host.enter(|| Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(i32::from(ether_type.to_be()).into())))
            .unwrap()
    };
    let [election, control] = types.map(|ether_type| open(switch, ether_type));
    let mut links = pod.enter(getifaddrs).unwrap().filter(|it| it.interface_name == "net1");
    let link = links.find_map(|it| it.address?.as_link_addr().copied()).unwrap();
    let sender = open(pod, 0);
    for _ in 0..20 {
        for ether_type in types {
            let frame = [&[0xff; 6][..], &link.addr().unwrap(), &ether_type.to_be_bytes(), &[0; 46]].concat();
            // The guard's drop fails the call.
            let _ = sendto(sender.as_raw_fd(), &frame, &link, MsgFlags::empty());
        }
        eventually("the control arrives", || (&control).read(&mut [0; 64]).is_ok());
    }
    assert!((&election).read(&mut [0; 64]).is_err());
}

#[test]
fn an_address_has_one_claim_for_as_long_as_that_exists() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let [mut a, mut b] = ["a", "b"].map(|name| NicNode::new(&cluster, name, &switch));
    [&mut a, &mut b].into_iter().for_each(|node| node.start(&["--pod-network"]));
    let _server = switch.serve(PORT);
    let range = json!({"cidr": "172.19.0.0/24", "start": "172.19.0.10", "end": "172.19.0.15", "exclude": ["172.19.0.10", "172.19.0.12/31"]});
    let class = || json!({"mode": "macvlan", "ranges": [range]});
    let run = |node: &NicNode, claim: &nics::Claim, address: &str| {
        let pod = node.run_pod(claim);
        assert_eq!(claim.addresses(), [format!("{address}/24")]);
        pod.is_seen_as(Tcp, switch.at(V4, PORT), &switch, ip(address));
        pod
    };

    let mut kept = cluster.claim(&a, "kept", class(), json!({}));
    let first = run(&a, &kept, "172.19.0.11");
    cannot_join_elections(&first, &switch);
    let pin = cluster.claim(&a, "pin", class(), pinned(&["172.19.0.14/24"]));
    let stranded = run(&a, &pin, "172.19.0.14");
    let generated = cluster.claim(&b, "generated", class(), json!({}));
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "generated", "uid": "uid-generated"});
    cluster.api.patch(&generated.path(), json!({"metadata": {"ownerReferences": [owner]}}));
    let passing = run(&b, &generated, "172.19.0.15");

    let late = cluster.claim(&b, "late", class(), json!({}));
    fails_with(b.prepare(&late), "172.19.0.0/24 has no free address");
    let rival = cluster.claim(&b, "rival", open_macvlan(), pinned(&["172.19.0.14/24"]));
    fails_with(b.prepare(&rival), "172.19.0.14 is held by resourceclaims default/pin");
    assert!(rival.says("PrepareFailed").to_string().contains("default/pin"));

    // A named claim's address waits for its next pod, and a generated claim's is free with its pod.
    a.end_pod(first, &kept);
    fails_with(b.prepare(&late), "no free address");
    b.end_pod(passing, &generated);
    let _late = run(&b, &late, "172.19.0.15");
    kept.allocate(&b, "next");
    // The neighbours learn where the address is before the pod has sent anything.
    switch.ip("neighbour replace 172.19.0.11 lladdr 02:00:00:00:00:99 nud reachable dev switch");
    let next = b.run_pod(&kept);
    let mac = kept.says("Attached")["networkData"]["hardwareAddress"].take();
    eventually("the address is announced", || switch.ip("neighbour show 172.19.0.11").contains(mac.as_str().unwrap()));
    next.is_seen_as(Tcp, switch.at(V4, PORT), &switch, ip("172.19.0.11"));

    cluster.api.delete(&format!("{LEASES}/172.19.0.11"));
    eventually_eq(|| leased(&cluster), ["172.19.0.11", "172.19.0.14", "172.19.0.15"]);

    // A node vanishes with a claim prepared, which keeps its address until it goes too.
    a.agent = None;
    cluster.api.delete("/api/v1/nodes/a");
    b.end_pod(next, &kept);
    kept.delete();
    eventually_eq(|| leased(&cluster), ["172.19.0.14", "172.19.0.15"]);
    pin.delete();
    eventually_eq(|| leased(&cluster), ["172.19.0.15"]);
    // Its pod still answers.
    fails_with(b.prepare(&rival), "has 172.19.0.14 already");
    stranded.ip("link delete net1");
    b.prepare(&rival).unwrap();
}
