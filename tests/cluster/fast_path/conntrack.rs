//! Conntrack sees few of a cached connection's packets, and must still know its state.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nodeweir_lab::*;
use socket2::{Domain, SockRef, Socket, Type};

use super::node;

struct Rig {
    node: Node,
    client: Pod,
    listener: TcpListener,
    service: [SocketAddr; 2],
}

impl Rig {
    fn new(cluster: &Cluster) -> Self {
        let node = node(cluster, "a", &[]);
        let (client, web) = (node.pod("client"), node.pod("web"));
        let service = cluster.service("web", json!({}), &[&web]);
        let service = Family::ALL.map(|family| service.cluster_ip(family));
        service.iter().for_each(|&to| drop(super::cached_flow(&client, Tcp, to, &web, &[&node])));
        // The test holds both ends of its connections.
        drop(web.server);
        let listener = when_free(|| web.host.enter(|| TcpListener::bind((V6.unspecified(), PORT))));
        Self { node, client, listener, service }
    }

    /// The client's end and the server's, after exchanges that conntrack has not seen.
    fn connect(&self, to: SocketAddr) -> [TcpStream; 2] {
        let ends = [self.client.flow(Tcp, to).0.into(), self.listener.accept().unwrap().0];
        ends.iter().for_each(|end: &TcpStream| end.set_read_timeout(Some(Duration::from_secs(20))).unwrap());
        eventually("the cache carries it", || {
            let before = self.node.counted("forwarded");
            (0..100).for_each(|_| exchange(&ends));
            self.node.counted("forwarded") < before + 50
        });
        // Keeps both directions in the cache for what the test does next.
        (0..10).for_each(|_| exchange(&ends));
        ends
    }

    /// The state of the connection from this port, and the seconds for which conntrack will keep it.
    fn entry(&self, client: SocketAddr) -> (String, u32) {
        let family = Family::of(client.ip()).name().to_lowercase();
        let line = self.node.sh(&format!("conntrack -L -f {family} -p tcp --sport {}", client.port()));
        let words: Vec<_> = line.split_whitespace().collect();
        (words[3].into(), words[2].parse().unwrap())
    }
}

fn exchange([client, server]: &[TcpStream; 2]) {
    for (mut from, mut to) in [(client, server), (server, client)] {
        from.write_all(b"x").and_then(|()| to.read_exact(&mut [0])).unwrap();
    }
}

#[test]
fn it_sees_each_step_of_a_close() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    for (to, first) in rig.service.into_iter().flat_map(|to| [(to, 0), (to, 1)]) {
        let ends = rig.connect(to);
        let client = ends[0].local_addr().unwrap();
        // With a delayed acknowledgement outstanding, the FIN would be sent twice, and count as both.
        ends.iter().for_each(|end| SockRef::from(end).set_tcp_quickack(true).unwrap());
        ends[first].shutdown(Shutdown::Write).unwrap();
        eventually_eq(|| rig.entry(client).0, "CLOSE_WAIT");
        // The open half goes on, and is cached again.
        let (mut open, mut closed) = (&ends[1 - first], &ends[first]);
        open.set_nodelay(true).unwrap();
        (0..100).for_each(|_| open.write_all(b"x").and_then(|()| closed.read_exact(&mut [0])).unwrap());
        open.shutdown(Shutdown::Write).unwrap();
        eventually_eq(|| rig.entry(client).0, "TIME_WAIT");
    }
}

#[test]
fn it_learns_of_a_reset_and_spares_the_next_connection_on_those_ports() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let reset = |ends: [TcpStream; 2], first: usize| {
        let client = ends[0].local_addr().unwrap();
        ends.iter().for_each(|end| SockRef::from(end).set_linger(Some(Duration::ZERO)).unwrap());
        let [closing, mut other] =
            if first == 0 { ends } else { ends.into_iter().rev().collect::<Vec<_>>().try_into().unwrap() };
        drop(closing);
        assert_eq!(other.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        client
    };
    for (to, first) in rig.service.into_iter().flat_map(|to| [(to, 0), (to, 1)]) {
        let reused = reset(rig.connect(to), first);
        let next = rig.client.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
        when_free(|| next.bind(&reused.into()));
        next.connect(&to.into()).unwrap();
        let next = [next.into(), rig.listener.accept().unwrap().0];
        exchange(&next);

        // Resets are handled in their order, so the first is done by the time that this one is.
        let closed = reset(rig.connect(to), first);
        eventually_eq(|| rig.entry(closed).0, "CLOSE");
        assert!(rig.entry(closed).1 <= 10 && rig.entry(reused).0 == "ESTABLISHED", "{:?}", rig.entry(reused));
    }
}

#[test]
fn it_keeps_a_connection_that_falls_silent() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    for to in rig.service {
        // A first request that is too large for the cache, so that conntrack sees it and not its acknowledgement.
        let (mut asking, mut asked) = (TcpStream::from(rig.client.flow(Tcp, to).0), rig.listener.accept().unwrap().0);
        asking.write_all(&[0; 1000]).and_then(|()| asked.read_exact(&mut [0; 1000])).unwrap();
        let (_, seconds) = rig.entry(asking.local_addr().unwrap());
        assert!(seconds > 86_000, "kept for {seconds} s");

        let ends = rig.connect(to);
        let client = ends[0].local_addr().unwrap();
        let is_kept_for_a_day =
            || matches!(rig.entry(client), (state, seconds) if state == "ESTABLISHED" && seconds > 86_000);
        assert!(is_kept_for_a_day(), "{:?}", rig.entry(client));

        // The receiver's window closes, and opens again.
        let ([mut sender, mut receiver], mut sent) = (ends.each_ref(), 0);
        sender.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
        while let Ok(length) = sender.write(&[0; 1 << 16]) {
            sent += length;
        }
        receiver.read_exact(&mut vec![0; sent]).unwrap();
        eventually("the connection is kept for a day", is_kept_for_a_day);

        eventually_eq(|| rig.node.metric("nodeweir_fast_path_entries"), 0.0);
        // The server speaks first, which works only through the old translation.
        exchange(&[ends[1].try_clone().unwrap(), ends[0].try_clone().unwrap()]);
    }
}

/// By then the sequence numbers are over half their range ahead of the last that conntrack believed.
#[test]
fn a_reset_passes_after_three_gibibytes() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let [mut client, mut server] = rig.connect(rig.service[0]);
    let (address, chunk) = (client.local_addr().unwrap(), Vec::from_iter((0..1 << 20).map(|at| (at % 251) as u8)));
    std::thread::scope(|scope| {
        scope.spawn(|| (0..3 << 10).for_each(|_| server.write_all(&chunk).unwrap()));
        let mut arrived = vec![0; chunk.len()];
        for number in 0..3 << 10 {
            client.read_exact(&mut arrived).unwrap();
            assert!(arrived == chunk, "mebibyte {number} differs");
        }
    });
    SockRef::from(&server).set_linger(Some(Duration::ZERO)).unwrap();
    drop(server);
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    eventually_eq(|| rig.entry(address).0, "CLOSE");
}
