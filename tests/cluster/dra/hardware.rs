//! RDMA devices and virtual functions. These tests change the whole machine, so they run only in a guest.

use std::fs;
use std::process::Command;

use nodeweir_lab::nics::{self, Claim, NicNode};
use nodeweir_lab::*;

use super::dhcp::{dhcp, dnsmasq};
use super::{fails_with, ip};

/// Runs the script in the guest's first network namespace.
#[track_caller]
fn on_machine(script: &str) -> Result<String, String> {
    assert_eq!(fs::read_to_string("/proc/sys/kernel/hostname").unwrap(), "guest\n", "run this in scripts/lab/guest");
    output(Command::new("nsenter").args(["--net=/proc/1/ns/net", "sh", "-ec", script]))
}

/// Puts RDMA's tools in the script's way.
fn with_rdma(script: &str) -> String {
    let usr = cache("rdma/usr").display().to_string();
    let libraries = format!("{usr}/lib/x86_64-linux-gnu");
    format!(
        "export PATH=$PATH:{usr}/bin LD_LIBRARY_PATH={libraries}:{libraries}/libibverbs RDMAV_DRIVERS=rxe\n{script}"
    )
}

/// The kernel changes the mode only once the last test's namespaces are gone.
fn set_rdma_mode(mode: &str) {
    let script = with_rdma(&format!("modprobe -a rdma_rxe rdma_ucm ib_uverbs; rdma system set netns {mode}"));
    eventually("the mode is set", || on_machine(&script).is_ok());
}

fn rdma_devices(host: &Host) -> String {
    host.sh(&with_rdma("rdma -j dev | jq -r '[.[].ifname] | sort | join(\" \")'"))
}

fn start(node: &mut NicNode) {
    let cdi = format!("--cdi-dir={}", node.folder("cdi").display());
    node.start(&["--services=false", &cdi]);
}

fn run_pod(node: &NicNode, claim: &Claim) -> Host {
    node.prepare(claim).unwrap();
    let pod = Host::bare(&claim.pod);
    pod.ip("link set lo up");
    node.runtime.run(&pod);
    node.runtime.create_container(&pod).unwrap();
    claim.says("Attached");
    pod
}

fn end_pod(node: &NicNode, pod: &Host, claim: &Claim) {
    node.runtime.stop(pod);
    pod.delete();
    node.unprepare(claim).unwrap();
}

