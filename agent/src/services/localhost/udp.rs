use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::UdpSocket;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::AbortHandle;

use super::{Balancer, Port};
use crate::worker::lock;

/// conntrack's default for an answered flow.
const IDLE: Duration = Duration::from_secs(120);

thread_local! {
    /// Shared, since a buffer for each socket would cost 64 KiB each.
    static DATAGRAM: RefCell<Vec<u8>> = RefCell::new(vec![0; 64 * 1024]);
}

struct Session {
    endpoint: SocketAddr,
    upstream: Arc<UdpSocket>,
    used: Arc<Mutex<Instant>>,
    replies: AbortHandle,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.replies.abort();
    }
}

pub async fn serve(port: &Port, socket: UdpSocket, mut balancer: Balancer) {
    let socket = Arc::new(socket);
    let mut sessions: HashMap<SocketAddr, Session> = HashMap::new();
    let mut expiry = tokio::time::interval(IDLE / 8);
    loop {
        let forward = |client: SocketAddr, datagram: &[u8]| {
            let current = sessions.remove(&client).filter(|session| balancer.serves(session.endpoint));
            let session = current.or_else(|| {
                // Clients such as resolvers use a new port each time, so the idlest session makes way.
                let permit = port.admit().or_else(|| evict(&mut sessions).and_then(|()| port.admit()));
                Session::open(&socket, client, balancer.choose(client.ip())?, permit?).ok()
            });
            let Some(session) = session else { return port.reject() };
            *lock(&session.used) = Instant::now();
            // Sent directly, since tokio does not yet know that a new socket is writable.
            let _ = socket2::SockRef::from(&*session.upstream).send(datagram);
            sessions.insert(client, session);
        };
        tokio::select! {
            () = receive(&socket, forward) => {}
            _ = expiry.tick() => sessions.retain(|_, session| lock(&session.used).elapsed() < IDLE),
        }
    }
}

fn evict(sessions: &mut HashMap<SocketAddr, Session>) -> Option<()> {
    let idlest = *sessions.iter().min_by_key(|(_, session)| *lock(&session.used))?.0;
    sessions.remove(&idlest).map(drop)
}

impl Session {
    fn open(
        listener: &Arc<UdpSocket>,
        client: SocketAddr,
        endpoint: SocketAddr,
        permit: OwnedSemaphorePermit,
    ) -> io::Result<Self> {
        let upstream = Arc::new(crate::net::bind_udp(SocketAddr::new(
            nodeweir_model::Family::of(endpoint.ip()).unspecified(),
            0,
        ))?);
        socket2::SockRef::from(&*upstream).connect(&endpoint.into())?;
        let used = Arc::new(Mutex::new(Instant::now()));
        let (source, listener, touched) = (upstream.clone(), listener.clone(), used.clone());
        let replies = tokio::spawn(async move {
            loop {
                let answer = |_, datagram: &[u8]| {
                    *lock(&touched) = Instant::now();
                    let _ = listener.try_send_to(datagram, client);
                };
                receive(&source, answer).await;
            }
        });
        Ok(Self { endpoint, upstream, used, replies: replies.abort_handle(), _permit: permit })
    }
}

/// Passes on at most one datagram. Errors are lost datagrams, which UDP allows.
async fn receive(socket: &UdpSocket, deliver: impl FnOnce(SocketAddr, &[u8])) {
    // Readiness alone never yields, and a flood would starve the watches.
    tokio::task::consume_budget().await;
    if socket.readable().await.is_ok() {
        DATAGRAM.with_borrow_mut(|buffer| {
            if let Ok((length, from)) = socket.try_recv_from(buffer) {
                deliver(from, &buffer[..length]);
            }
        });
    }
}
