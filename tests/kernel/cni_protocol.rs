//! The CNI specification.

use nodeweir_lab::*;

use crate::{DUAL, Rig};

#[test]
fn addresses_are_usable_when_add_returns() {
    for ranges in [&DUAL[..1], &DUAL[1..], &DUAL[..]] {
        let rig = Rig::new(ranges);
        let (server, _) = rig.add("server");
        let _server = server.serve(PORT);
        for number in 0..10 {
            let (pod, _) = rig.add(&format!("pod{number}"));
            assert_eq!(pod.addresses.len(), ranges.len());
            for &address in &pod.addresses {
                assert_eq!(pod.ask(Udp, server.at(Family::of(address), PORT)), Outcome::from(&server, address));
            }
        }
    }
}

#[test]
fn each_version_gets_its_own_form_of_result() {
    let rig = Rig::new(&DUAL);
    let versions = rig.sandbox("asker").1.run("VERSION").unwrap()["supportedVersions"].take();
    assert_eq!(versions, json!(["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]));
    for version in versions.as_array().unwrap().iter().map(|it| it.as_str().unwrap()) {
        let (pod, call) = rig.sandbox(version);
        let call = call.with(json!({"cniVersion": version}));
        let result = call.run("ADD").unwrap();
        assert_eq!(result["cniVersion"], version);
        assert_eq!(result["ips"][1]["version"], if version < "1" { json!("6") } else { json!(null) });
        let inner = &result["interfaces"][result["ips"][0]["interface"].as_u64().unwrap() as usize];
        assert_eq!((&inner["name"], &inner["sandbox"]), (&json!("eth0"), &json!(pod.path())));
        assert!(pod.ip("link show eth0").contains(inner["mac"].as_str().unwrap()));
        assert_eq!(
            result["routes"],
            json!([{"dst": "0.0.0.0/0", "gw": "10.244.1.1"}, {"dst": "::/0", "gw": "fd00:244:0:1::1"}])
        );

        let code = |command| call.with(json!({"prevResult": result})).run(command).err().map(|failure| failure.code);
        assert_eq!(code("CHECK"), (version < "0.4").then_some(1));
        assert_eq!(code("STATUS"), (version < "1.1").then_some(1));
        assert_eq!([code("DEL"), code("DEL")], [None, None]);
    }
    assert_eq!(rig.pod_links(), 0);
}

#[test]
fn bad_calls_get_the_specifications_codes_and_change_nothing() {
    let rig = Rig::new(&DUAL);
    let (_, call) = rig.sandbox("pod");
    let ports = |mapping| call.with(json!({"runtimeConfig": {"portMappings": [mapping]}}));
    for (call, code, named) in [
        (call.with(json!({"cniVersion": "0.2.0"})), 1, "0.2.0"),
        (call.variable("CNI_CONTAINERID", ""), 4, "CNI_CONTAINERID"),
        (call.variable("CNI_CONTAINERID", "x'; DROP TABLE leases; --"), 4, "CNI_CONTAINERID"),
        (call.variable("CNI_IFNAME", "a-name-that-is-too-long"), 4, "CNI_IFNAME"),
        (call.variable("CNI_NETNS", "/run/nowhere"), 4, "/run/nowhere"),
        (call.variable("CNI_NETNS", "/dev/null"), 4, "CNI_NETNS"),
        (call.variable("CNI_NETNS", "/run/netns/node"), 4, "the node's own"),
        (call.with(json!({"stateDir": "/dev/null/state"})), 5, "/dev/null/state"),
        (call.with(json!({"ranges": []})), 7, "ranges"),
        (call.with(json!({"ranges": ["10.244.1.0/33"]})), 7, "10.244.1.0/33"),
        (call.with(json!({"ranges": ["10.244.1.0/31"]})), 7, "too small"),
        (call.with(json!({"mtu": 1000})), 7, "mtu"),
        (call.with(json!({"stateDir": "state"})), 7, "stateDir"),
        (ports(json!({"hostPort": 70000, "containerPort": 80})), 7, "portMappings[0].hostPort"),
        (ports(json!({"hostPort": 80, "containerPort": 80, "protocol": "quic"})), 7, "quic"),
    ] {
        let failure = call.run("ADD").unwrap_err();
        assert!(failure.code == code && failure.message.contains(named), "{failure:?}, not {code} with {named}");
    }
    assert_eq!(call.run("FETCH").unwrap_err().code, 4);
    assert_eq!(call.with(json!({"prevResult": {}})).run("CHECK").unwrap_err().code, 3);
    assert_eq!(call.with(json!({"stateDir": "/dev/null/state"})).run("STATUS").unwrap_err().code, 50);
    let raw = |input: &[u8]| {
        let mut plugin = call.start("ADD");
        Call::send(&mut plugin, input);
        Call::finish(plugin)
    };
    for input in [&b""[..], b"{", b"[1]", b"\xff\xfe", &vec![b' '; 5 << 20]] {
        assert_eq!(raw(input).unwrap_err().code, 6);
    }
    assert_eq!(rig.pod_links(), 0);

    let saved_on_windows = format!("\u{feff}{:#}", call.configuration).replace('\n', "\r\n");
    assert_eq!(Call::addresses(&raw(saved_on_windows.as_bytes()).unwrap())[0].to_string(), "10.244.1.2");
    assert_eq!(call.run("ADD").unwrap_err().code, 101);
    assert_eq!(rig.pod_links(), 1);
}

#[test]
fn check_notices_each_kind_of_damage() {
    let rig = Rig::new(&DUAL);
    let damages = [
        (true, "address flush dev eth0 to fd00::/8", "lacks address"),
        (true, "route delete default", "route to 0.0.0.0/0"),
        (true, "link set eth0 mtu 1300", "MTU"),
        (true, "link set eth0 address 02:00:00:00:00:01", "MAC"),
        (true, "link set eth0 down", "down"),
        (true, "link delete eth0", "gone"),
        (false, "route delete ADDRESS", "does not route"),
        (false, "address delete fd00:244:0:1::1/128 dev LINK", "gateway"),
        (false, "link delete IFB", "not limited"),
    ];
    for (number, (in_pod, damage, named)) in damages.into_iter().enumerate() {
        let (pod, call) = rig.sandbox(&format!("pod{number}"));
        let call =
            call.with(json!({"runtimeConfig": {"bandwidth": {"ingressRate": 8_000_000, "egressRate": 4_000_000}}}));
        let result = call.run("ADD").unwrap();
        let check = call.with(json!({"prevResult": result}));
        check.run("CHECK").unwrap();
        let link = result["interfaces"][0]["name"].as_str().unwrap();
        let damage = damage.replace("LINK", link).replace("IFB", &link.replace("nwp", "nwb"));
        if in_pod { &pod } else { &rig.node }.ip(&damage.replace("ADDRESS", &Call::addresses(&result)[0].to_string()));
        let failure = check.run("CHECK").unwrap_err();
        assert!(failure.message.contains(named), "{damage}: {failure:?}");
    }
}

#[test]
fn it_chains_with_the_reference_plugins() {
    let rig = Rig::new(&DUAL);
    let (pod, call) = rig.sandbox("pod");
    let call = call.with(json!({"cniVersion": "1.0.0"}));
    let first = call.variable("CNI_IFNAME", "lo").reference("loopback", json!({})).run("ADD").unwrap();
    let ours =
        call.with(json!({"prevResult": merge(first.clone(), json!({"dns": {"domain": "kept"}}))})).run("ADD").unwrap();
    assert_eq!((&ours["interfaces"][0], &ours["ips"][0]), (&first["interfaces"][0], &first["ips"][0]));
    assert_eq!(ours["dns"]["domain"], "kept");

    let tuning = json!({"prevResult": ours, "mac": "02:00:00:00:00:07", "dataDir": rig.lab.path("tuning")});
    let last = call.reference("tuning", tuning).run("ADD").unwrap();
    assert!(pod.ip("link show eth0").contains("02:00:00:00:00:07"));
    call.with(json!({"prevResult": last})).run("CHECK").unwrap();
}

#[test]
fn gc_removes_what_is_not_listed_and_without_a_list_only_the_dead() {
    let rig = Rig::new(&DUAL);
    let [(kept, call), (stale, _)] = ["kept", "stale"].map(|name| rig.add(name));
    rig.sandbox("other").1.with(json!({"name": "another-network"})).run("ADD").unwrap();
    let has_lease = |call: &Call| {
        let check = call.variable("CNI_NETNS", "/run/netns/kept").with(json!({"prevResult": {}}));
        !check.run("CHECK").is_err_and(|failure| failure.code == 3)
    };
    for no_list in [json!({}), json!({"cni.dev/valid-attachments": null, "cni.dev/attachments": null})] {
        let (dead, dead_call) = rig.add("dead");
        dead.delete();
        eventually_eq(|| rig.pod_links(), 3);
        assert!(has_lease(&dead_call));
        assert_eq!(call.with(no_list).run("GC"), Ok(Value::Null));
        assert_eq!((rig.pod_links(), has_lease(&call), has_lease(&dead_call)), (3, true, false));
    }
    call.with(json!({"cni.dev/valid-attachments": [{"containerID": "id-kept", "ifname": "eth0"}]})).run("GC").unwrap();
    assert_eq!([kept, stale].map(|pod| pod.ip("link show").contains("eth0")), [true, false]);
    call.with(json!({"cni.dev/attachments": []})).run("GC").unwrap();
    assert_eq!(rig.pod_links(), 1);
}