/// As in a container, the only RDMA files are those that the claim's CDI spec lists.
fn in_container(node: &NicNode, pod: &Host, claim: &Claim, script: &str) -> Command {
    let spec = node.folder(&format!("cdi/nodeweir-claim-{}.json", claim.uid));
    let files =
        format!(r#"jq -r '.devices[].containerEdits.deviceNodes[]? | "\(.path) c \(.major) \(.minor)"' {spec:?}"#);
    let script = format!("mount -t tmpfs files /dev/infiniband; {files} | xargs -L1 mknod; {script}");
    let mut command = pod.command("sh");
    command.arg("-ec").arg(with_rdma(&script));
    command
}

/// Each pod in turn serves, and the other checks what arrives.
fn transfer(nodes: [&NicNode; 2], pods: &[Host; 2], claims: &[Claim; 2]) {
    let ping_pong = |index: usize, server: &str| {
        let device = nodes[index].status()["claims"][0]["rdmaDevice"].take();
        let script = format!(
            "gid=$(basename $(grep -l ffff:ac13 /sys/class/infiniband/{device}/ports/1/gids/?))
             exec timeout 120 ibv_rc_pingpong --ib-dev {device} --gid-idx $gid --iters 5 --chk {server}"
        );
        in_container(nodes[index], &pods[index], &claims[index], &script)
    };
    let mut server = pods[0].spawn("ping-pong", &mut ping_pong(0, ""));
    eventually("the server listens", || !pods[0].sh("ss -Htln sport 18515").is_empty());
    let report = run(&mut ping_pong(1, &ip(&claims[0].addresses()[0]).to_string()));
    assert!(report.contains("40960 bytes in") && !report.contains("invalid data"), "{report}");
    assert!(server.exit().success());
}

fn attribute(cluster: &Cluster, node: &str, device: &str, name: &str) -> Value {
    let slices =
        cluster.api.get(&format!("/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName={node}"));
    let mut devices = slices["items"][0]["spec"]["devices"].as_array().into_iter().flatten();
    devices.find(|it| it["name"] == device).map(|it| it["attributes"][name].clone()).unwrap_or_default()
}

#[test]
#[ignore = "needs soft RoCE in network namespaces; `make test-matrix` runs it"]
fn two_pods_transfer_by_rdma_over_moved_nics() {
    set_rdma_mode("shared");
    let cluster = Cluster::start();
    let switch = nics::switch();
    let [mut a, mut b] = ["a", "b"].map(|name| NicNode::new(&cluster, name, &switch));
    start(&mut a);
    eventually_eq(|| attribute(&cluster, "a", "eth1", "rdma"), json!({"bool": false}));
    fails_with(a.prepare(&cluster.claim(&a, "early", json!({"rdma": true}), json!({}))), "eth1 has no RDMA device");
    for node in [&a, &b] {
        node.sh(&with_rdma(&format!("rdma link add rxe-{} type rxe netdev eth1; ip link set eth1 up", node.name)));
    }
    start(&mut b);
    eventually_eq(|| attribute(&cluster, "a", "eth1", "rdmaDevice"), json!({"string": "rxe-a"}));

    let class = json!({"ranges": ["172.19.0.0/24"]});
    let claims = [&a, &b].map(|node| cluster.claim(node, &format!("on-{}", node.name), class.clone(), json!({})));
    let pods = [run_pod(&a, &claims[0]), run_pod(&b, &claims[1])];
    transfer([&a, &b], &pods, &claims);
    assert_eq!(attribute(&cluster, "a", "eth1", "rdma"), json!({"bool": true}));
    end_pod(&a, &pods[0], &claims[0]);
    assert!(a.sh(&with_rdma("rdma link show rxe-a/1")).contains("netdev eth1"));

    // A NIC that others share gives none of its RDMA files by default.
    let child = cluster.claim(&a, "child", json!({"mode": "macvlan"}), json!({}));
    let _pod = run_pod(&a, &child);
    let spec = fs::read_to_string(a.folder(&format!("cdi/nodeweir-claim-{}.json", child.uid))).unwrap();
    assert!(!spec.contains("infiniband"), "{spec}");
}

#[test]
#[ignore = "needs soft RoCE in network namespaces; `make test-matrix` runs it"]
fn an_rdma_device_that_is_in_one_namespace_moves_into_the_pod_and_returns() {
    set_rdma_mode("exclusive");
    let cluster = Cluster::start();
    let switch = nics::switch();
    let [mut a, mut b] = ["a", "b"].map(|name| NicNode::new(&cluster, name, &switch));
    for node in [&mut a, &mut b] {
        let name = &node.name;
        node.sh(&with_rdma(&format!("rdma link add rxe-{name} type rxe netdev eth1; ip link set eth1 up")));
        on_machine(&with_rdma(&format!("rdma dev set rxe-{name} netns {name}"))).unwrap();
        start(node);
    }
    // Soft RoCE ends when its NIC moves. On a VLAN of that NIC, it moves as hardware does.
    let class = |vlan: u16| json!({"vlan": vlan, "mode": "move", "rdma": true, "ranges": ["172.19.0.0/24"]});
    let claims = [&a, &b].map(|node| cluster.claim(node, &format!("on-{}", node.name), class(100), json!({})));
    let pods = [run_pod(&a, &claims[0]), run_pod(&b, &claims[1])];
    assert_eq!([&*a.node, &pods[0], &pods[1]].map(rdma_devices), ["", "rxe-a", "rxe-b"]);
    let rival = cluster.claim(&a, "rival", class(101), json!({}));
    fails_with(a.prepare(&rival), "rxe-a");
    // Soft RoCE listens only in a namespace that has made a device.
    for pod in &pods {
        pod.sh(&with_rdma(&format!("ip link add idle type veth; rdma link add {} type rxe netdev idle", pod.name)));
    }
    transfer([&a, &b], &pods, &claims);

    // This sandbox ends while no agent runs.
    a.agent = None;
    a.runtime.stop(&pods[0]);
    pods[0].delete();
    start(&mut a);
    end_pod(&b, &pods[1], &claims[1]);
    eventually_eq(|| [&a, &b].map(|node| rdma_devices(node)), ["rxe-a", "rxe-b"]);
}

#[test]
#[ignore = "needs QEMU's igb; `make test-matrix` runs it"]
fn a_virtual_function_has_its_classs_settings_until_its_claim_ends() {
    set_rdma_mode("shared");
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    on_machine("modprobe igbvf; ip link set igb0 netns a; ip link set igb1 netns switch").unwrap();
    switch.ip("link set igb1 up promisc on
        link add v100 link igb1 up type vlan id 100
        address add 172.19.100.1/24 dev v100");
    node.ip("link set igb0 up");
    run(node.command("sh").args(["-c", "echo 1 >/sys/class/net/igb0/device/sriov_numvfs"]));
    eventually("the function is there", || on_machine("ip link set eth1 name vf0 netns a").is_ok());
    eventually("it has a carrier", || node.ip("link show igb0").contains("state UP"));
    start(&mut node);
    eventually_eq(|| attribute(&cluster, "a", "vf0", "isSriovVf"), json!({"bool": true}));
    let settings = |node: &NicNode| node.sh("ip link show igb0 | grep 'vf 0'");
    let before = (settings(&node), node.links());
    let _server = switch.serve(PORT);
    let claim = |node: &Node, name, function: Value, interface: Value| {
        let class = json!({"virtualFunction": function, "interface": interface, "ranges": ["172.19.100.0/24"]});
        cluster.claim_of(node, name, &[("vf0", class, json!({}))])
    };

    let too_fast = claim(&node, "too-fast", json!({"vlan": 100, "maxTxRate": 2000}), json!({}));
    fails_with(node.prepare(&too_fast), "virtualFunction");
    assert_eq!(settings(&node), before.0);
    node.unprepare(&too_fast).unwrap();

    let whole = cluster.claim_of(&node, "whole", &[("igb0", json!({}), json!({}))]);
    node.prepare(&whole).unwrap();
    fails_with(node.prepare(&too_fast), "device igb0 is held by claim whole");
    node.unprepare(&whole).unwrap();

    let function = json!({"vlan": 100, "spoofCheck": false, "maxTxRate": 100});
    let tenant = claim(&node, "tenant", function, json!({"hardwareAddr": "02:00:00:00:01:02"}));
    let pod = run_pod(&node, &tenant);
    pod.is_seen_as(Tcp, (ip("172.19.100.1"), PORT).into(), &switch, ip("172.19.100.2"));
    assert!(switch.ip("neighbour show 172.19.100.2 dev v100").contains("02:00:00:00:01:02"));
    assert!(
        ["spoof checking off", "max_tx_rate 100Mbps"].iter().all(|it| settings(&node).contains(it)),
        "{}",
        settings(&node)
    );
    let change_mac = "ip link set net1 address 02:00:00:00:01:03";
    pod.try_sh(change_mac).unwrap_err();
    fails_with(node.prepare(&whole), "claim tenant has settings on it");
    end_pod(&node, &pod, &tenant);
    assert_eq!((settings(&node), node.links()), before);

    // After a reboot the function has lost its VLAN, and the lease must come from there all the same.
    let server = dnsmasq(&switch, "v100", "172.19.100.50,172.19.100.59", &[]);
    let leased = cluster.claim_of(&node, "leased", &[("vf0", json!({"virtualFunction": {"vlan": 100}}), dhcp())]);
    node.prepare(&leased).unwrap();
    node.agent = None;
    node.ip("link set igb0 vf 0 vlan 0");
    let answers = server.lines_with("DHCPACK").len();
    start(&mut node);
    eventually("the lease is renewed", || server.lines_with("DHCPACK").len() > answers);
    node.unprepare(&leased).unwrap();

    let trusted = claim(&node, "trusted", json!({"trust": true}), json!({"hardwareAddr": "02:00:00:00:01:02"}));
    run_pod(&node, &trusted).sh(change_mac);
    node.agent = None;
    node.run("cleanup").unwrap();
    assert_eq!((settings(&node), node.links()), before);
}
