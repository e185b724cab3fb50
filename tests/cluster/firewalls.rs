//! Nodes whose firewall drops by default.

use std::collections::BTreeSet;

use nodeweir_lab::*;

const CLUSTER_CIDR: &str = "--cluster-cidr=10.244.0.0/16,fd00:244::/48";

/// A node with a firewall, and each kind of traffic that must pass it.
struct Scene {
    node: Node,
    _far: Node,
    local: Pod,
    remote: Pod,
    outside: Host,
    _server: Server,
    node_port: u16,
    health_port: u16,
    cluster: Cluster,
}

impl Scene {
    fn new(flags: &[&str], firewall: impl FnOnce(&Node)) -> Self {
        let cluster = Cluster::start();
        let mut node = cluster.idle_node("a", Subnet::Near);
        let mut far = cluster.idle_node("far", Subnet::Far);
        firewall(&node);
        node.start(Proxy::Nodeweir, &[&[CLUSTER_CIDR], flags].concat());
        far.start(Proxy::Nodeweir, &[CLUSTER_CIDR]);
        let local = node.pod("local");
        let remote = far.pod("remote");
        let outside = cluster.host("outside", Subnet::Near);
        let node_port =
            cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&remote]).number("/spec/ports/0/nodePort");
        let spec = json!({"spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local"}});
        let health_port = cluster.service("balanced", spec, &[&local]).number("/spec/healthCheckNodePort");
        eventually("the agent knows the health check", || node.run("explain default/balanced").is_ok());
        Self { node, _far: far, local, remote, _server: outside.serve(PORT), outside, node_port, health_port, cluster }
    }

    #[track_caller]
    fn pods_and_node_ports_work(&self) {
        for family in Family::ALL {
            self.local.reaches(Tcp, self.outside.at(family, PORT), &["outside"]);
            self.remote.reaches(Tcp, self.local.at(family, PORT), &["local"]);
            self.outside.reaches(Tcp, self.node.at(family, self.node_port), &["remote"]);
        }
    }

    #[track_caller]
    fn everything_works(&self) {
        self.pods_and_node_ports_work();
        for to in Family::ALL.map(|family| self.node.at(family, self.health_port)) {
            eventually_eq(|| self.outside.get(to, "/").map(|reply| reply.status), Some(200));
        }
        assert_eq!(self.finding()["result"], "ok");
    }

    #[track_caller]
    fn pods_are_cut_off(&self) {
        let to = self.outside.at(V4, PORT);
        eventually("the pod is cut off", || !matches!(self.local.ask(Tcp, to), Outcome::Answered(_)));
        self.node.reaches(Tcp, to, &["outside"]);
    }

    fn finding(&self) -> Value {
        let text = self.node.run("doctor --output json").unwrap_or_else(|text| text);
        let report = serde_json::Deserializer::from_str(&text).into_iter::<Value>().next().unwrap().unwrap();
        report["checks"].as_array().unwrap().iter().find(|it| it["check"] == "firewall").unwrap().clone()
    }

    /// Runs the commands that `doctor` gives, after which it must have nothing more to say.
    #[track_caller]
    fn follow_doctor(&self, expected_rule: &str) {
        let finding = self.finding();
        println!("{finding:#}");
        assert_eq!(finding["result"], "fault");
        assert!(finding["detail"].as_str().unwrap().contains(expected_rule));
        finding["fix"].as_str().unwrap().split('`').skip(1).step_by(2).for_each(|command| drop(self.node.sh(command)));
        assert_eq!(self.finding()["result"], "ok", "{}", self.finding());
        self.everything_works();
    }
}

