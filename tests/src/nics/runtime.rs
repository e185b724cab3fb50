//! The runtime's side of NRI. As containerd does, it goes on without a plugin that is gone.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prost::Message;

use crate::{Background, Host};

/// The multiplexer's connection on which the runtime calls a plugin.
const PLUGIN: u32 = 1;
/// The one on which a plugin calls the runtime.
const RUNTIME: u32 = 2;

#[derive(Clone, Message)]
struct Sandbox {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    uid: String,
    #[prost(string, tag = "4")]
    namespace: String,
    #[prost(message, optional, tag = "8")]
    linux: Option<Linux>,
}

#[derive(Clone, Message)]
struct Linux {
    #[prost(message, optional, tag = "5")]
    namespace: Option<Namespace>,
}

#[derive(Clone, Message)]
struct Namespace {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    path: String,
}

/// Each call that we make has its sandboxes in this field.
#[derive(Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Sandbox>,
}

#[derive(Message)]
struct Request {
    #[prost(string, tag = "2")]
    method: String,
    #[prost(message, optional, tag = "3")]
    payload: Option<Sandboxes>,
}

#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    status: Option<Status>,
}

#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

impl Sandbox {
    /// With the id and the pod's UID that [`Call`](crate::Call) gives the plugin.
    fn of(host: &Host) -> Self {
        let name = host.name.clone();
        let path = host.path().display().to_string();
        let linux = Some(Linux { namespace: Some(Namespace { kind: "network".into(), path }) });
        Self { id: format!("id-{name}"), uid: format!("uid-{name}"), name, namespace: "default".into(), linux }
    }
}

#[derive(Default)]
struct State {
    plugin: Option<UnixStream>,
    sandboxes: Vec<Sandbox>,
}

impl State {
    /// Returns the plugin's refusal, if there is one.
    fn call(&mut self, method: &str, all: Vec<Sandbox>) -> Option<String> {
        let body = Request { method: method.into(), payload: Some(Sandboxes { all }) }.encode_to_vec();
        let response = exchange(self.plugin.as_mut()?, &body).inspect_err(|_| self.plugin = None).ok()?;
        Response::decode(&*response).unwrap().status.map(|it| it.message).filter(|it| !it.is_empty())
    }
}

fn exchange(plugin: &mut UnixStream, body: &[u8]) -> io::Result<Vec<u8>> {
    let length = body.len() as u32;
    plugin
        .write_all(&[&[PLUGIN, length + 10, length, 1].map(u32::to_be_bytes).concat()[..], &[1, 0], body].concat())?;
    receive(plugin, PLUGIN)
}

fn receive(plugin: &mut UnixStream, wanted: u32) -> io::Result<Vec<u8>> {
    loop {
        let mut header = [[0; 4]; 2];
        plugin.read_exact(header.as_flattened_mut())?;
        let [connection, length] = header.map(u32::from_be_bytes);
        let mut frame = vec![0; length as usize];
        plugin.read_exact(&mut frame)?;
        if connection == wanted {
            return Ok(frame.split_off(10));
        }
    }
}

pub struct Runtime {
    state: Arc<Mutex<State>>,
    _listener: Background<()>,
}

impl Runtime {
    pub fn serve(socket: &Path) -> Self {
        let listener = UnixListener::bind(socket).unwrap();
        let state = Arc::new(Mutex::new(State::default()));
        listener.set_nonblocking(true).unwrap();
        let shared = state.clone();
        let _listener = Background::start(move |()| {
            let Ok((mut plugin, _)) = listener.accept() else { return std::thread::sleep(Duration::from_millis(10)) };
            // A client that does not register, such as `doctor`, is no plugin.
            if receive(&mut plugin, RUNTIME).is_err() {
                return;
            }
            let mut state = shared.lock().unwrap();
            let all = state.sandboxes.clone();
            state.plugin = Some(plugin);
            state.call("Synchronize", all);
        });
        Self { state, _listener }
    }

    /// Fails the test if the plugin refuses the sandbox.
    #[track_caller]
    pub fn run(&self, pod: &Host) {
        self.run_as(pod, &Sandbox::of(pod).uid);
    }

    #[track_caller]
    pub fn run_as(&self, pod: &Host, uid: &str) {
        let sandbox = Sandbox { uid: uid.into(), ..Sandbox::of(pod) };
        let mut state = self.state.lock().unwrap();
        state.sandboxes.push(sandbox.clone());
        assert_eq!(state.call("RunPodSandbox", vec![sandbox]), None);
    }

    pub fn create_container(&self, pod: &Host) -> Result<(), String> {
        let mut state = self.state.lock().unwrap();
        let sandbox = state.sandboxes.iter().filter(|it| it.name == pod.name).cloned().collect();
        state.call("CreateContainer", sandbox).map_or(Ok(()), Err)
    }

    pub fn stop(&self, pod: &Host) {
        let mut state = self.state.lock().unwrap();
        state.sandboxes.retain(|it| it.name != pod.name);
        state.call("StopPodSandbox", vec![Sandbox::of(pod)]);
    }

    /// As containerd 2.3 has the sandboxes that an earlier version started.
    pub fn lose_paths(&self) {
        self.state.lock().unwrap().sandboxes.iter_mut().for_each(|sandbox| sandbox.linux = None);
    }
}
