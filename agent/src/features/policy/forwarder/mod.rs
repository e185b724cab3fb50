//! The DNS forwarder, through which pods with domain names in their rules ask the cluster's DNS.
//!
//! Each family has a thread of its own, so that a flood of queries cannot hold up the API watches.

mod answer;
mod relay;
mod upstream;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nodeweir_kernel::dns_forwarder::{HEARTBEAT_PERIOD, heartbeat};
use nodeweir_link::packet_path;
use nodeweir_model::{Family, Protocol};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

pub use self::relay::{Lesson, Relay};
use crate::runtime::fair_limit::{FairLimit, Permit};
use crate::runtime::{net, threads};

/// The most UDP queries under way in one family, and also the most TCP connections.
const CAPACITY: usize = 256;
const IDLE: Duration = Duration::from_secs(10);

/// One family's forwarder, which runs until the agent exits.
#[derive(Clone)]
pub struct Forwarder {
    family: Family,
    /// Not connected, since the refusal of a heartbeat that came before the table would then fail the next.
    heart: Arc<std::net::UdpSocket>,
}

impl Forwarder {
    /// The node must have the forwarder's address.
    pub fn start(family: Family, cache: Option<IpAddr>, relay: Arc<Relay>) -> Result<Self> {
        let (address, runtime) =
            (packet_path::forwarder(family), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let open = || {
            let (_inside, listener) = (runtime.enter(), bind(address, Type::STREAM)?);
            listener.listen(1024)?;
            let heart = std::net::UdpSocket::bind((address.ip(), 0))?;
            let datagrams = UdpSocket::from_std(bind(address, Type::DGRAM)?.into())?;
            io::Result::Ok((datagrams, TcpListener::from_std(listener.into())?, Arc::new(heart)))
        };
        let (datagrams, listener, heart) =
            open().with_context(|| format!("cannot listen for DNS queries on {address}"))?;
        let this = Self { family, heart };
        let running = this.clone();
        threads::spawn("dns-forwarder", move || {
            let pulse = async {
                loop {
                    relay.set_cache(family, cache.filter(|&cache| is_listening(cache)));
                    let _ = running.beat();
                    sleep(HEARTBEAT_PERIOD).await;
                }
            };
            runtime.block_on(async {
                tokio::join!(biased; pulse, serve_udp(datagrams, &relay), serve_tcp(listener, &relay))
            });
        })?;
        Ok(this)
    }

    /// The forwarder sends its own heartbeats, but a new table needs one at once.
    pub fn beat(&self) -> io::Result<()> {
        self.heart.send_to(&[], heartbeat(self.family)).map(drop)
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

async fn serve_udp(socket: UdpSocket, relay: &Arc<Relay>) {
    let (socket, limit, mut buffer) = (Arc::new(socket), FairLimit::new(CAPACITY), vec![0; u16::MAX.into()]);
    loop {
        let received = socket.recv_from(&mut buffer).await;
        let Some((length, asker)) = received.ok().filter(|(_, asker)| relay.serves(asker.ip(), Protocol::Udp)) else {
            continue;
        };
        let (query, socket, own) = (buffer[..length].to_vec(), socket.clone(), relay.clone());
        spawn(limit.take(asker.ip()), relay, async move |_| {
            if let Some(reply) = own.reply(asker.ip(), Protocol::Udp, &query).await {
                let _ = socket.send_to(&reply, asker).await;
            }
        });
        // Otherwise a flood would pile up tasks faster than they can end.
        tokio::task::yield_now().await;
    }
}

async fn serve_tcp(listener: TcpListener, relay: &Arc<Relay>) {
    let limit = FairLimit::new(CAPACITY);
    loop {
        let ((stream, asker), own) = (net::accept(&listener).await, relay.clone());
        if relay.serves(asker.ip(), Protocol::Tcp) {
            spawn(limit.take(asker.ip()), relay, async move |permit| {
                _ = serve_stream(stream, asker.ip(), &own, permit).await
            });
        }
        tokio::task::yield_now().await;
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
        let query = timeout(IDLE, upstream::read_message(&mut stream)).await??;
        permit.touch();
        let Some(reply) = relay.reply(asker, Protocol::Tcp, &query).await else { return Ok(()) };
        timeout(IDLE, upstream::write_message(&mut stream, &reply)).await??;
    }
}

/// Does `work` until it ends, or until another client needs the permit.
fn spawn<F: Future<Output = ()> + Send + 'static>(
    permit: Permit<IpAddr>,
    relay: &Relay,
    work: impl FnOnce(Arc<Permit<IpAddr>>) -> F,
) {
    let (permit, evicted) = (Arc::new(permit), relay.evicted.clone());
    let work = work(permit.clone());
    tokio::spawn(async move { permit.hold(work).await.unwrap_or_else(|| _ = evicted.inc()) });
}
