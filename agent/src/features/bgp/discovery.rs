//! Finds the router of an unnumbered link by its router advertisement, and lets it find this node in the same way.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use nix::net::if_::if_nametoindex;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::failure::Failure;

const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
/// The kernel fills in the checksums.
const SOLICITATION: [u8; 8] = [133, 0, 0, 0, 0, 0, 0, 0];
/// With a lifetime of zero, so that nobody takes the node for a default router.
const ADVERTISEMENT: [u8; 16] = [134, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// RFC 4861's.
const SOLICITATIONS: usize = 3;
const SOLICITATION_INTERVAL: Duration = Duration::from_secs(4);

/// The first router that answers, without a port.
pub async fn find_router(interface: &str) -> Result<SocketAddr, Failure> {
    let failed = |error| Failure::during(format!("look for a router on {interface:?}"))(error);
    exchange(interface).await.map_err(failed)?.ok_or(Failure::NoAdvertisement)
}

async fn exchange(interface: &str) -> io::Result<Option<SocketAddr>> {
    let link = if_nametoindex(interface)?;
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
    socket.bind_device(Some(interface.as_bytes()))?;
    socket.set_unicast_hops_v6(u8::MAX.into())?;
    socket.set_multicast_hops_v6(u8::MAX.into())?;
    socket.set_nonblocking(true)?;
    // The type for datagrams serves a raw socket too.
    let socket = UdpSocket::from_std(socket.into())?;
    for _ in 0..SOLICITATIONS {
        socket.send_to(&SOLICITATION, SocketAddrV6::new(ALL_ROUTERS, 0, 0, link)).await?;
        if let Ok(router) = timeout(SOLICITATION_INTERVAL, advertiser(&socket)).await {
            let router = router?;
            // Only the router gets it, or the other nodes on a shared link would take this one for theirs.
            socket.send_to(&ADVERTISEMENT, router).await?;
            return Ok(Some(router));
        }
    }
    Ok(None)
}

async fn advertiser(socket: &UdpSocket) -> io::Result<SocketAddr> {
    let mut message = [0; ADVERTISEMENT.len()];
    loop {
        let (length, sender) = socket.recv_from(&mut message).await?;
        // No router forwards a packet with such a source.
        let is_on_link = matches!(sender, SocketAddr::V6(sender) if sender.ip().is_unicast_link_local());
        if is_on_link && length == message.len() && message[..2] == ADVERTISEMENT[..2] {
            return Ok(sender);
        }
    }
}
