//! Clients, and what they observe.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::wait::stretched;
use crate::{Family, Host, Protocol, eventually_eq, sctp, when_free, within};

const TIMEOUT: Duration = Duration::from_millis(800);

/// Stretched less than a deadline is, since each blocked connection waits all of it.
fn timeout() -> Duration {
    stretched(TIMEOUT).min(Duration::from_secs(2))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Answer {
    pub server: String,
    /// The client's address, as the server saw it.
    pub source: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Answered(Answer),
    Refused,
    /// No answer came, which proves nothing without a control. See [`Host::is_blocked`].
    Dropped,
    Unreachable,
}

impl Outcome {
    pub fn from(server: &Host, source: IpAddr) -> Self {
        Self::Answered(Answer { server: server.name.clone(), source })
    }

    /// The server's name, or else the failure's.
    pub fn label(&self) -> String {
        match self {
            Self::Answered(answer) => answer.server.clone(),
            failure => format!("{failure:?}").to_lowercase(),
        }
    }

    fn of(reply: io::Result<String>) -> Self {
        match reply.as_ref().map(|text| text.lines().next()?.trim().split_once(' ')).map_err(io::Error::kind) {
            Ok(Some((server, source))) => {
                Self::Answered(Answer { server: server.into(), source: source.parse().unwrap() })
            }
            Ok(None) | Err(ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                Self::Refused
            }
            Err(ErrorKind::TimedOut | ErrorKind::WouldBlock | ErrorKind::PermissionDenied) => Self::Dropped,
            Err(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) => Self::Unreachable,
            Err(_) => panic!("unexpected {reply:?}"),
        }
    }
}

/// A rule that stops a packet on the sender's own host fails the call, and may still send a refusal.
pub(crate) fn sent<T>(outcome: io::Result<T>) -> io::Result<()> {
    outcome.map(drop).or_else(|error| if error.kind() == ErrorKind::PermissionDenied { Ok(()) } else { Err(error) })
}

#[track_caller]
fn check_control(protocol: Protocol, blocked: SocketAddr, (client, to): (&Host, SocketAddr)) {
    assert_eq!(Family::of(to.ip()), Family::of(blocked.ip()), "the control is of another family");
    // Long enough for an answer to be late on a busy machine, but no wait for the server to come back.
    within(3 * TIMEOUT, || match client.ask(protocol, to) {
        Outcome::Answered(_) => Ok(()),
        failure => Err(format!("the control, {} to {to} over {protocol:?}, is {}", client.name, failure.label())),
    });
}

/// One TCP connection or UDP flow.
pub struct Flow(pub Socket);

impl Flow {
    pub fn ask(&self) -> Outcome {
        self.ask_with(1)
    }

    /// With a question of `size` bytes.
    pub fn ask_with(&self, size: usize) -> Outcome {
        let exchange = || {
            let mut answer = vec![0; size.max(128)];
            sent((&self.0).write_all((" ".repeat(size - 1) + "\n").as_bytes()))?;
            let length = (&self.0).read(&mut answer)?;
            Ok(String::from_utf8_lossy(&answer[..length]).into())
        };
        Outcome::of(exchange())
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub headers: String,
    pub body: String,
}

impl Reply {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

impl Host {
    fn socket(&self, protocol: Protocol, to: SocketAddr) -> io::Result<Socket> {
        let kind = if protocol == Protocol::Udp { Type::DGRAM } else { Type::STREAM };
        let number = i32::from(protocol.number()).into();
        let socket = self.enter(|| Socket::new(Domain::for_address(to), kind, Some(number)))?;
        socket.set_read_timeout(Some(timeout())).map(|()| socket)
    }

    #[track_caller]
    pub fn flow(&self, protocol: Protocol, to: SocketAddr) -> Flow {
        let socket = self.socket(protocol, to).unwrap();
        socket.connect_timeout(&to.into(), 5 * timeout()).unwrap();
        Flow(socket)
    }

    /// Opens an SCTP association. Each call of the result asks on it. `port` must be one that no other has.
    #[track_caller]
    pub fn associate(&self, port: u16, to: SocketAddr) -> Box<dyn Fn() -> Outcome> {
        if self.socket(Protocol::Sctp, to).is_ok() {
            let flow: Flow = self.flow(Protocol::Sctp, to);
            return Box::new(move || flow.ask());
        }
        let socket: Socket = self.enter(|| sctp::socket(Family::of(to.ip())));
        socket.set_read_timeout(Some(timeout())).unwrap();
        for exchange in [sctp::INIT, sctp::COOKIE] {
            sctp::ask(socket.try_clone().unwrap(), port, to, exchange).unwrap();
        }
        Box::new(move || Outcome::of(sctp::ask(socket.try_clone().unwrap(), port, to, sctp::DATA)))
    }

    /// Ends an emulated association. A real one ends when it is dropped.
    pub fn abort_association(&self, port: u16, to: SocketAddr) {
        sctp::abort(&self.enter(|| sctp::socket(Family::of(to.ip()))), port, to).unwrap();
    }

    pub fn bind_udp(&self, port: u16) -> UdpSocket {
        let socket = when_free(|| self.enter(|| UdpSocket::bind((Family::V4.unspecified(), port))));
        socket.set_read_timeout(Some(timeout())).map(|()| socket).unwrap()
    }

    pub fn try_flow(&self, protocol: Protocol, to: SocketAddr) -> io::Result<Flow> {
        let socket = self.socket(protocol, to)?;
        socket.connect_timeout(&to.into(), timeout()).map(|()| Flow(socket))
    }

    /// Asks once, on a new connection.
    pub fn ask(&self, protocol: Protocol, to: SocketAddr) -> Outcome {
        self.ask_on(protocol, None, to)
    }

    /// As [`ask`](Self::ask). The address and port are free again afterwards.
    pub fn ask_from(&self, protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Outcome {
        self.ask_on(protocol, Some(from), to)
    }

    fn ask_on(&self, protocol: Protocol, from: Option<SocketAddr>, to: SocketAddr) -> Outcome {
        let Ok(socket) = self.socket(protocol, to) else {
            let socket = self.enter(|| sctp::socket(Family::of(to.ip())));
            socket.set_read_timeout(Some(timeout())).unwrap();
            if let Some(from) = from {
                socket.bind(&SocketAddr::new(from.ip(), 0).into()).unwrap();
            }
            let port = from.map(|from| from.port()).filter(|&port| port != 0);
            return Outcome::of(sctp::ask(socket, port.unwrap_or_else(|| fastrand::u16(1024..)), to, sctp::INIT));
        };
        if let Some(from) = from {
            socket.set_linger(Some(Duration::ZERO)).unwrap();
            when_free(|| socket.bind(&from.into()));
        }
        match socket.connect_timeout(&to.into(), timeout()) {
            Ok(()) => Flow(socket).ask(),
            // An ICMP error that comes during the call is kept aside until a retransmission.
            Err(error) => Outcome::of(Err(socket.take_error().unwrap().unwrap_or(error))),
        }
    }

    /// Asks often enough to meet each of a few endpoints, but stops at the first failure.
    pub fn survey(&self, protocol: Protocol, to: SocketAddr) -> BTreeSet<Outcome> {
        let mut outcomes = BTreeSet::new();
        for _ in 0..30 {
            outcomes.insert(self.ask(protocol, to));
            if !matches!(outcomes.last(), Some(Outcome::Answered(_))) {
                break;
            }
        }
        outcomes
    }

    /// Waits until new connections reach exactly these servers, or are `refused`.
    #[track_caller]
    pub fn reaches(&self, protocol: Protocol, to: SocketAddr, expected: &[&str]) {
        assert!(!expected.contains(&"dropped"), "silence needs a control: use `becomes_blocked`");
        let labels = || self.survey(protocol, to).iter().map(Outcome::label).collect::<BTreeSet<_>>();
        let expected: BTreeSet<_> = expected.iter().map(ToString::to_string).collect();
        eventually_eq(|| (protocol, to, labels()), (protocol, to, expected));
    }

    /// A new connection gets no answer, while the `control` does.
    ///
    /// A dead server is silent too. So the control is a client and an address that lead to the same server, on the
    /// same protocol and family: another client, such as the pod's own node, or this one by another way.
    #[track_caller]
    pub fn is_blocked(&self, protocol: Protocol, to: SocketAddr, control: (&Host, SocketAddr)) {
        assert_eq!(self.ask(protocol, to), Outcome::Dropped, "{} to {to} over {protocol:?}", self.name);
        check_control(protocol, to, control);
    }

    /// Waits until [`Self::is_blocked`] holds.
    #[track_caller]
    pub fn becomes_blocked(&self, protocol: Protocol, to: SocketAddr, control: (&Host, SocketAddr)) {
        eventually_eq(|| (protocol, to, self.ask(protocol, to)), (protocol, to, Outcome::Dropped));
        check_control(protocol, to, control);
    }

    /// Waits until `server` answers and sees `source`.
    #[track_caller]
    pub fn is_seen_as(&self, protocol: Protocol, to: SocketAddr, server: &Host, source: IpAddr) {
        eventually_eq(|| (protocol, to, self.ask(protocol, to)), (protocol, to, Outcome::from(server, source)));
    }

    /// An HTTP GET.
    pub fn get(&self, to: SocketAddr, path: &str) -> Option<Reply> {
        let mut stream = self.enter(|| TcpStream::connect_timeout(&to, timeout())).ok()?;
        stream.set_read_timeout(Some(10 * timeout())).ok()?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
        let text = io::read_to_string(stream).ok()?;
        let (head, body) = text.split_once("\r\n\r\n")?;
        Some(Reply { status: head.split(' ').nth(1)?.parse().ok()?, headers: head.to_lowercase(), body: body.into() })
    }
}
