//! Which pods and which packets get the address, and what the commands say of it.

use std::net::IpAddr;

use nodeweir_lab::egress::{EGRESS_ADDRESSES, egress_address, near_addresses, on_nodes};
use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

use super::{FLAGS, addresses_of, api_service, are_reset, has_condition, idle_connections, shows, start};

fn in_the_manual() -> Value {
    let page = std::fs::read_to_string(project().join("docs/egress.md")).unwrap();
    let block = page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    serde_saphyr::from_str(&block.replace("192.168.1.", "192.168.10.")).unwrap()
}

fn label(cluster: &Cluster, pod: &str, tier: Value) {
    cluster.api.patch(&format!("/api/v1/namespaces/shop/pods/{pod}"), json!({"metadata": {"labels": {"tier": tier}}}));
}

#[test]
fn selected_pods_leave_with_their_address_and_no_other() {
    let (cluster, partner) = start();
    let [a, gateway] = ["a", "gateway"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    let shop = near_addresses(230);
    let other = cluster.pod(&a, "default/other", json!({}));
    let beside = cluster.pod(&gateway, "default/beside", json!({}));
    cluster.namespace("shop", json!({}));
    let web = cluster.pod(&a, "shop/web", json!({}));
    let local = cluster.pod(&gateway, "shop/local", json!({}));
    let unselected = [(&other, 7001), (&beside, 7002)].map(|(pod, port)| partner.stream_from(pod, port));
    let mut stages = Stages::default();

    stages.run("the manual's example, which lacks IPv6 and ends the connections from before it", || {
        let stream = partner.stream_from(&web, 7003);
        stream.has_come_from(&addresses_of(&a));
        let old = idle_connections(&web, &partner);
        let to_api_server = web.flow(Tcp, api_service(&cluster));
        cluster.api.apply(&in_the_manual());
        stream.moves(&addresses_of(&a), &shop[..1]);
        are_reset(old);
        assert!(to_api_server.0.take_error().unwrap().is_none());
        partner.sees(&local, &shop[..1]);
        stream.has_come_from(&shop[..1]);
        a.records(json!({"client": "shop/web", "cause": "no-egress-address", "egress": {"name": "shop"}}));
        has_condition(&cluster, "shop", ["Ready", "True", ""]);
    });
    cluster.egress_address("shop", &shop, on_nodes(&["gateway"]));
    shows(&a, &shop, json!({"state": "other-node", "gateway": "gateway"}));
    [&web, &local].into_iter().for_each(|pod| partner.sees(pod, &shop));

    stages.run("a new pod's first packet, before the kubelet has reported it", || {
        for (number, node) in [&a, &gateway, &a].into_iter().enumerate() {
            let pod = cluster.pod_without_status(node, &format!("shop/new-{number}"), json!({}));
            for address in shop {
                let to = partner.at(Family::of(address), PORT);
                assert_eq!(pod.ask(Udp, to), Outcome::from(&partner, address));
            }
            partner.stream_from(&pod, 7010 + number as u16).has_come_from(&shop);
            pod.remove();
        }
    });
    stages.run("traffic inside the cluster, and answers to the outside", || {
        let service = cluster.service("beside", json!({}), &[&beside]);
        let mapping = json!({"portMappings": [{"hostPort": 81, "containerPort": PORT, "protocol": "TCP"}]});
        let mapped = cluster.pod_with(&a, "shop/mapped", json!({}), mapping);
        let _servers = [&a, &gateway].map(|node| node.serve(PORT));
        for family in Family::ALL {
            let own = web.address(family);
            web.is_seen_as(Tcp, beside.at(family, PORT), &beside, own);
            web.is_seen_as(Udp, service.cluster_ip(family), &beside, own);
            web.is_seen_as(Tcp, a.at(family, PORT), &a, own);
            web.is_seen_as(Tcp, gateway.at(family, PORT), &gateway, a.address(family));
            beside.is_seen_as(Tcp, web.at(family, PORT), &web, beside.address(family));
            partner.is_seen_as(Tcp, a.at(family, 81), &mapped, partner.address(family));
        }
        a.sh(&format!(
            "nft 'table inet tally {{
               chain forwarded {{ type filter hook forward priority 0; ct original ip saddr {} counter; }}
             }}'",
            web.address(V4)
        ));
        crate::fast_path::cached_flow(&web, Udp, service.cluster_ip(V4), &beside, &[&a]);
        a.sh("nft delete table inet tally");
        mapped.remove();
    });
    stages.run("a Service whose endpoint is outside", || {
        let service = cluster.service("outside", json!({}), &[]);
        service.set_slice("main", &[json!({"addresses": addresses_of(&partner)})]);
        for (pod, address) in [&web, &local].into_iter().flat_map(|pod| shop.map(|address| (pod, address))) {
            pod.is_seen_as(Tcp, service.cluster_ip(Family::of(address)), &partner, address);
        }
    });
    stages.run("policy judges the pod and its real destination", || {
        let to = json!([{"ipBlock": {"cidr": format!("{}/32", partner.address(V4))}}]);
        let only_ipv4 = policy(
            "shop",
            "partner",
            json!({"podSelector": app("web"), "policyTypes": ["Ingress", "Egress"], "egress": [{"to": to}]}),
        );
        cluster.api.apply(&only_ipv4);
        web.becomes_blocked(Tcp, partner.at(V6, PORT), (&local, partner.at(V6, PORT)));
        partner.stream_from(&web, 7004).has_come_from(&shop[..1]);
        partner.sees(&web, &shop[..1]);
        cluster.api.delete(&Api::path(&only_ipv4));
        partner.sees(&web, &shop);
    });
    stages.run("labels, destinations and the order of two objects", || {
        let gold = near_addresses(231);
        let narrow = json!({
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}},
            "podSelector": {"matchLabels": {"tier": "gold"}},
        });
        let narrow = merge(narrow, on_nodes(&["gateway"]));
        cluster.egress_address("vip", &gold, narrow.clone());
        for (pod, port) in [(&web, 7005), (&local, 7006)] {
            let stream = partner.stream_from(pod, port);
            label(&cluster, &pod.name, "gold".into());
            has_condition(&cluster, "vip", ["Outranked", "True", &format!("shop also selects pod shop/{}", pod.name)]);
            stream.has_come_from(&shop);
            let old = idle_connections(pod, &partner);
            let ranges = json!({"destinations": ["192.168.20.0/24", "fd00:20::/64"]});
            cluster.egress_address("vip", &gold, merge(narrow.clone(), ranges));
            stream.moves(&shop, &gold);
            are_reset(old);
            has_condition(&cluster, "shop", ["Outranked", "True", "EgressAddress vip"]);
            for (tier, earlier, next) in
                [(Value::Null, gold, shop), ("gold".into(), shop, gold), (Value::Null, gold, shop)]
            {
                label(&cluster, &pod.name, tier);
                stream.moves(&earlier, &next);
            }
            cluster.egress_address("vip", &gold, narrow.clone());
        }
        has_condition(&cluster, "shop", ["Outranked", "False", ""]);
        cluster.api.delete(&format!("{EGRESS_ADDRESSES}/vip"));
    });
    stages.run("a pod that has just started, and is then selected", || {
        let gold = near_addresses(233);
        cluster.egress_address("young", &gold, merge(json!({"podSelector": app("gold")}), on_nodes(&["gateway"])));
        let elder = cluster.pod(&a, "young/gold", json!({}));
        partner.sees(&elder, &gold);
        let pod = cluster.pod(&a, "young/young", json!({}));
        let old = idle_connections(&pod, &partner);
        let datagrams = pod.flow(Udp, partner.at(V4, PORT));
        assert_eq!(datagrams.ask(), Outcome::from(&partner, a.address(V4)));
        cluster.api.patch("/api/v1/namespaces/young/pods/young", json!({"metadata": {"labels": {"app": "gold"}}}));
        are_reset(old);
        eventually_eq(|| datagrams.ask(), Outcome::from(&partner, gold[0]));
        [elder, pod].into_iter().for_each(Pod::remove);
        cluster.api.delete(&format!("{EGRESS_ADDRESSES}/young"));
    });
    stages.run("a destination that the object no longer names", || {
        let stream = partner.stream_from(&web, 7014);
        let old = idle_connections(&web, &partner);
        cluster.egress_address(
            "shop",
            &shop,
            merge(json!({"destinations": ["203.0.113.0/24"]}), on_nodes(&["gateway"])),
        );
        stream.moves(&shop, &addresses_of(&a));
        are_reset(old);
        cluster.egress_address("shop", &shop, on_nodes(&["gateway"]));
        stream.moves(&addresses_of(&a), &shop);
    });
    stages.run("ADD waits for the labels that decide", || {
        let late = near_addresses(232);
        cluster.egress_address("late", &late, merge(json!({"podSelector": app("late")}), on_nodes(&["gateway"])));
        shows(&a, &late, json!({"gateway": "gateway"}));
        let named = |host: &Host| a.cni(host).variable("CNI_ARGS", "K8S_POD_NAMESPACE=late;K8S_POD_NAME=late");
        let links = || a.ip("link show").matches("nwp").count();
        let before = links();
        let pod = std::thread::scope(|scope| {
            let adding = scope.spawn(|| a.attach("late", named));
            eventually("ADD has begun", || links() > before);
            assert!(!adding.is_finished());
            cluster.api.apply(&pod_object(&a, "late/late"));
            adding.join().unwrap()
        });
        assert_eq!(pod.ask(Udp, partner.at(V4, PORT)), Outcome::from(&partner, late[0]));
        pod.remove();
        cluster.api.delete(&format!("{EGRESS_ADDRESSES}/late"));
    });
    stages.run("no Service gets the address", || {
        let _controller = cluster.controller(&[]);
        cluster.pool("near", &["192.168.10.230-192.168.10.231", "fd00:10::230-fd00:10::231"], json!({}));
        assert_eq!(cluster.balancer("public", json!({}), &[]).frontends().map(|to| to.ip()), near_addresses(231));
    });
    stages.run("a bad object stops only its own pods", || {
        let refused = egress_address("bad", &[], json!({"addresses": ["192.168.10.300"]}));
        assert!(cluster.api.send("POST", EGRESS_ADDRESSES, "application/json", &refused.to_string()).is_err());
        cluster.egress_address("twin", &shop, json!({}));
        has_condition(&cluster, "twin", ["Ready", "False", "the older EgressAddress shop has"]);
        let twin = cluster.pod(&a, "twin/twin", json!({}));
        let stream = partner.stream_from(&twin, 7007);
        a.finds("egress-addresses", "fault", &["twin"]);
        cluster.egress_address("twin", &addresses_of(&gateway), json!({}));
        has_condition(&cluster, "twin", ["Ready", "False", "main address of Node gateway"]);
        stream.has_come_from(&[]);
        partner.sees(&web, &shop);
        cluster.api.delete(&format!("{EGRESS_ADDRESSES}/twin"));
        stream.moves(&[], &addresses_of(&a));
    });
    stages.run("no other pod gets into the tunnel, or takes the address", || {
        let end: IpAddr = gateway.ranges[0].network();
        let mac = nodeweir_model::egress::tunnel::request_mac(end, shop[0]);
        for (pod, to) in [(&other, end), (&other, gateway.address(V4)), (&beside, end)] {
            pod.ip(&format!(
                "link add own up type vxlan id 28280 dstport 4789 remote {to}
                 neighbour add {} lladdr {mac} dev own
                 route add {0} dev own table 7
                 rule add dport 7008 table 7",
                partner.address(V4)
            ));
            let forged = pod.forge(shop[0]);
            let stream = partner.stream_from(pod, 7008);
            (0..100).for_each(|_| drop(forged.send_to(b"\n", partner.at(V4, 7009))));
            stream.has_come_from(&[if pod.node == "a" { &a } else { &gateway }.address(V6)]);
            drop(stream);
            pod.ip("rule delete dport 7008 table 7\nlink delete own");
            partner.sh("nft flush set inet seen v6");
        }
        assert_eq!(partner.sources(7009), [].into());
        gateway.records(json!({"cause": "stray-egress"}));
    });
    stages.run("the commands and the metrics", || {
        let target = partner.at(V4, PORT);
        let text = a.run(&format!("explain --from shop/web {target}")).unwrap();
        assert!(text.contains("leaves as 192.168.10.230 through Node gateway"), "{text}");
        let json: Value = a.run(&format!("explain --from shop/web {target} --output json")).unwrap().parse().unwrap();
        assert_eq!(json["frontends"][0]["paths"][0]["endpoints"][0]["source"], json!(shop[0]));
        let follower = a.follow_flows("--pod shop/web");
        let _server = partner.serve(7020);
        let flows = Vec::from_iter((0..50).map(|_| web.flow(Tcp, partner.at(V4, 7020))));
        follower.logs("leaves as 192.168.10.230 through Node gateway, under EgressAddress shop");
        let series = |name| format!(r#"nodeweir_egress_{name}{{name="shop",address="192.168.10.230"}}"#);
        // Earlier stages' entries may expire between the two readings.
        eventually("the busiest destination has the new flows, and fewer than all", || {
            let [ports, connections] = ["ports_used", "connections"].map(|name| gateway.metric(&series(name)));
            flows.len() as f64 <= ports && ports < connections
        });
        assert_eq!([a.metric(&series("pods")), a.metric("nodeweir_egress_addresses_unserved")], [1.0, 0.0]);
        assert_eq!(gateway.status()["podWatches"], json!([]));
        gateway.finds("egress-addresses", "ok", &["gateway of 2 of 2"]);
        gateway.sh("nft list ruleset");
    });
    stages.run("without the object, nothing is left", || {
        let streams = [(&web, 7021), (&local, 7022)].map(|(pod, port)| partner.stream_from(pod, port));
        streams.iter().for_each(|stream| stream.has_come_from(&shop));
        let old = idle_connections(&web, &partner);
        cluster.api.delete(&format!("{EGRESS_ADDRESSES}/shop"));
        for (stream, node) in streams.iter().zip([&a, &gateway]) {
            stream.moves(&shop, &addresses_of(node));
            let remains =
                || node.sh("(nft list tables; ip link; ip rule; ip -6 rule) | grep 'nodeweir-eg\\|proto 121' || true");
            eventually_eq(remains, "");
            eventually("the file is gone", || !node.folder("state-dir").join("egress-v1.json").exists());
        }
        are_reset(old);
    });
    stages.run("the other pods have always had their node's address", || {
        unselected.iter().zip([&a, &gateway]).for_each(|(stream, node)| stream.has_come_from(&addresses_of(node)));
    });
}
