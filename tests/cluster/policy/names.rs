//! Egress to domain names, with CoreDNS as the cluster DNS.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hickory_proto::rr::{RData, Record};
use nix::sys::signal::Signal;
use nodeweir_lab::policy::{audited, cluster_policy, everywhere, pods};
use nodeweir_lab::*;
use nodeweir_model::policy::RECORD_LIMIT;

use super::names_rig::{QUERIES, Rig, SITES, allow_names, at, site};
use super::verdicts;

fn has_rule_for(node: &Node, question: &str) -> bool {
    node.run(&format!("explain {question}")).unwrap().contains(" tier has the name")
}

#[test]
fn an_address_is_open_when_the_answer_arrives_by_any_way() {
    let mut records: String = (0..SITES).map(|number| at(&format!("n{number}.deep.example.com"), 60, number)).collect();
    records += &(at("example.org", 60, 20) + &at("edge.cdn.net", 60, 21) + &at("db.example.com", 60, 22));
    records += "www.example.com. 60 CNAME a.cdn.net.\na.cdn.net. 60 CNAME edge.cdn.net.\n";
    records += "db.default.svc.cluster.local. 60 CNAME db.example.com.\n";
    records.extend((0..250).map(|host| format!("many.example.com. 60 A 198.51.100.{host}\n")));
    records += &at("many.example.com", 60, 23);
    let mut rig = Rig::new(&[], &records);

    let mut sites = 0..20;
    let mut cache = None;
    for role in ["cluster", "cache"] {
        if role == "cache" {
            rig.node.start(Proxy::Nodeweir, &["--network-policy", dns::FLAG]);
            cache = Some(dns::start_cache(&rig.node, rig.dns[0]));
        }
        for (protocol, server) in [Udp, Tcp].into_iter().flat_map(|protocol| rig.dns.map(|server| (protocol, server))) {
            eventually_eq(|| rig.client.who(protocol, server), role);
            let flow = rig.client.flow(protocol, server);
            let number = sites.next().unwrap();
            for to in Family::ALL.map(|family| site(family, number)) {
                let name = format!("N{number}.Deep.eXample.COM");
                assert_eq!(flow.look_up(&name, Family::of(to.ip())), Some(vec![to.ip()]));
                rig.first_packet_passes(to);
            }
        }
    }
    // The forwarder goes round a cache that hangs or is gone.
    cache.as_ref().unwrap().signal(Signal::SIGSTOP);
    assert_eq!(rig.client.who(Udp, rig.dns[0]), "cluster");
    drop(cache);
    for (name, number) in [("example.org", 20), ("www.example.com", 21), ("db.default.svc.cluster.local", 22)] {
        assert_eq!(rig.look_up(name, V6), [site(V6, number).ip()]);
        rig.first_packet_passes(site(V6, number));
    }
    assert_eq!(rig.client.flow(Tcp, rig.dns[1]).look_up("many.example.com", V4).unwrap().len(), 251);
    rig.first_packet_passes(site(V4, 23));
    rig.is_closed(site(V4, 19));

    // Other pods' queries do not come to the forwarder, and nor does anything when no rule has names.
    let before = rig.node.metric(QUERIES);
    assert_eq!([Udp, Tcp].map(|protocol| rig.free.who(protocol, rig.dns[0])), ["cluster"; 2]);
    assert_eq!(rig.node.metric(QUERIES), before);
    rig.node.use_fast_tools();
    for nft in ["nft", "/run/lab/a/tools/nft"] {
        assert!(
            rig.node
                .sh(&format!("{nft} --json list ruleset >/dev/null; {nft} list ruleset"))
                .contains("198.51.100.249")
        );
    }
    assert_eq!(rig.node.agent().lines_with("cannot learn"), [""; 0]);
    let lasting = rig.client.flow(Udp, rig.dns[0]);
    assert_eq!(lasting.who(), "cluster");
    rig.cluster.api.delete(&Api::path(&allow_names(&[])));
    eventually("the table is gone", || !rig.node.sh("nft list tables").contains("forwarder"));
    assert_eq!((lasting.who(), rig.node.metric(QUERIES)), ("cluster", before + 1.0));
    // The cache is on the node, and still answers a pod that is denied its node.
    let _cache = dns::start_cache(&rig.node, rig.dns[0]);
    let mut without_names = allow_names(&[]);
    without_names["spec"]["egress"].as_array_mut().unwrap().remove(1);
    rig.cluster.api.apply(&without_names);
    rig.client.becomes_blocked(Tcp, site(V4, 0), (&rig.free, site(V4, 0)));
    eventually_eq(|| [Udp, Tcp].map(|protocol| rig.client.who(protocol, rig.dns[1])), ["cache"; 2]);
    rig.node.agent = None;
    assert!(rig.node.run("cleanup").unwrap().contains("169.254.119.53"));
}

