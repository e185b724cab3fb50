//! The controller against a real API server.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use nix::sys::signal::Signal;
use nodeweir_lab::load_balancer::{LEASES, POOLS, addresses_in, pool};
use nodeweir_lab::*;

fn ips<const N: usize>(texts: [&str; N]) -> Vec<IpAddr> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

fn single<'a>(cluster: &'a Cluster, name: &str, annotations: Value, more: Value) -> Service<'a> {
    let object = json!({"metadata": {"annotations": annotations}, "spec": {"ipFamilyPolicy": "SingleStack"}});
    cluster.balancer(name, merge(object, more), &[])
}

fn is_refused(cluster: &Cluster, service: &Service, text: &str) {
    cluster.api.has_event(("Service", &service.name), "AllocationFailed", text);
    assert_eq!(service.addresses(), ips([]));
}

fn ready(cluster: &Cluster, pool: &str) -> Value {
    cluster.api.get(&format!("{POOLS}/{pool}"))["status"]["conditions"][0].clone()
}

#[test]
fn services_get_what_they_ask_for_or_an_event_that_says_why_not() {
    let cluster = Cluster::start();
    cluster.allow_load_balancers();
    let node = cluster.idle_node("a", Subnet::Near);
    assert_eq!(node.address(V4).to_string(), "192.168.10.10");
    let controller = cluster.controller(&["--metrics-bind-address=127.0.0.1:8080"]);
    let by_metallb = |ip: &str| json!({"status": {"loadBalancer": {"ingress": [{"ip": ip}]}}});
    let early = cluster.balancer("early", json!({}), &[]);
    let adopted = single(&cluster, "adopted", json!({}), by_metallb("192.168.10.9"));
    let untouched = [
        single(&cluster, "outside", json!({}), by_metallb("203.0.113.1")),
        single(&cluster, "class", json!({}), json!({"spec": {"loadBalancerClass": "example.com/other"}})),
        single(
            &cluster,
            "cloud",
            json!({}),
            json!({"status": {"loadBalancer": {"ingress": [{"hostname": "a.example"}]}}}),
        ),
    ];
    let metrics =
        || cluster.router.get("127.0.0.1:8080".parse().unwrap(), "/metrics").map(|it| it.body).unwrap_or_default();
    let mut stages = Stages::default();

    stages.run("with no pool, no Service is touched", || {
        eventually("the controller works", || metrics().contains("nodeweir_controller_leading 1"));
        assert_eq!(early.current()["status"], early.object["status"]);
    });
    stages.run("the first pool", || {
        cluster.pool("main", &["192.168.10.9-192.168.10.13", "fd00:10::1:0/126"], json!({}));
        eventually_eq(|| early.addresses(), ips(["192.168.10.11", "fd00:10::1:0"]));
        eventually_eq(|| adopted.current()["status"]["conditions"][0]["status"].clone(), "True");
        assert_eq!(adopted.addresses(), ips(["192.168.10.9"]));
        let counts = || ["ipv4", "ipv6"].map(|it| cluster.api.get(&format!("{POOLS}/main"))["status"][it].take());
        eventually_eq(counts, [json!({"used": 2, "free": 2}), json!({"used": 1, "free": 3})]);
    });
    stages.run("requests", || {
        cluster.pool("spare", &["192.168.11.0/24"], json!({"autoAssign": false}));
        let requests = [
            (json!({"nodeweir.io/addresses": "192.168.11.7"}), json!({}), "192.168.11.7"),
            (json!({"metallb.io/loadBalancerIPs": " 192.168.11.8,\r\n"}), json!({}), "192.168.11.8"),
            (json!({}), json!({"spec": {"loadBalancerIP": "192.168.11.255"}}), "192.168.11.255"),
            (json!({"metallb.universe.tf/address-pool": "spare"}), json!({}), "192.168.11.1"),
            (json!({}), json!({"spec": {"loadBalancerClass": "nodeweir.io/load-balancer"}}), "192.168.10.12"),
        ];
        for (number, (annotations, more, expected)) in requests.into_iter().enumerate() {
            let service = single(&cluster, &format!("asks-{number}"), annotations, more);
            eventually_eq(|| service.addresses(), ips([expected]));
        }
    });
    stages.run("sharing, and a full pool", || {
        let on_port = |port: u16| json!({"spec": {"ports": [{"name": "tcp", "port": port}]}});
        let one = single(&cluster, "one", json!({"nodeweir.io/share": "key"}), on_port(1));
        let two = single(&cluster, "two", json!({"metallb.io/allow-shared-ip": "key"}), on_port(2));
        [&one, &two].iter().for_each(|it| eventually_eq(|| it.addresses(), ips(["192.168.10.13"])));
        let asks = json!({"nodeweir.io/share": "key", "nodeweir.io/addresses": "192.168.10.13"});
        let clash = single(&cluster, "clash", asks, on_port(2));
        is_refused(&cluster, &clash, "belongs to Service default/two, which has TCP port 2 too");
        clash.delete();
        let late = single(&cluster, "late", json!({}), json!({}));
        is_refused(&cluster, &late, "no IPv4 address is free in AddressPool main");
        one.delete();
        two.patch(json!({"spec": {"type": "NodePort"}}));
        eventually_eq(|| late.addresses(), ips(["192.168.10.13"]));
        eventually_eq(|| two.current()["status"]["conditions"].take(), Value::Null);
    });
    stages.run("what a tenant cannot have", || {
        cluster.pool("private", &["192.168.12.1"], json!({"namespaceSelector": {"matchLabels": {"team": "edge"}}}));
        let refusals = [
            ("nodeweir.io/addresses", "192.168.10.10", "is a Node's address"),
            ("nodeweir.io/addresses", "192.168.10.9", "does not share it under the same key"),
            ("nodeweir.io/addresses", "8.8.8.8", "no AddressPool has 8.8.8.8"),
            ("nodeweir.io/addresses", "192.168.12.1", "AddressPool private does not select its namespace"),
            ("nodeweir.io/addresses", "fd00:10::1:2", "has no IPv6 ClusterIP"),
            ("nodeweir.io/addresses", &"x".repeat(5000), "which is no address"),
            ("nodeweir.io/address-pool", "private", "does not select its namespace"),
            ("nodeweir.io/address-pool", "none", "there is no AddressPool none"),
        ];
        for (number, (key, value, cause)) in refusals.into_iter().enumerate() {
            is_refused(
                &cluster,
                &single(&cluster, &format!("refused-{number}"), json!({key: value}), json!({})),
                cause,
            );
        }
        let holder = || addresses_in(&cluster.api.get("/api/v1/namespaces/default/services/refused-3"));
        cluster.namespace("default", json!({"team": "edge"}));
        eventually_eq(holder, ips(["192.168.12.1"]));
        cluster.namespace("default", json!({}));
        eventually_eq(holder, ips([]));
    });
    stages.run("mistakes cost no address", || {
        let text = pool("text", &["everything"], json!({})).to_string();
        assert!(
            cluster.api.send("POST", POOLS, "application/json", &text).unwrap_err().contains("write each as a CIDR")
        );
        let bad = [
            ("overlap", "192.168.10.0/24", "belongs to AddressPool main"),
            ("pods", "10.244.1.0/28", "is in a Node's pod range"),
            ("services", "10.96.0.0/24", "is in the range of ClusterIPs"),
            ("loopback", "127.0.0.1", "is not an ordinary unicast address"),
            ("backwards", "192.0.2.9-192.0.2.1", "ends before it begins"),
            ("main", "192.168.10.9-192.168.10.300", "is not an IP address"),
        ];
        for (name, range, cause) in bad {
            cluster.pool(name, &[range], json!({}));
            eventually(cause, || ready(&cluster, name)["message"].as_str().is_some_and(|it| it.contains(cause)));
        }
        adopted.patch(json!({"metadata": {"annotations": {"nodeweir.io/addresses": "192.168.10"}}}));
        cluster.api.has_event(("Service", "adopted"), "AllocationFailed", "which is no address");
        assert_eq!(
            [early.addresses(), adopted.addresses()].concat(),
            ips(["192.168.10.11", "fd00:10::1:0", "192.168.10.9"])
        );
        assert_eq!(ready(&cluster, "spare")["status"], "True");
    });
    stages.run("a Service with a strange time, and one whose status is refused", || {
        let entry = json!({"manager": "x", "operation": "Update", "apiVersion": "v1", "time": "9999-12-31T23:59:59Z", "fieldsType": "FieldsV1", "fieldsV1": {"f:spec": {"f:type": {}}}});
        untouched[1].patch(json!({"metadata": {"managedFields": [entry]}}));
        let policy = json!({"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "frozen"}});
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["services/status"]});
        let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "!object.metadata.name.startsWith('frozen')", "message": "it is frozen"}]});
        cluster.api.apply(&merge(policy.clone(), json!({"kind": "ValidatingAdmissionPolicy", "spec": spec})));
        let binding = json!({"policyName": "frozen", "validationActions": ["Deny"]});
        cluster.api.apply(&merge(policy, json!({"kind": "ValidatingAdmissionPolicyBinding", "spec": binding})));
        let probe = Api::path(&cluster.service("frozen-probe", json!({}), &[]).object) + "/status";
        eventually("the policy is in force", || cluster.api.send("PATCH", &probe, "application/merge-patch+json", "{}").is_err());
        let spare = json!({"nodeweir.io/address-pool": "spare"});
        is_refused(&cluster, &single(&cluster, "frozen", spare.clone(), json!({})), "it is frozen");
        let next = single(&cluster, "next", spare, json!({}));
        eventually_eq(|| next.addresses(), ips(["192.168.11.3"]));
    });
    stages.run("metrics, and the Services of others", || {
        let expected = [
            r#"nodeweir_address_pool_ready{pool="main"} 0"#,
            r#"nodeweir_address_pool_addresses{pool="spare",ip_family="IPv4",state="free"} 250"#,
            r#"nodeweir_load_balancer_address{address="192.168.10.9"} 1"#,
            "nodeweir_load_balancer_pending_services 9",
        ];
        expected.iter().for_each(|line| eventually(line, || metrics().lines().any(|it| it == *line)));
        untouched.iter().for_each(|service| assert_eq!(service.current()["status"], service.object["status"]));
        assert_eq!(
            controller.lines_with("WARN"),
            controller.lines_with("WARN cannot write the status of Service default/frozen")
        );
    });
}

