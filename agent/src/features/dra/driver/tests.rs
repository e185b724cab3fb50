use nodeweir_cni::agent::Sandbox;
use nodeweir_lab::Host;
use nodeweir_model::dra::{Allocation, Claim, Consumer, Parameters};

use super::*;

#[test]
fn a_nic_comes_back_after_a_failed_attach_and_after_its_sandbox() {
    let (lab, _) = Runtime::in_lab();
    let flags = format!("--state-dir={} --bpf-dir={}", lab.path("state").display(), lab.path("bpf").display());
    let options = Options::from_flags(&flags).unwrap();
    nodeweir_kernel::bpf::prepare(&options.flags.folders.bpf_dir).unwrap();
    let store = Store::open(&options.flags.folders.state_dir).unwrap();
    let parts = Parts { store, selection: Selection::default(), policing: None, subscriber: Box::new(|_| ()) };
    let mut driver = Driver::new(&options, parts, ClusterRanges::default()).unwrap();
    driver.node = Some(Node::default());
    let [clashing, good] = ["clashing", "good"].map(Host::bare);
    lab.router.ip("link add spare type veth peer name wire\nlink set wire up");
    clashing.ip("link add net1 type bridge");
    let claim = Claim {
        uid: "claim".into(),
        consumers: vec![Consumer { is_pod: true, name: "web".into(), uid: "pod".into() }],
        allocations: vec![Allocation { device: "spare".into(), ..Allocation::default() }],
        ..Claim::default()
    };
    let sandbox = |host: &Host| Sandbox {
        id: host.name.clone(),
        namespace: String::new(),
        pod_name: "web".into(),
        pod_uid: "pod".into(),
        network: Some(host.path()),
    };
    let state =
        |driver: &Driver| (driver.conditions["claim"][0].reason(), lab.router.try_sh("ip link show spare").is_ok());

    let reserved = driver.reserve(&claim, &[Parameters::default()]).unwrap();
    driver.complete(reserved).unwrap();
    driver.sandbox_started(&sandbox(&clashing)).unwrap_err();
    assert_eq!(state(&driver), ("AttachFailed", true));
    driver.sandbox_started(&sandbox(&good)).unwrap();
    clashing.delete();
    driver.sandbox_started(&sandbox(&clashing)).unwrap_err();
    // The namespace decides, and not the runtime's list.
    driver.catch_up(&[]);
    assert_eq!(state(&driver), ("Attached", false));
    good.delete();
    driver.catch_up(&[sandbox(&good)]);
    assert_eq!(state(&driver), ("Prepared", true));
}