#[test]
fn only_the_clusters_answer_to_the_pod_itself_opens_an_address() {
    let alike = ["example.com", "notexample.com", "a.example.com.evil.net", "www.example.org", "a\\.example.com"];
    let records =
        alike.map(|name| at(name, 60, 1)).concat() + &at("api.example.com", 60, 2) + &at("two.example.com", 60, 3);
    let rig = Rig::new(&[dns::FLAG], &records);
    let Rig { cluster, node, client, .. } = &rig;
    let _cache = dns::start_cache(node, rig.dns[0]);
    eventually_eq(|| client.who(Udp, rig.dns[0]), "cache");
    alike[..4].iter().for_each(|name| assert_eq!(rig.look_up(name, V4), [site(V4, 1).ip()]));
    rig.look_up(alike[4], V4);

    // The pod's accomplice runs a server, which it may reach, and takes port 53 of the node for it.
    let labels = json!({"metadata": {"labels": {"app": "dns"}}});
    cluster.api.apply(&merge(pod_object(node, "kube-system/liar"), labels));
    let mappings =
        json!({"runtimeConfig": {"portMappings": [{"hostPort": 53, "containerPort": 53, "protocol": "udp"}]}});
    let liar = node.attach("liar", |host| {
        node.cni(host).variable("CNI_ARGS", "K8S_POD_NAMESPACE=kube-system;K8S_POD_NAME=liar").with(mappings)
    });
    let _server = dns::start_server(&liar, "bystander", &at("*.example.com", 60, 1));
    eventually_eq(|| client.flow(Udp, liar.at(V4, 53)).look_up("api.example.com", V4), Some(vec![site(V4, 1).ip()]));

    // A forged answer goes to the pod and to the forwarder, and the pod itself sends it as a reply and in a query.
    let mut forged = dns::address_query("api.example.com", V4);
    forged.add_answer(Record::from_rdata(forged.queries[0].name.clone(), 60, RData::from(site(V4, 1).ip())));
    let [query, reply] = [forged.clone(), forged.into_response()].map(|it| it.to_vec().unwrap());
    let forwarder = nodeweir_link::packet_path::forwarder(V4);
    let flood = Flood::of(vec![
        (rig.free.forge_socket(rig.dns[0]), client.at(V4, 4000), reply.clone()),
        (liar.udp(V4), forwarder, reply.clone()),
        (client.udp(V4), rig.dns[0], reply),
        (client.udp(V4), rig.dns[0], query),
    ]);
    drop(flood);
    eventually_eq(|| client.flow(Udp, rig.dns[0]).look_up("api.example.com", V4), Some(vec![site(V4, 2).ip()]));
    rig.first_packet_passes(site(V4, 2));
    rig.is_closed(site(V4, 1));

    // One pod's answer does not serve another.
    let other = cluster.pod(node, "default/other", json!({}));
    assert_eq!(other.flow(Udp, rig.dns[0]).look_up("two.example.com", V4), Some(vec![site(V4, 3).ip()]));
    assert_eq!(other.ask(Tcp, site(V4, 3)).label(), "outside");
    rig.is_closed(site(V4, 3));

    // In a long tier, a refusal that has just happened must not outlast the answer.
    let mut long = allow_names(&["*.example.com"]);
    long["spec"]["egress"][2] = json!({"action": "Pass", "to": [everywhere()]});
    long["spec"]["egress"].as_array_mut().unwrap().extend(vec![json!({"action": "Deny", "to": [pods("none")]}); 8]);
    cluster.api.apply(&cluster_policy(
        "rest",
        "Baseline",
        1,
        json!({"egress": [{"action": "Deny", "to": [everywhere()]}]}),
    ));
    cluster.api.apply(&long);
    let sink = rig.outside.sink(4000);
    let to = SocketAddr::new(site(V6, 3).ip(), 4000);
    eventually("the tier is long", || {
        verdicts(node, &format!("{to} --from default/client")).to_string().contains("after a Pass")
    });
    client.udp(V6).send_to(b"before", to).unwrap();
    rig.look_up("two.example.com", V6);
    client.udp(V6).send_to(b"after", to).unwrap();
    eventually_eq(|| sink.take(), ["after"]);

    // A rule with names does not allow DNS itself, and an audited one opens nothing.
    cluster.api.apply(&audited(merge(allow_names(&["www.example.org"]), json!({"metadata": {"name": "a-trial"}}))));
    eventually("the audit is in force", || has_rule_for(node, "www.example.org --from default/client"));
    rig.look_up("www.example.org", V4);
    rig.is_closed(site(V4, 1));
    let mut without_dns = allow_names(&["*.example.com"]);
    without_dns["spec"]["egress"].as_array_mut().unwrap().remove(0);
    cluster.api.apply(&without_dns);
    eventually_eq(|| [Udp, Tcp].map(|protocol| client.who(protocol, rig.dns[0])), ["nobody"; 2]);
    assert_eq!([client.who(Udp, forwarder), rig.free.who(Udp, rig.dns[0])], ["nobody", "cache"]);
    rig.first_packet_passes(site(V4, 2));
}

