//! The sockets on which agents talk about gateways. A datagram is a list of messages in JSON.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nodeweir_model::egress::tunnel::LIAISON_PORT;
use nodeweir_model::egress::{Message, Outbox};
use socket2::{Domain, Socket, Type};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tracing::debug;

/// With the longest names, this many still fit the receiver's buffer.
const MESSAGES_PER_DATAGRAM: usize = 8;
const LONGEST_DATAGRAM: usize = 8192;
const KNOCK_TIME: Duration = Duration::from_millis(900);

/// Gets the sender and its messages, on the async thread.
pub type Listener = Arc<dyn Fn(IpAddr, Vec<Message>) + Send + Sync>;

pub struct Line {
    pub end: IpAddr,
    /// The pings that have had no answer yet.
    knocks: Vec<Knock>,
    socket: UdpSocket,
    reader: AbortHandle,
}

impl Line {
    pub fn open(end: IpAddr, tasks: &Handle, listener: Listener) -> Result<Self> {
        let address = SocketAddr::new(end, LIAISON_PORT);
        let bind = || {
            let socket = UdpSocket::bind(address)?;
            socket.set_nonblocking(true)?;
            let _entered = tasks.enter();
            io::Result::Ok((tokio::net::UdpSocket::from_std(socket.try_clone()?)?, socket))
        };
        let (receiver, socket) = bind().with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { end, knocks: Vec::new(), socket, reader: tasks.spawn(read(receiver, listener)).abort_handle() })
    }

    /// What is lost is repeated anyway.
    pub fn send(&mut self, Outbox { messages, pings }: Outbox) {
        let mut by_node = BTreeMap::<IpAddr, Vec<Message>>::new();
        for (node, message) in messages {
            by_node.entry(node).or_default().push(message);
        }
        for (node, messages) in by_node {
            for some in messages.chunks(MESSAGES_PER_DATAGRAM) {
                let sent =
                    serde_json::to_vec(some).map(|datagram| self.socket.send_to(&datagram, (node, LIAISON_PORT)));
                if !matches!(sent, Ok(Ok(_))) {
                    debug!(%node, ?sent, "cannot send to another agent");
                }
            }
        }
        self.knocks.extend(pings.into_iter().filter_map(|node| Knock::send(self.end, node).ok()));
    }

    /// The nodes that have answered a ping since the last call.
    pub fn take_echoes(&mut self) -> Vec<IpAddr> {
        let echoes = self.knocks.extract_if(.., |knock| knock.is_answered()).map(|knock| knock.node).collect();
        self.knocks.retain(|knock| knock.sent.elapsed() < KNOCK_TIME);
        echoes
    }
}

/// A ping by TCP, which a firewall can open by its port. The kernel refuses it, with or without an agent.
struct Knock {
    node: IpAddr,
    socket: Socket,
    sent: Instant,
}

impl Knock {
    fn send(own: IpAddr, node: IpAddr) -> io::Result<Self> {
        let to = SocketAddr::new(node, LIAISON_PORT);
        let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
        socket.bind(&SocketAddr::new(own, 0).into())?;
        // It is still in progress.
        let _ = socket.connect(&to.into());
        Ok(Self { node, socket, sent: Instant::now() })
    }

    fn is_answered(&self) -> bool {
        let is_refused = matches!(self.socket.take_error(), Ok(Some(it)) if it.kind() == ErrorKind::ConnectionRefused);
        is_refused || self.socket.peer_addr().is_ok()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

async fn read(socket: tokio::net::UdpSocket, listener: Listener) {
    let mut datagram = vec![0; LONGEST_DATAGRAM];
    loop {
        if let Ok((length, sender)) = socket.recv_from(&mut datagram).await
            && let Ok(messages) = serde_json::from_slice(&datagram[..length])
        {
            listener(sender.ip(), messages);
        }
    }
}

#[test]
fn the_first_format_is_read_whole_and_a_later_kind_is_skipped() {
    let first = r#"[
        {"kind": "question", "address": "192.0.2.7", "isClient": true, "isVolunteer": false,
         "conflict": {"winner": "shop", "pod": "shop/web"}},
        {"kind": "claim", "address": "2001:db8::7", "term": 3, "isNews": true, "standing": "staying",
         "isReady": true, "deputy": 1, "bystander": "10.244.3.0"},
        {"kind": "denial", "address": "192.0.2.7"}]"#;
    let messages: Vec<Message> = serde_json::from_str(first).unwrap();
    assert_eq!(serde_json::json!(messages), serde_json::from_str::<serde_json::Value>(first).unwrap());
    assert_eq!(serde_json::from_str::<Message>(r#"{"kind": "later", "more": 1}"#).unwrap(), Message::Unknown);
}
