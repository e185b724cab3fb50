//! Asks the cluster's DNS.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nodeweir_model::{Family, Protocol};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::runtime::net;

/// How long a server has before the next one is asked too.
const HEAD_START: Duration = Duration::from_millis(400);

/// Returns the first reply of any of the `servers`.
pub async fn ask(servers: &[SocketAddr], protocol: Protocol, query: &[u8]) -> io::Result<Vec<u8>> {
    let (asked_id, rest) = query.split_first_chunk::<2>().ok_or(io::ErrorKind::InvalidInput)?;
    // The pod knows its own id, which would help it to forge the reply.
    let query = [&rand::random::<[u8; 2]>(), rest].concat();
    let (mut waiting, mut pending, mut failure) =
        (servers.iter(), FuturesUnordered::new(), io::ErrorKind::NotFound.into());
    loop {
        pending.extend(waiting.next().map(|&server| exchange(server, protocol, &query)));
        match timeout(HEAD_START, pending.next()).await {
            Ok(Some(Ok(reply))) => return Ok([asked_id, &reply[2..]].concat()),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

/// Each query has a socket of its own, and so a port that nobody else knows. The reply starts with the query's id.
async fn exchange(server: SocketAddr, protocol: Protocol, query: &[u8]) -> io::Result<Vec<u8>> {
    let is_reply = |message: &[u8]| message.starts_with(&query[..2]);
    if protocol == Protocol::Tcp {
        let mut stream = TcpStream::connect(server).await?;
        write_message(&mut stream, query).await?;
        let reply = read_message(&mut stream).await?;
        // Closing takes time, which the pod need not wait for.
        tokio::spawn(async move { drop(stream) });
        return if is_reply(&reply) { Ok(reply) } else { Err(io::ErrorKind::InvalidData.into()) };
    }
    let (socket, mut reply) =
        (net::bind_udp((Family::of(server.ip()).unspecified(), 0).into())?, vec![0; u16::MAX.into()]);
    SockRef::from(&socket).connect(&server.into())?;
    // Sent directly, since tokio does not yet know that a new socket is writable.
    SockRef::from(&socket).send(query)?;
    loop {
        // A datagram from elsewhere may have come before the socket was connected.
        let (length, sender) = socket.recv_from(&mut reply).await?;
        if sender == server && is_reply(&reply[..length]) {
            reply.truncate(length);
            return Ok(reply);
        }
    }
}

/// Over TCP, each message follows its length.
pub async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}