/// With a Lease each, both controllers lead.
#[test]
fn two_leaders_that_crash_and_hang_give_no_address_twice_and_change_none() {
    const COUNT: usize = 40;
    let cluster = Cluster::start();
    cluster.allow_load_balancers();
    cluster.api.apply(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": "second", "namespace": "default"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "nodeweir-controller", "namespace": "kube-system"}],
    }));
    cluster.pool("main", &["192.0.2.1-192.0.2.30"], json!({}));
    let lease = |namespace| format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/nodeweir-controller");
    let lead = |namespace| {
        let _ = cluster.api.send("DELETE", &lease(namespace), "", "");
        let controller = cluster.controller(&[&format!("--lease-namespace={namespace}")]);
        controller.logs("this controller leads");
        controller
    };
    let mut seen = BTreeMap::new();
    let mut check = || {
        let all = cluster.api.get("/api/v1/namespaces/default/services")["items"].take();
        let mut given = BTreeSet::new();
        for service in all.as_array().unwrap() {
            for address in addresses_in(service) {
                assert!(given.insert(address), "{address} is given twice");
                assert_eq!(*seen.entry(service["metadata"]["uid"].to_string()).or_insert(address), address);
            }
        }
        given.len()
    };
    let sleeper = lead("default");
    let mut crasher = lead("kube-system");
    let mut services = Vec::new();
    for number in 0..COUNT {
        services.push(single(&cluster, &format!("web-{number}"), json!({}), json!({})));
        match number % 8 {
            1 => sleeper.signal(Signal::SIGSTOP),
            3 => services.remove(0).delete(),
            5 => sleeper.signal(Signal::SIGCONT),
            7 => {
                drop(crasher);
                crasher = lead("kube-system");
            }
            _ => {}
        }
        check();
    }
    eventually_eq(&mut check, 30);
    services.iter().for_each(Service::delete);
    eventually_eq(|| cluster.api.get(LEASES)["items"].take(), json!([]));

    drop(sleeper);
    let standby = cluster.controller(&[]);
    crasher.signal(Signal::SIGTERM);
    assert!(crasher.exit().success());
    standby.logs("this controller leads");
    let last = single(&cluster, "last", json!({}), json!({}));
    eventually_eq(|| last.addresses(), ips(["192.0.2.1"]));
}
