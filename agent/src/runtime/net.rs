//! Sockets that the agent listens on.

use std::fs::{self, Permissions};
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use nodeweir_link::packet_path;
use nodeweir_model::Family;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixListener, UnixStream};
use tracing::{info, warn};

use super::backoff::{Backoff, retry};

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    stream_socket(address, Families::OfAddress)
}

/// As in Go, an unspecified address takes both families where it can.
pub fn listen_dual(address: SocketAddr) -> io::Result<TcpListener> {
    let both = address.ip().is_unspecified() && packet_path::has_family(Family::V6);
    if both { stream_socket((Ipv6Addr::UNSPECIFIED, address.port()).into(), Families::Both) } else { listen(address) }
}

#[derive(PartialEq, Eq)]
enum Families {
    OfAddress,
    Both,
}

fn stream_socket(address: SocketAddr, families: Families) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(families == Families::OfAddress)?;
    }
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

pub fn bind_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = std::net::UdpSocket::bind(address)?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket)
}

/// Retries until the port is free. `failed` is told of each failure.
pub async fn bind_when_free<T>(
    purpose: &str,
    address: SocketAddr,
    bind: fn(SocketAddr) -> io::Result<T>,
    failed: impl Fn(),
) -> T {
    let mut has_failed = false;
    let attempt = || std::future::ready(bind(address).inspect_err(|_| failed()));
    let report = |problem: &str| {
        has_failed = true;
        warn!(%address, "cannot listen for {purpose}: {problem}; will retry");
    };
    let socket = retry(Backoff::up_to(Duration::from_secs(2)), attempt, report).await;
    if has_failed {
        info!(%address, "now listening for {purpose}");
    }
    socket
}

pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(client) => return client,
            // Out of descriptors or memory: an immediate retry would spin.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Whether a process listens at `path`, even one that is stopped.
pub fn is_served(path: &Path) -> bool {
    let connect = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?.connect(&SockAddr::unix(path)?);
    connect().err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Takes the place of any earlier socket at `path`. Only its owner may connect.
pub fn listen_unix(path: &Path) -> anyhow::Result<UnixListener> {
    let listen = || {
        if let Some(folder) = path.parent() {
            nodeweir_cni::create_private_dir(folder)?;
        }
        fs::remove_file(path)
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    };
    listen().with_context(|| format!("cannot listen on {}", path.display()))
}

/// Gives each client a task of its own.
pub async fn serve_unix<F>(listener: UnixListener, serve_client: impl Fn(UnixStream) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(serve_client(stream))),
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
