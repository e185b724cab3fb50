//! A way to the API server in plain HTTP, on which a test sees an agent's requests and can hold some back.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use crate::{Api, Cluster, Process, cache, eventually};

const PROXY: &str = "192.168.10.1:8001";
const RELAY: &str = "192.168.10.1:8002";
const MOST_CONNECTIONS: usize = 1000;

#[derive(Default)]
struct Shared {
    /// The first line of each.
    requests: Mutex<Vec<String>>,
    held_text: Mutex<Option<&'static str>>,
    released: Condvar,
}

pub struct ApiRelay {
    shared: Arc<Shared>,
    _proxy: Process,
}

impl ApiRelay {
    /// What only a request for other nodes' pods has.
    pub const REMOTE_PODS: &str = "spec.nodeName%21%3D";

    pub fn start(cluster: &Cluster) -> Self {
        let mut command = cluster.router.command(cache("kind/bin/kubectl"));
        command.args("proxy --address=192.168.10.1 --accept-hosts=.* --kubeconfig".split(' '));
        let proxy = cluster.router.spawn("proxy", command.arg(Api::kubeconfig("nodeweir", Api::URL)));
        eventually("the proxy listens", || TcpStream::connect(PROXY).is_ok());
        let listener = TcpListener::bind(RELAY).unwrap();
        let shared = Arc::<Shared>::default();
        let serving = shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take(MOST_CONNECTIONS) {
                let shared = serving.clone();
                thread::spawn(move || shared.serve(&client));
            }
        });
        Self { shared, _proxy: proxy }
    }

    pub fn kubeconfig(&self) -> PathBuf {
        Api::kubeconfig("nodeweir", &format!("http://{RELAY}"))
    }

    /// Those since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.requests.lock().unwrap())
    }

    /// As [`take_requests`](Self::take_requests), without the watches.
    pub fn take_other_requests(&self) -> Vec<String> {
        self.take_requests().into_iter().filter(|request| !request.contains("watch=true")).collect()
    }

    /// Requests with this text wait from now on.
    pub fn hold(&self, text: &'static str) {
        *self.shared.held_text.lock().unwrap() = Some(text);
    }

    pub fn release(&self) {
        *self.shared.held_text.lock().unwrap() = None;
        self.shared.released.notify_all();
    }
}

impl Shared {
    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let server = TcpStream::connect(PROXY)?;
        thread::scope(|scope| {
            let mut answers = client;
            let from_server = &server;
            scope.spawn(move || io::copy(&mut { from_server }, &mut answers).and(answers.shutdown(Shutdown::Both)));
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = client.read(&mut buffer) {
                let text = String::from_utf8_lossy(&buffer[..length]);
                if let Some(request) = text.lines().next().filter(|line| line.ends_with("HTTP/1.1")) {
                    self.requests.lock().unwrap().push(request.into());
                    let is_held = |held: &mut Option<&str>| held.is_some_and(|text| request.contains(text));
                    drop(self.released.wait_while(self.held_text.lock().unwrap(), is_held));
                }
                if (&server).write_all(&buffer[..length]).is_err() {
                    break;
                }
            }
            server.shutdown(Shutdown::Both)
        })
    }
}