fn opened_kept_open_and_closed_again(backend: &str) {
    let both = |rules: &str| format!("for tool in iptables-{backend} ip6tables-{backend}; do {rules}; done");
    let firewall = both(
        "$tool -P FORWARD DROP; $tool -N DOCKER; $tool -A DOCKER -p udp --dport 9; $tool -A FORWARD -j DOCKER
         $tool -A DOCKER -p tcp --dport 8081 -j REJECT; $tool -A INPUT -i lo -j ACCEPT; $tool -A INPUT -p 58 -j ACCEPT
         $tool -A INPUT -m state --state ESTABLISHED -j ACCEPT; $tool -A INPUT -j REJECT",
    );
    let saved = |node: &Node| node.sh(&both("$tool-save | grep -v '^#' | sed 's/\\[.*\\]//'"));
    let mut before = String::new();
    let mut scene = Scene::new(&[], |node| {
        node.sh(&firewall);
        before = saved(node);
    });
    scene.everything_works();
    // The firewall still holds for all else: a port that it refuses by name, the node's ports, and others' traffic.
    let _servers = [scene.outside.serve(8081), scene.node.serve(22)];
    scene.local.reaches(Tcp, scene.outside.at(V4, 8081), &["refused"]);
    scene.outside.reaches(Tcp, scene.node.at(V4, 22), &["refused"]);
    let beyond = scene.cluster.host("beyond", Subnet::Far);
    let _server = beyond.serve(PORT);
    scene.outside.ip(&format!("route add {} via {}", beyond.address(V4), scene.node.address(V4)));
    scene.outside.is_blocked(Udp, beyond.at(V4, PORT), (&scene.local, beyond.at(V4, PORT)));

    // iptables reads our rules, and the agent knows them again once iptables has written them.
    let opened = saved(&scene.node);
    let writes = scene.node.metric("nodeweir_firewall_writes_total");
    scene.node.sh(&both("$tool-save >/run/lab/saved; $tool-restore </run/lab/saved"));
    scene.node.start(Proxy::Nodeweir, &[CLUSTER_CIDR]);
    scene.everything_works();
    assert!(writes > 0.0 && scene.node.metric("nodeweir_firewall_writes_total") == 0.0);

    scene.node.sh(&format!("{}; {firewall}", both("$tool -F; $tool -X")));
    let lines = |text: String| text.lines().map(String::from).collect::<BTreeSet<_>>();
    eventually_eq(|| lines(saved(&scene.node)), lines(opened));
    scene.everything_works();
    scene.node.agent = None;
    assert!(scene.node.run("cleanup").unwrap().contains("chain NODEWEIR-PODS"));
    assert_eq!(saved(&scene.node), before);

    // Turning the flag off closes the firewall too, and nftables mode has it off.
    scene.node.start(Proxy::Nodeweir, &[CLUSTER_CIDR]);
    scene.everything_works();
    scene.node.start(Proxy::Nodeweir, &[CLUSTER_CIDR, "--proxy-mode=nftables"]);
    eventually_eq(|| saved(&scene.node), before);
    scene.pods_are_cut_off();
    scene.follow_doctor(&format!("the policy of iptables-{backend} chain FORWARD"));
    scene
        .node
        .sh(&format!("iptables-{backend} -I FORWARD -s 10.244.0.0/16 -m multiport -p tcp --dports 1:9000 -j DROP"));
    scene.pods_are_cut_off();
    scene.follow_doctor(&format!("rule 1 of iptables-{backend} chain FORWARD"));
}

#[test]
fn in_iptables_nft() {
    opened_kept_open_and_closed_again("nft");
}

#[test]
fn in_iptables_legacy() {
    opened_kept_open_and_closed_again("legacy");
}

#[test]
fn pods_reach_the_dns_cache_and_no_other_port_of_its_address() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.sh("for tool in iptables ip6tables; do
               $tool -A INPUT -i lo -j ACCEPT; $tool -A INPUT -p 58 -j ACCEPT
               $tool -A INPUT -m state --state ESTABLISHED -j ACCEPT; $tool -A INPUT -j REJECT
             done");
    node.start(Proxy::Nodeweir, &[dns::FLAG]);
    let [client, server] = ["client", "server"].map(|name| node.pod(name));
    let (service, _server) = dns::start_cluster_dns(&cluster, &server);
    let _cache = dns::start_cache(&node, service.cluster_ip(V4));
    let _sshd = node.serve(22);
    client.resolves_through(&service, "cache");
    for sshd in Family::ALL.map(|family| (dns::cache_address(family), 22).into()) {
        node.reaches(Tcp, sshd, &["a"]);
        client.reaches(Tcp, sshd, &["refused"]);
    }
}

