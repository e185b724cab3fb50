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
        let admit = |endpoint| Some((endpoint, port.sessions.take_from_others(port.address)?));
        let Some((endpoint, permit)) = balancer.choose(from).and_then(admit) else {
            port.count_rejection();
            reset(&client);
            continue;
        };
        tokio::spawn(async move {
            let evicted = || Err(io::Error::other("another port needed the session"));
            if let Err(error) = permit.hold(relay(&mut client, endpoint)).await.unwrap_or_else(evicted) {
                tracing::debug!(%endpoint, %error, "a localhost connection failed");
                reset(&client);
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
    // The server gets a reset, unless both streams end properly below.
    reset(&server);
    tokio::io::copy_bidirectional(client, &mut server).await?;
    SockRef::from(&server).set_linger(None)
}

/// Makes the close a reset, so that a broken stream is not taken for a complete one.
fn reset(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}
