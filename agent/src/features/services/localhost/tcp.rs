use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::TcpStream;

use super::balancer::Balancer;
use super::port::Port;
use crate::runtime::net;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Open connections outlive the listener, just as DNATed connections outlive their rule.
pub async fn serve(port: &Port, mut balancer: Balancer) {
    let (listener, _open) = port.bind(net::listen).await;
    loop {
        let (mut client, from) = net::accept(&listener).await;
        // From now on, since the agent may be killed at any time. Only `relay` takes it back.
        reset_on_close(&client);
        let admit = |endpoint| Some((endpoint, port.sessions.take_from_others(port.address)?));
        let Some((endpoint, permit)) = balancer.choose(from).and_then(admit) else {
            port.count_rejection();
            continue;
        };
        tokio::spawn(async move {
            let evicted = || Err(io::Error::other("another port needed the session"));
            if let Err(error) = permit.hold(relay(&mut client, endpoint)).await.unwrap_or_else(evicted) {
                tracing::debug!(%endpoint, %error, "a localhost connection failed");
            }
        });
    }
}

async fn relay(client: &mut TcpStream, endpoint: SocketAddr) -> io::Result<()> {
    let mut server = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(endpoint)).await??;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    // An endpoint that vanishes must not hold a session for ever.
    SockRef::from(&server).set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    reset_on_close(&server);
    tokio::io::copy_bidirectional(client, &mut server).await?;
    // Both streams have ended properly, and a reset would discard what is still to be sent.
    SockRef::from(&*client).set_linger(None)?;
    SockRef::from(&server).set_linger(None)
}

/// Makes the close a reset, so that a broken stream is not taken for a complete one.
fn reset_on_close(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}
