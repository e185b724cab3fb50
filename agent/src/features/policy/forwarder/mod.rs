//! The DNS forwarder, through which pods with domain names in their rules ask the cluster's DNS.
//!
//! Each family has a thread of its own, so that a flood of queries cannot hold up the API watches.

pub mod answer;
mod clients;
mod framing;
mod pending_answers;
mod relay;
mod server_connection;
pub mod tags;
mod upstream;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use nodeweir_kernel::dns_forwarder::{HEARTBEAT_PERIOD, heartbeat};
use nodeweir_link::packet_path;
use nodeweir_model::{Family, Protocol};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

pub use self::clients::{ClientPlanner, ServedClient};
pub use self::pending_answers::PendingDnsAnswer;
pub use self::relay::Relay;
use crate::runtime::fair_limit::{FairLimit, Permit};
use crate::runtime::{net, threads};

/// The most UDP queries under way in one family, and also the most TCP connections.
const CAPACITY: usize = 256;
const IDLE: Duration = Duration::from_secs(10);
/// Far more than a question and its options take.
const LONGEST_QUERY: usize = 4096;
/// The kernel doubles this. It and the backlog hold what the table lets one pod send while the forwarder stalls.
const DATAGRAM_BUFFER: usize = 8 << 20;
const BACKLOG: i32 = 4096;
/// For each direction of a connection. The kernel would let those of a pod that does not read grow to megabytes.
const STREAM_BUFFER: usize = 16 << 10;
/// How many datagrams we read before other work gets a turn.
const BATCH: usize = 1024;

/// One family's forwarder, which runs until the agent exits.
#[derive(Clone)]
pub struct Forwarder {
    family: Family,
    /// Not connected, since the refusal of a heartbeat that came before the table would then fail the next.
    heartbeat_socket: Arc<std::net::UdpSocket>,
}

impl Forwarder {
    /// The node must have the forwarder's address.
    pub fn start(family: Family, cache: Option<IpAddr>, relay: Arc<Relay>) -> Result<Self> {
        let address = packet_path::forwarder(family);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let open = || {
            let _inside = runtime.enter();
            let listener = bind(address, Type::STREAM)?;
            listener.set_send_buffer_size(STREAM_BUFFER)?;
            listener.set_recv_buffer_size(STREAM_BUFFER)?;
            listener.listen(BACKLOG)?;
            let heartbeat_socket = std::net::UdpSocket::bind((address.ip(), 0))?;
            let datagrams = UdpSocket::from_std(bind(address, Type::DGRAM)?.into())?;
            // Only the host's own root may exceed `rmem_max`.
            setsockopt(&datagrams, sockopt::RcvBufForce, &DATAGRAM_BUFFER)
                .or_else(|_| setsockopt(&datagrams, sockopt::RcvBuf, &DATAGRAM_BUFFER))?;
            // Replies that wait for one pod's link count against this buffer, and must leave room for the others'.
            setsockopt(&datagrams, sockopt::SndBufForce, &DATAGRAM_BUFFER)
                .or_else(|_| setsockopt(&datagrams, sockopt::SndBuf, &DATAGRAM_BUFFER))?;
            io::Result::Ok((datagrams, TcpListener::from_std(listener.into())?, Arc::new(heartbeat_socket)))
        };
        let (datagrams, listener, heartbeat_socket) =
            open().with_context(|| format!("cannot listen for DNS queries on {address}"))?;
        let this = Self { family, heartbeat_socket };
        let running = this.clone();
        threads::spawn("dns-forwarder", move || {
            let heartbeats = async {
                loop {
                    relay.set_cache(family, cache.filter(|&cache| is_listening(cache)));
                    let _ = running.send_heartbeat();
                    relay.close_old_connections();
                    sleep(HEARTBEAT_PERIOD).await;
                }
            };
            runtime.block_on(async {
                tokio::join!(biased; heartbeats, serve_udp(datagrams, &relay), serve_tcp(listener, &relay))
            });
        })?;
        Ok(this)
    }

