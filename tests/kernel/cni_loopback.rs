//! Our program as the `loopback` plugin.

use nodeweir_lab::*;

use crate::{DUAL, Rig};

#[test]
fn it_brings_lo_up_and_answers_in_every_versions_form() {
    let rig = Rig::new(&DUAL);
    let program = rig.lab.path("loopback");
    std::os::unix::fs::symlink(binary("nodeweir-cni"), &program).unwrap();
    let calls = |name: &str, version: &str| {
        let (pod, call) = rig.sandbox(name);
        let reference = call.variable("CNI_IFNAME", "lo").reference("loopback", json!({"cniVersion": version}));
        let mut ours = reference.clone();
        ours.plugin = program.clone();
        (pod, ours, reference)
    };
    let versions = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    for version in versions {
        let (pod, ours, reference) = calls(version, version);
        assert_eq!(ours.run("VERSION").unwrap()["supportedVersions"], json!(versions));
        assert_eq!(ours.run("CHECK").unwrap_err().code, 102);
        let result = ours.run("ADD").unwrap();
        let _server = pod.serve(PORT);
        for family in Family::ALL {
            assert_eq!(pod.ask(Tcp, (family.localhost(), PORT).into()).label(), pod.name);
        }
        assert_eq!(result["cniVersion"], version);
        // The reference plugin answers in the form of 1.0.0, whatever it is asked for.
        let mut expected = reference.with(json!({"cniVersion": "1.0.0"})).run("ADD").unwrap();
        if version < "0.3" {
            expected =
                json!({"ip4": {"ip": expected["ips"][0]["address"]}, "ip6": {"ip": expected["ips"][1]["address"]}});
        } else if version < "1" {
            expected["ips"][0]["version"] = "4".into();
            expected["ips"][1]["version"] = "6".into();
        }
        for key in ["interfaces", "ips", "ip4", "ip6"] {
            assert_eq!(result[key], expected[key], "{key} in {version}");
        }
        assert_eq!(ours.with(json!({"prevResult": expected})).run("ADD"), Ok(expected));
        assert_eq!(["CHECK", "DEL"].map(|command| ours.run(command)), [Ok(Value::Null), Ok(Value::Null)]);
        pod.delete();
        assert_eq!(ours.run("DEL"), Ok(Value::Null));
        assert_eq!(ours.run("ADD").unwrap_err().code, 4);
    }
    assert_eq!(calls("future", "9.0.0").1.run("ADD").unwrap_err().code, 1);
    assert!(!rig.lab.path("state").exists() && rig.pod_links() == 0);
}
