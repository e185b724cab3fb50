use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nodeweir_model::Family;
use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::task::{AbortHandle, JoinSet};

use super::balancer::Balancer;
use super::port::Port;
use crate::runtime::fair_limit::Permit;
use crate::runtime::net;

/// conntrack's default for an answered flow.
const IDLE: Duration = Duration::from_secs(120);

thread_local! {
    /// One buffer for all sockets, since a buffer per socket would cost 64 KiB each.
    static DATAGRAM: RefCell<Vec<u8>> = RefCell::new(vec![0; 64 * 1024]);
}

/// The task that relays a session's replies owns the session, so the two end together.
struct Session {
    endpoint: SocketAddr,
    upstream: UdpSocket,
    permit: Permit<SocketAddr>,
}

pub async fn serve(port: &Port, mut balancer: Balancer) {
    let (socket, _open) = port.bind(net::bind_udp).await;
    let socket = Arc::new(socket);
    let mut relays = JoinSet::new();
    let mut sessions: HashMap<SocketAddr, (Weak<Session>, AbortHandle)> = HashMap::new();
    loop {
        let client = tokio::select! {
            _ = socket.readable() => None,
            Some(ended) = relays.join_next() => ended.ok(),
        };
        // The client may have opened a new session since this one ended, and that one must stay.
        if let Some(client) = client.filter(|it| sessions.get(it).is_some_and(|(_, relay)| relay.is_finished())) {
            sessions.remove(&client);
        }
        let forward = |client: SocketAddr, datagram: &[u8]| {
            let current = sessions.get(&client).and_then(|(session, _)| session.upgrade());
            let session = current.filter(|session| balancer.serves(session.endpoint)).or_else(|| {
                sessions.remove(&client).inspect(|(_, relay)| relay.abort());
                let session = Arc::new(Session::open(port, balancer.choose(client)?).ok()?);
                let relay = relays.spawn(session.clone().relay_replies(socket.clone(), client));
                sessions.insert(client, (Arc::downgrade(&session), relay));
                Some(session)
            });
            let Some(session) = session else { return port.count_rejection() };
            session.permit.touch();
            // Sent directly, since tokio does not yet know that a new socket is writable.
            let _ = SockRef::from(&session.upstream).send(datagram);
        };
        receive(&socket, forward).await;
    }
}

impl Session {
    /// At the session limit, evicts an idle session, since clients such as resolvers use a new port for each query.
    fn open(port: &Port, endpoint: SocketAddr) -> io::Result<Self> {
        let upstream = net::bind_udp(SocketAddr::new(Family::of(endpoint.ip()).unspecified(), 0))?;
        SockRef::from(&upstream).connect(&endpoint.into())?;
        Ok(Self { endpoint, upstream, permit: port.sessions.take(port.address) })
    }

    /// Relays replies until the session is idle or evicted, and then returns `client`.
    async fn relay_replies(self: Arc<Self>, listener: Arc<UdpSocket>, client: SocketAddr) -> SocketAddr {
        let answer = |_, datagram: &[u8]| {
            self.permit.touch();
            let _ = listener.try_send_to(datagram, client);
        };
        let relay = async {
            while let Some(left) = IDLE.checked_sub(self.permit.last_used().elapsed()) {
                let _ = tokio::time::timeout(left, self.upstream.readable()).await;
                receive(&self.upstream, answer).await;
            }
        };
        self.permit.hold(relay).await;
        client
    }
}

/// Passes on a datagram, if one waits. Errors are lost datagrams, which UDP allows.
async fn receive(socket: &UdpSocket, deliver: impl FnOnce(SocketAddr, &[u8])) {
    // Waiting for readiness never yields to the runtime by itself, so a flood would starve the API watches.
    tokio::task::consume_budget().await;
    DATAGRAM.with_borrow_mut(|buffer| {
        if let Ok((length, from)) = socket.try_recv_from(buffer) {
            deliver(from, &buffer[..length]);
        }
    });
}