#[test]
fn addresses_expire_without_the_agent_and_open_connections_go_on() {
    let flags = ["--network-policy", "--domain-name-grace=2s", "--lock-tables=false"];
    let records = [("short", 1), ("long", 600), ("late", 600), ("hung", 600)].iter().zip(1..);
    let mut rig = Rig::new(
        &flags,
        &records.map(|((name, ttl), number)| at(&format!("{name}.example.com"), *ttl, number)).collect::<String>(),
    );
    let lasting = rig.client.flow(Udp, rig.dns[0]);
    assert!(Family::ALL.iter().all(|&family| lasting.look_up("long.example.com", family).is_some()));
    let asked = Instant::now();
    let flows = Family::ALL.map(|family| {
        rig.look_up("short.example.com", family);
        rig.client.flow(Tcp, site(family, 1))
    });
    let busy = BusyFlow::start(&rig.client, Tcp, site(V4, 1));

    rig.node.agent = None;
    assert_eq!(lasting.look_up("late.example.com", V4), Some(vec![site(V4, 3).ip()]));
    let unsteered = rig.client.flow(Tcp, rig.dns[1]);
    assert_eq!(unsteered.look_up("late.example.com", V4), Some(vec![site(V4, 3).ip()]));
    rig.client.becomes_blocked(Tcp, site(V4, 1), (&rig.free, site(V4, 1)));
    assert!(asked.elapsed() > Duration::from_secs(3), "it has expired within its TTL and the grace");
    rig.is_closed(site(V4, 3));

    let learnt = Traffic::start(&rig.client, Tcp, &Family::ALL.map(|family| site(family, 2)));
    rig.node.start(Proxy::Nodeweir, &flags);
    // An edit gives the rule another set.
    rig.cluster.api.apply(&allow_names(&["*.example.com", "example.net"]));
    eventually("the edit is in force", || has_rule_for(&rig.node, "example.net"));
    learnt.finish_unharmed();
    busy.advance();
    assert_eq!(
        (flows.each_ref().map(|flow| flow.ask().label()), busy.outcomes()),
        (["outside"; 2].map(String::from), vec!["outside".into()])
    );
    rig.is_closed(site(V6, 1));
    assert_eq!(unsteered.look_up("late.example.com", V4), None, "its answer would have taught nothing");
    lasting.look_up("late.example.com", V4).unwrap();
    rig.first_packet_passes(site(V4, 3));

    let text = rig.node.run("explain long.example.com:8080 --from default/client").unwrap();
    let seconds: u32 = text.split("expires in ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(text.contains(&site(V6, 2).to_string()) && (400..=602).contains(&seconds), "{text}");
    let reason = verdicts(&rig.node, &format!("{} --from default/client", site(V4, 2)))[0]["reason"].take();
    let expected = "rule 2 (\"names\") of ClusterNetworkPolicy names in the Admin tier, for the name long.example.com";
    assert!(reason.as_str().unwrap().starts_with(expected), "{reason}");

    rig.node.sh("nft flush ruleset; ip address delete 169.254.119.53/32 dev lo");
    eventually("the forwarder is repaired", || {
        lasting.look_up("short.example.com", V4).is_some() && rig.client.ask(Tcp, site(V4, 1)).label() == "outside"
    });
    rig.node.agent().signal(Signal::SIGSTOP);
    eventually("DNS goes round a hung agent", || lasting.look_up("short.example.com", V4).is_some());
    rig.node.agent().signal(Signal::SIGCONT);
    eventually("the forwarder is back", || {
        lasting.look_up("hung.example.com", V4).is_some() && rig.client.ask(Tcp, site(V4, 4)).label() == "outside"
    });

    // An Admin denial ends even a connection that a name has let in.
    rig.cluster.api.apply(&cluster_policy(
        "stop",
        "Admin",
        0,
        json!({"egress": [{"action": "Deny", "to": [everywhere()]}]}),
    ));
    eventually_eq(|| flows[0].ask(), Outcome::Dropped);
    assert_eq!(rig.free.ask(Tcp, site(V4, 1)).label(), rig.outside.name);
}

#[test]
fn a_pod_at_its_limit_loses_only_its_own_addresses() {
    let mut records = at("first.example.com", 100, 1) + &at("last.example.com", 50, 2);
    records.extend((0..100).map(|host| format!("*.wide.example.com. 600 A 198.51.100.{host}\n")));
    let rig = Rig::new(&[], &records);
    let other = rig.cluster.pod(&rig.node, "default/other", json!({}));
    assert!(
        [&rig.client, &other].iter().all(|pod| pod.flow(Udp, rig.dns[0]).look_up("first.example.com", V4).is_some())
    );
    let flow = rig.client.flow(Tcp, rig.dns[0]);
    (0..RECORD_LIMIT / 100 + 5).for_each(|number| _ = flow.look_up(&format!("{number}.wide.example.com"), V4).unwrap());
    rig.look_up("last.example.com", V4);
    rig.first_packet_passes(site(V4, 2));
    rig.is_closed(site(V4, 1));
    assert_eq!(other.ask(Tcp, site(V4, 1)).label(), "outside");
    let in_kernel = || rig.node.sh("nft list set ip nodeweir-policy learnt-v2").matches("expires").count();
    let [held, evicted] =
        ["addresses", "address_evictions_total"].map(|it| rig.node.metric(&format!("nodeweir_learnt_{it}")) as usize);
    assert_eq!((in_kernel(), held + evicted), (held, RECORD_LIMIT + 503));
    assert!((RECORD_LIMIT - 100..=RECORD_LIMIT + 1).contains(&held), "{held}");

    // Idle connections push out only those of their own pod.
    nodeweir_lab::allow_many_files();
    let kept = other.flow(Tcp, rig.dns[0]);
    let _idle: Vec<_> = (0..400).map(|_| rig.client.flow(Tcp, rig.dns[0])).collect();
    eventually("some are evicted", || {
        rig.node.metric("nodeweir_dns_forwarder_queries_total{outcome=\"evicted\"}") > 0.0
    });
    assert_eq!(kept.who(), "cluster");

    let Rig { client, cluster, .. } = &rig;
    client.call.run("DEL").unwrap();
    cluster.api.delete("/api/v1/namespaces/default/pods/client");
    eventually_eq(in_kernel, 1);
}

#[test]
fn the_example_allows_its_names_on_one_port_behind_a_firewall() {
    let rig = Rig::new(&[], &(at("example.org", 60, 1) + &at("api.example.com", 60, 2) + &at("example.net", 60, 3)));
    rig.cluster.apply_file("deploy/examples/egress-to-names.yaml");
    rig.node.sh("iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT");
    rig.node.sh("iptables -P INPUT DROP");
    eventually("the agent has opened the firewall", || rig.client.who(Udp, rig.dns[0]) == "cluster");
    rig.cluster.namespace("jobs", json!({"egress": "names"}));
    let job = rig.cluster.pod(&rig.node, "jobs/job", json!({}));
    let _server = rig.outside.serve(443);
    job.becomes_blocked(Tcp, site(V4, 0), (&rig.free, site(V4, 0)));
    let resolve = |name| SocketAddr::new(job.flow(Udp, rig.dns[0]).look_up(name, V4).unwrap()[0], 443);
    assert_eq!(["example.org", "api.example.com"].map(|name| job.ask(Tcp, resolve(name)).label()), ["outside"; 2]);
    for to in [resolve("example.net"), site(V4, 1)] {
        job.is_blocked(Tcp, to, (&rig.free, to));
    }
}

#[test]
fn names_work_beside_another_cni_and_select_no_host_network_pod() {
    let cluster = Cluster::with_cluster_policies();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start_agent(&["--network-policy"]);
    let [client, server, site] = ["default/client", "kube-system/dns", "kube-system/site"].map(|name| {
        let pod = node.foreign_pod(name.split_once('/').unwrap().1);
        cluster.api.apply(&merge(pod_object(&node, name), pod_status(&pod)));
        pod
    });
    let daemon = merge(pod_object(&node, "default/dns"), json!({"spec": {"hostNetwork": true}}));
    cluster.api.apply(&merge(daemon, pod_status(&node)));
    let (service, _dns) = dns::start_cluster_dns_with(&cluster, &server, &dns::records("example.org", 60, &site));
    let _server = node.serve(PORT);
    client.resolves_through(&service, "cluster");
    cluster.api.apply(&allow_names(&["example.org"]));
    for family in Family::ALL {
        let to = site.at(family, PORT);
        [to, node.at(family, PORT)].into_iter().for_each(|to| client.becomes_blocked(Tcp, to, (&server, to)));
        assert_eq!(node.ask(Tcp, to).label(), "site");
        client.flow(Udp, service.cluster_ip(family)).look_up("example.org", family).unwrap();
        assert_eq!(client.ask(Tcp, to).label(), "site");
    }
}

#[test]
fn an_open_connection_is_judged_by_the_rules_that_have_its_name() {
    let names = ["early.example.com", "late.example.com", "team.example.com", "kept.example.com"];
    let records: String = names.iter().zip(1..).map(|(name, number)| at(name, 2, number)).collect();
    let rig = Rig::new(&["--domain-name-grace=1s"], &records);
    let accept = |names: &[&str]| json!({"action": "Accept", "to": [{"domainNames": names}]});
    let deny = |number| {
        let networks = Family::ALL.map(|family| ipnet::IpNet::from(site(family, number).ip()));
        json!({"action": "Deny", "to": [{"networks": networks}]})
    };
    let apply = |name, priority, egress: Value| {
        rig.cluster.api.apply(&policy::cluster_policy(name, "Admin", priority, json!({"egress": egress})))
    };
    // A short hash of these two names is the same.
    apply("team-0", 1, json!([accept(&names[..2])]));
    apply("team-6", 2, json!([accept(&names[2..3])]));
    let mut rest = allow_names(&names[3..]);
    rest["spec"]["priority"] = json!(9);
    rig.cluster.api.apply(&rest);
    eventually("the rules are in force", || !has_rule_for(&rig.node, "other.example.com"));
    let open = |number: u8| {
        Family::ALL.map(|family| {
            rig.look_up(names[usize::from(number) - 1], family);
            rig.client.flow(Tcp, site(family, number))
        })
    };
    let flows = [1, 2, 3, 4].map(open);
    rig.client.becomes_blocked(Tcp, site(V6, 4), (&rig.free, site(V6, 4)));
    let labels = |flows: &[Flow; 2]| flows.each_ref().map(|flow| flow.ask().label());
    flows.iter().for_each(|both| assert_eq!(labels(both), ["outside"; 2]));

    apply("team-0", 1, json!([accept(&names[..1]), deny(2), accept(&names[1..2])]));
    eventually_eq(|| labels(&flows[1]), ["dropped"; 2]);
    assert_eq!(labels(&flows[0]), ["outside"; 2]);
    rig.cluster.api.delete("/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies/team-6");
    eventually_eq(|| labels(&flows[2]), ["dropped"; 2]);
    apply("team-0", 1, json!([accept(&names[1..2])]));
    eventually_eq(|| labels(&flows[0]), ["dropped"; 2]);

    // An expired record stays for as long as it has a connection, and no longer.
    let [.., [kept, closed]] = flows;
    closed.0.set_linger(Some(Duration::ZERO)).unwrap();
    drop(closed);
    rig.node.sh(&format!("conntrack -D -f ipv6 -d {}; conntrack -D -d {}; true", site(V6, 4).ip(), site(V4, 2).ip()));
    rig.node.sh(&format!("conntrack -D -f ipv6 -d {}; true", site(V6, 2).ip()));
    eventually("the others go", || {
        rig.cluster.namespace("default", json!({"sync": fastrand::u32(..).to_string()}));
        rig.node.metric("nodeweir_learnt_addresses") == 1.0
    });
    assert_eq!(kept.ask().label(), "outside");
}

#[test]
fn a_pod_may_ask_the_cache_directly_only_if_its_rules_allow_that_or_the_cluster_dns() {
    let rig = Rig::new(&[dns::FLAG], &at("example.org", 600, 1));
    let _cache = dns::start_cache(&rig.node, rig.dns[0]);
    let caches = Family::ALL.map(|family| SocketAddr::new(dns::cache_address(family), 53));
    let answers = |pod: &Pod| caches.map(|cache| [Udp, Tcp].map(|protocol| pod.who(protocol, cache)));
    rig.cluster.namespace("jail", json!({}));
    let jailed = rig.cluster.pod(&rig.node, "jail/jailed", json!({}));
    eventually_eq(|| answers(&jailed), [["cache"; 2]; 2]);
    let allow = |egress: Value| {
        rig.cluster.api.apply(&policy::policy("jail", "out", json!({"policyTypes": ["Egress"], "egress": egress})));
    };

    allow(json!([]));
    eventually_eq(|| answers(&jailed), [["nobody"; 2]; 2]);
    rig.node.sh(&format!(
        "nft 'table inet tally {{ chain cache {{ type filter hook input priority 100; iifname {} th dport 53 counter; }}; }}'",
        rig.node.link_of(&jailed)
    ));
    Flood::start(&jailed, &caches).advance();
    rig.node.sh("nft list ruleset");
    assert_eq!(rig.node.counted("cache"), 0);
    assert_eq!(answers(&rig.free), [["cache"; 2]; 2]);
    let text = rig.node.run(&format!("explain {} --protocol UDP --from jail/jailed", caches[0])).unwrap();
    assert!(text.contains("isolated by NetworkPolicy jail/out"), "{text}");

    allow(json!([{"to": [{"namespaceSelector": {}, "podSelector": policy::app("dns")}]}]));
    eventually_eq(|| answers(&jailed), [["cache"; 2]; 2]);
    allow(json!([{"to": [{"ipBlock": {"cidr": "169.254.20.10/32"}}], "ports": [{"port": 53, "protocol": "UDP"}]}]));
    eventually_eq(|| answers(&jailed), [["cache", "nobody"], ["nobody"; 2]]);

    // A pod with names that may ask only the cache learns from it.
    let mut names = allow_names(&["example.org"]);
    names["spec"]["egress"][0]["to"] = json!([{"networks": ["169.254.20.10/32"]}]);
    rig.cluster.api.apply(&names);
    eventually_eq(|| rig.client.who(Udp, rig.dns[0]), "nobody");
    assert_eq!(rig.client.flow(Udp, caches[0]).look_up("example.org", V4), Some(vec![site(V4, 1).ip()]));
    rig.first_packet_passes(site(V4, 1));
}

#[test]
fn doctor_finds_the_firewall_that_keeps_queries_from_the_forwarder() {
    let rig = Rig::new(&[], &at("example.org", 60, 1));
    rig.node.sh("nft 'add table inet mine
         add chain inet mine input { type filter hook input priority filter; }
         add rule inet mine input meta l4proto { tcp, udp } th dport 28279 drop'");
    let finding = rig.node.finds("firewall", "fault", &["blocks queries to the DNS forwarder"]);
    for command in finding["fix"].as_str().unwrap().split('`').skip(1).step_by(2) {
        rig.node.sh(command);
    }
    rig.node.finds("firewall", "ok", &[]);
    assert_eq!(rig.look_up("example.org", V4), [site(V4, 1).ip()]);
}
