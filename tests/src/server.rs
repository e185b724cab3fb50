//! A server that answers with its name and the address that it sees.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::thread;

use socket2::{Domain, Socket, Type};

use crate::{Family, Host, Protocol, sctp};

pub const PORT: u16 = 8080;

/// Stops when dropped.
pub struct Server(Vec<Socket>);

impl Host {
    /// Serves TCP, UDP and SCTP on every address.
    pub fn serve(&self, port: u16) -> Server {
        let mut server = Server(Vec::new());
        let answer: Arc<dyn Fn(IpAddr) -> String + Send + Sync> = {
            let name = self.name.clone();
            Arc::new(move |client| format!("{name} {}\n", client.to_canonical()))
        };
        let mut start = |socket: Socket, serve: fn(Socket, u16, Answerer) -> io::Result<()>| {
            server.0.push(socket.try_clone().unwrap());
            let answer = answer.clone();
            thread::spawn(move || serve(socket, port, answer));
        };
        self.enter(|| {
            start(bound(Type::STREAM, Protocol::Tcp, port).unwrap(), streams);
            start(bound(Type::DGRAM, Protocol::Udp, port).unwrap(), datagrams);
            match bound(Type::STREAM, Protocol::Sctp, port) {
                Ok(socket) => start(socket, streams),
                Err(_) => Family::ALL.into_iter().for_each(|family| start(sctp::socket(family), sctp::serve)),
            }
        });
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for socket in &self.0 {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

pub(crate) type Answerer = Arc<dyn Fn(IpAddr) -> String + Send + Sync>;

fn bound(kind: Type, protocol: Protocol, port: u16) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV6, kind, Some(i32::from(protocol.number()).into()))?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    if kind == Type::STREAM {
        socket.listen(4096)?;
    }
    Ok(socket)
}

/// Answers each line, and an unfinished one at the end of the stream.
fn streams(listener: Socket, _: u16, answer: Answerer) -> io::Result<()> {
    loop {
        let (stream, client) = listener.accept()?;
        let answer = answer(client.as_socket().unwrap().ip());
        thread::spawn(move || {
            BufReader::new(&stream)
                .split(b'\n')
                .try_for_each(|line| line.and_then(|_| (&stream).write_all(answer.as_bytes())))
        });
    }
}

/// Pads the answer to the size of the question.
fn datagrams(socket: Socket, _: u16, answer: Answerer) -> io::Result<()> {
    let mut question = vec![0; 1 << 16];
    // After a shutdown there is no sender, which std's sockets cannot express.
    while socket.peek_sender()?.as_socket().is_some() {
        let socket = UdpSocket::from(socket.try_clone()?);
        let (length, client) = socket.recv_from(&mut question)?;
        let _ = socket.send_to(format!("{:length$}", answer(client.ip())).as_bytes(), client);
    }
    Ok(())
}
