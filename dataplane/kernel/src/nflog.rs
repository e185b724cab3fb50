//! Listens to an nflog group. The numbers are from `nfnetlink_log.h`.

use nodeweir_link::netlink::{Socket, attribute};

use crate::{Error, netfilter};

const CONFIGURE: u16 = netfilter::kind(libc::NFNL_SUBSYS_ULOG, libc::NFULNL_MSG_CONFIG);
/// The kernel's memory for packets that wait to be read: a few thousand of them.
const BACKLOG_BYTES: usize = 2 << 20;

/// The socket gets the first `copied_bytes` of each packet.
pub fn listen(group: u16, copied_bytes: u32) -> Result<Socket, Error> {
    let settings = [
        attribute(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]),
        attribute(
            libc::NFULA_CFG_MODE as u16,
            &[&copied_bytes.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]].concat(),
        ),
        // Each packet has a datagram of its own, so that the socket's losses are a number of packets.
        attribute(libc::NFULA_CFG_QTHRESH as u16, &1_u32.to_be_bytes()),
    ];
    let request = netfilter::request_about(CONFIGURE, group, libc::NLM_F_ACK, &settings.concat());
    let mut socket = netfilter::listener(BACKLOG_BYTES)?;
    socket.ask(&request, |_| ()).map_err(Error::during(format!("listen to nflog group {group}")))?;
    Ok(socket)
}