    /// The forwarder sends its own heartbeats, but a new table needs one at once.
    pub fn send_heartbeat(&self) -> io::Result<()> {
        self.heartbeat_socket.send_to(&[], heartbeat(self.family)).map(drop)
    }
}

/// The table looks for a transparent socket, which no process without privileges can put in our place.
fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_ip_transparent_v4(true)?;
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into()).map(|()| socket)
}

/// A server on the wildcard address would answer too, but it is not the cache.
fn is_listening(cache: IpAddr) -> bool {
    let sockets = if cache.is_ipv4() { procfs::net::udp() } else { procfs::net::udp6() };
    sockets.is_ok_and(|all| all.iter().any(|socket| socket.local_address == SocketAddr::new(cache, 53)))
}

/// Reads much faster than it can answer, so that a flood is shed here, pod by pod, and not from the shared buffer.
async fn serve_udp(socket: UdpSocket, relay: &Arc<Relay>) {
    let socket = Arc::new(socket);
    let limit = FairLimit::new(CAPACITY);
    let mut buffer = vec![0; LONGEST_QUERY + 1];
    loop {
        let _ = socket.readable().await;
        for _ in 0..BATCH {
            let Ok((length, asker)) = socket.try_recv_from(&mut buffer) else { break };
            if length > LONGEST_QUERY || !relay.serves(asker.ip(), Protocol::Udp) {
                continue;
            }
            // A pod does not push out its own queries, or none of a flood's would last until its reply.
            let Some(permit) = limit.take_from_others(asker.ip()) else {
                relay.evicted.inc();
                continue;
            };
            let work = serve_datagram(socket.clone(), asker, buffer[..length].to_vec(), relay.clone());
            spawn(permit, relay, |_| work);
        }
        tokio::task::yield_now().await;
    }
}

async fn serve_datagram(socket: Arc<UdpSocket>, asker: SocketAddr, query: Vec<u8>, relay: Arc<Relay>) {
    if let Some(reply) = relay.reply(asker.ip(), Protocol::Udp, &query).await {
        let _ = socket.send_to(&reply.message, asker).await;
    }
}

async fn serve_tcp(listener: TcpListener, relay: &Arc<Relay>) {
    let limit = FairLimit::new(CAPACITY);
    loop {
        let (stream, asker) = net::accept(&listener).await;
        let own = relay.clone();
        if relay.serves(asker.ip(), Protocol::Tcp) {
            spawn(limit.take(asker.ip()), relay, async move |permit| {
                _ = serve_stream(stream, asker.ip(), &own, permit).await
            });
        }
    }
}

async fn serve_stream(
    mut stream: TcpStream,
    asker: IpAddr,
    relay: &Relay,
    permit: Arc<Permit<IpAddr>>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let query = timeout(IDLE, framing::read_message(&mut stream, LONGEST_QUERY)).await??;
        permit.touch();
        let Some(reply) = relay.reply(asker, Protocol::Tcp, &query).await else { return Ok(()) };
        timeout(IDLE, framing::write_message(&mut stream, &reply.message)).await??;
        // We can no longer ask with the pod's address, and its next connection goes the usual way.
        if !relay.steers(asker, Protocol::Tcp) {
            return Ok(());
        }
    }
}

/// Does `work` until it ends, or until another client needs the permit.
fn spawn<F: Future<Output = ()> + Send + 'static>(
    permit: Permit<IpAddr>,
    relay: &Relay,
    work: impl FnOnce(Arc<Permit<IpAddr>>) -> F,
) {
    let permit = Arc::new(permit);
    let evicted = relay.evicted.clone();
    let work = work(permit.clone());
    tokio::spawn(async move { permit.hold(work).await.unwrap_or_else(|| _ = evicted.inc()) });
}
