//! A capture of all the lab's wires, and traffic that it can recognise.
//!
//! Every question holds the marker. So does every answer, if the server's name does.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

pub const MARKER: &str = "secret-";

pub struct Wire {
    socket: Socket,
    /// The MAC of a client outside the cluster, whose own wire is in the clear.
    outsider: Vec<u8>,
}

impl Wire {
    pub fn tap(cluster: &Cluster, outsider: &Host) -> Self {
        let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be()).into();
        let socket = cluster.router.enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol))).unwrap();
        // Room for all that passes between two looks.
        setsockopt(&socket, sockopt::RcvBufForce, &(256 << 20)).unwrap();
        socket.set_nonblocking(true).unwrap();
        let mac = run(outsider.command("cat").arg("/sys/class/net/eth0/address"));
        Self { socket, outsider: mac.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect() }
    }

    /// The line that follows the marker, in each frame since the last look.
    pub fn look(&self) -> BTreeSet<String> {
        let mut frame = vec![0; 1 << 17];
        let mut seen = BTreeSet::new();
        while let Ok(length) = (&self.socket).read(&mut frame) {
            if frame[..6] != self.outsider && frame[6..12] != self.outsider {
                let text = String::from_utf8_lossy(&frame[..length]);
                seen.extend(text.split_once(MARKER).and_then(|(_, rest)| rest.lines().next()).map(String::from));
            }
        }
        seen
    }

    #[track_caller]
    pub fn shows_nothing(&self) {
        assert_eq!(self.look(), BTreeSet::new());
    }

    /// Waits until it has shown each of the paths.
    #[track_caller]
    pub fn shows(&self, paths: &[Path]) {
        let mut missing = BTreeSet::from_iter(paths.iter().map(|path| path.name.clone()));
        within(Duration::from_secs(20), || {
            missing = &missing - &self.look();
            if missing.is_empty() { Ok(()) } else { Err(format!("the wire lacks {missing:?}")) }
        });
    }
}

#[derive(Clone)]
pub struct Path {
    pub name: String,
    pub client: Host,
    pub to: SocketAddr,
}

impl Path {
    /// One for each family.
    pub fn both(name: &str, client: &Host, to: impl Fn(Family) -> SocketAddr) -> [Self; 2] {
        Family::ALL.map(|family| Self {
            name: format!("{name} at {}", to(family)),
            client: client.clone(),
            to: to(family),
        })
    }

    fn question(&self) -> String {
        format!("{MARKER}{}\n", self.name)
    }
}

/// A UDP flow on each path, which asks all the time. It leaves an emulated processor time for the agents.
pub struct Chatter {
    background: Background<()>,
    answers: Arc<Vec<(String, AtomicU64)>>,
}

impl Chatter {
    pub fn start(paths: &[Path]) -> Self {
        let open = |path: &Path| -> (UdpSocket, Path) {
            let socket = path.client.udp(Family::of(path.to.ip()));
            socket.set_nonblocking(true).map(|()| (socket, path.clone())).unwrap()
        };
        let streams: Vec<_> = paths.iter().map(open).collect();
        let answers = Arc::new(Vec::from_iter(paths.iter().map(|path| (path.name.clone(), AtomicU64::new(0)))));
        let counts = answers.clone();
        let background = Background::start(move |()| {
            for ((socket, path), (_, count)) in streams.iter().zip(&*counts) {
                // The sender's own node may refuse it.
                let _ = socket.send_to(path.question().as_bytes(), path.to);
                std::thread::sleep(Duration::from_millis(10));
                count.fetch_add(std::iter::from_fn(|| socket.recv(&mut [0; 64]).ok()).count() as u64, Relaxed);
            }
        });
        Self { background, answers }
    }

    /// Waits for new answers on every path.
    #[track_caller]
    pub fn is_answered(&self) {
        self.background.advance(1);
        let before = self.counts();
        let silent = || {
            let unchanged = self.answers.iter().zip(&before).filter(|((_, now), then)| now.load(Relaxed) == **then);
            Vec::from_iter(unchanged.map(|((name, _), _)| name))
        };
        eventually_eq(silent, Vec::<&String>::new());
    }

    /// Ten rounds go without an answer.
    #[track_caller]
    pub fn is_unanswered(&self) {
        self.background.advance(2);
        let before = self.counts();
        self.background.advance(10);
        assert_eq!(self.counts(), before);
    }

    pub fn advance(&self) {
        self.background.advance(10);
    }

    fn counts(&self) -> Vec<u64> {
        self.answers.iter().map(|(_, count)| count.load(Relaxed)).collect()
    }
}

/// A TCP connection on each path.
pub struct Connections(Vec<(Path, Flow)>);

impl Connections {
    pub fn open(paths: &[Path]) -> Self {
        let open = |path: &Path| {
            let flow = within(Duration::from_secs(20), || path.client.try_flow(Tcp, path.to).map_err(|_| &path.name));
            // Long enough for TCP to repeat what a switch has lost.
            flow.0.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            (path.clone(), flow)
        };
        let connections = Self(paths.iter().map(open).collect());
        connections.all_answer(0);
        connections
    }

    /// Each question has `padding` more bytes.
    #[track_caller]
    pub fn all_answer(&self, padding: usize) {
        let is_lost = |(path, Flow(socket)): &&(Path, Flow)| {
            let asked = (&mut &*socket).write_all((" ".repeat(padding) + &path.question()).as_bytes());
            !asked.and_then(|()| BufReader::new(socket).read_line(&mut String::new())).is_ok_and(|length| length > 0)
        };
        assert_eq!(Vec::from_iter(self.0.iter().filter(is_lost).map(|(path, _)| &path.name)), [""; 0], "lost");
    }
}