/// Lays Debian's ufw and firewalld over this test's own view of the files.
fn install_firewalls(node: &Node) {
    node.sh(&format!(
        "for folder in usr etc; do
           mkdir /run/lab/$folder /run/lab/$folder.work
           mount -t overlay -o lowerdir={}/$folder:/$folder,upperdir=/run/lab/$folder,workdir=/run/lab/$folder.work none /$folder
         done; mount -t tmpfs none /var/log",
        cache("firewalls").display()
    ));
}

#[test]
fn under_ufw() {
    let mut scene = Scene::new(&[], |node| {
        install_firewalls(node);
        // Its sysctls and modules belong to the machine.
        node.sh("cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
                 sed -i -E 's/^(IPT_SYSCTL|IPT_MODULES)=.*/\\1=/' /etc/default/ufw
                 ufw default reject routed; ufw route deny proto tcp to any port 8081; ufw --force enable");
    });
    scene.everything_works();
    let _server = scene.outside.serve(8081);
    scene.local.is_blocked(Tcp, scene.outside.at(V4, 8081), (&scene.node, scene.outside.at(V4, 8081)));
    scene.node.sh("ufw default deny routed; ufw reload");
    scene.everything_works();

    scene.node.start(Proxy::Nodeweir, &[CLUSTER_CIDR, "--open-firewall=false"]);
    scene.pods_are_cut_off();
    assert!(scene.finding()["fix"].as_str().unwrap().contains("ufw route allow"));
    scene.follow_doctor("the policy of iptables-nft chain FORWARD");
}

#[test]
fn under_firewalld_and_plain_nftables() {
    let mut daemons = Vec::new();
    let scene = Scene::new(&[], |node| {
        install_firewalls(node);
        // The test's bus is to start none of the machine's services.
        node.sh("mkdir /run/dbus; mount --mkdir -t tmpfs none /usr/share/dbus-1/system-services");
        daemons.push(node.spawn("dbus", node.command("dbus-daemon").args(["--system", "--nofork", "--nopidfile"])));
        eventually("the bus is up", || std::path::Path::new("/run/dbus/system_bus_socket").exists());
        daemons.push(node.spawn("firewalld", node.command("firewalld").args(["--nofork", "--nopid"])));
        eventually("firewalld runs", || node.try_sh("firewall-cmd --state").is_ok());
    });
    scene.pods_are_cut_off();
    scene.follow_doctor("in nftables chain inet firewalld filter_FWD_public");

    daemons.clear();
    scene.node.sh("nft delete table inet firewalld; nft -f - <<END
        table inet mine {
          chain forward { type filter hook forward priority 0; policy drop
            ct state vmap { established : accept, invalid : drop }
            ip saddr { 10.1.0.0/16, 10.245.0.0-10.246.0.9 } accept
          }
        }\nEND");
    scene.pods_are_cut_off();
    scene.follow_doctor("the policy of nftables chain inet mine forward");
    // Rules of the operator's own that pass our traffic satisfy doctor too.
    scene.node.sh("nft -f - <<END
        flush chain inet mine forward
        add rule inet mine forward ct state established accept
        add rule inet mine forward ct status dnat accept
        add rule inet mine forward ip saddr { 10.1.0.0/16, 10.244.0.0/16 } accept
        add rule inet mine forward ip6 saddr fd00:244::/48 accept\nEND");
    assert_eq!(scene.finding()["result"], "ok");
    scene.pods_and_node_ports_work();
}
