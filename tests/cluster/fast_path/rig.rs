//! A node with TCP connections of which the test holds both ends.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nix::sys::signal::Signal;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_lab::*;

use super::node;

/// The client's end, then the server's.
pub type Ends = [TcpStream; 2];

pub struct Rig<'a> {
    pub node: Node,
    pub client: Pod,
    pub service: Service<'a>,
    /// Through the Service in each family, and then masqueraded in each.
    pub targets: [Target; 4],
}

pub struct Target {
    pub to: SocketAddr,
    pub server: Host,
    pub listener: TcpListener,
}

impl<'a> Rig<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let node = node(cluster, "a", &[]);
        let [client, web] = ["client", "web"].map(|name| node.pod(name));
        let outside = cluster.host("outside", Subnet::Far);
        let service = cluster.service("web", json!({}), &[&web]);
        Family::ALL.into_iter().for_each(|family| client.reaches(Tcp, service.cluster_ip(family), &["web"]));
        drop(web.server);
        let [inner, outer] = [&web.host, &outside].map(listen);
        let target = |to, server: &Host, listener: &TcpListener| Target {
            to,
            server: server.clone(),
            listener: listener.try_clone().unwrap(),
        };
        let [a, b] = Family::ALL.map(|family| target(service.cluster_ip(family), &web.host, &inner));
        let [c, d] = Family::ALL.map(|family| target(outside.at(family, PORT), &outside, &outer));
        node.sh("nft 'table inet tally { chain invalid { type filter hook prerouting priority -195; ct state invalid meta l4proto tcp counter; }; }'");
        Self { node, client, service, targets: [a, b, c, d] }
    }

    /// After exchanges that conntrack has not seen.
    pub fn connect(&self, target: &Target) -> Ends {
        let ends = [self.client.flow(Tcp, target.to).0.into(), target.listener.accept().unwrap().0];
        for end in &ends {
            end.set_read_timeout(Some(Duration::from_secs(20))).and_then(|()| end.set_nodelay(true)).unwrap();
        }
        self.get_ahead(&ends);
        ends
    }

    pub fn connect_all(&self) -> [Ends; 4] {
        self.targets.each_ref().map(|target| self.connect(target))
    }

    pub fn get_ahead(&self, ends: &Ends) {
        eventually("the cache carries it", || {
            let before = self.node.counted("forwarded");
            (0..100).for_each(|_| exchange(ends));
            self.node.counted("forwarded") < before + 50
        });
        // A delayed acknowledgement may have caused a catch-up while we counted.
        (0..30).for_each(|_| exchange(ends));
    }

    /// Stops the agent, and leaves conntrack behind on each of the connections.
    pub fn get_ahead_without_agent(&self, connections: &[Ends]) {
        self.node.agent().signal(Signal::SIGSTOP);
        connections.iter().for_each(|ends| self.get_ahead(ends));
        // After a delayed acknowledgement conntrack knows of no data in flight, and need not see the next one.
        for ends in connections {
            eventually("all is acknowledged", || self.entry_of(ends).1 > 86_000);
            self.get_ahead(ends);
        }
    }

    /// The state of the connection from this port, and the seconds for which conntrack will keep it.
    pub fn entry(&self, client: SocketAddr) -> (String, u32) {
        let family = Family::of(client.ip()).name().to_lowercase();
        let line =
            self.node.sh(&format!("conntrack -L -f {family} -p tcp -s {} --sport {}", client.ip(), client.port()));
        let words: Vec<_> = line.split_whitespace().collect();
        (words[3].into(), words[2].parse().unwrap())
    }

    pub fn entry_of(&self, ends: &Ends) -> (String, u32) {
        self.entry(ends[0].local_addr().unwrap())
    }

    /// Whether conntrack has stopped checking the connection's windows.
    pub fn is_liberal(&self, [client, _]: &Ends) -> bool {
        let mut conntrack = self.node.enter(Conntrack::open).unwrap();
        let entry = conntrack.tcp_connection(client.local_addr().unwrap(), client.peer_addr().unwrap());
        entry.unwrap().unwrap().is_liberal
    }

    /// Each goes on, whichever end speaks first, and conntrack has found no segment invalid.
    #[track_caller]
    pub fn all_live(&self, connections: &[Ends]) {
        for ends @ [client, server] in connections {
            pass(server, client);
            exchange(ends);
        }
        assert_eq!(self.node.counted("invalid"), 0);
    }
}

pub fn listen(host: &Host) -> TcpListener {
    when_free(|| host.enter(|| TcpListener::bind((V6.unspecified(), PORT))))
}

#[track_caller]
pub fn pass(mut from: &TcpStream, mut to: &TcpStream) {
    from.write_all(b"x").and_then(|()| to.read_exact(&mut [0])).unwrap();
}

#[track_caller]
pub fn exchange([client, server]: &Ends) {
    pass(client, server);
    pass(server, client);
}

/// Conntrack's `be_liberal`, `timeout_unacknowledged`, and `ignore_invalid_rst` if the kernel has it.
pub fn sysctls(host: &Host) -> Vec<u32> {
    let names = "be_liberal timeout_unacknowledged ignore_invalid_rst";
    let text =
        host.sh(&format!("for name in {names}; do cat /proc/sys/net/netfilter/nf_conntrack_tcp_$name || true; done"));
    text.lines().map(|line| line.parse().unwrap()).collect()
}
