//! The client of the agent's socket in the state directory. A request and its answer are one line of JSON each.

use std::io::{self, BufRead, BufReader, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// What the plugin asks.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", tag = "request")]
pub enum Request {
    /// Make the kernel's hostPorts match the database.
    SyncHostPorts,
    /// Put all rules in place for the pod that has just leased these addresses.
    Admit { addresses: Vec<IpAddr> },
    /// Put the NICs of the pod's claims into this sandbox.
    AttachNics(Sandbox),
}

/// What the plugin asks before it chooses addresses. The answer is a list of [`ShownAddress`].
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShownAddressesQuery {
    pub shown_in: Vec<IpNet>,
}

/// An address that the API server shows for a pod that has not finished. Other nodes give it that pod's rights.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ShownAddress {
    pub address: IpAddr,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// A pod's sandbox, as the container runtime reports it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    pub id: String,
    pub namespace: String,
    pub pod_name: String,
    pub pod_uid: String,
    /// `None` for a pod in the node's network, and where the runtime has lost the path.
    pub network: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no agent answers at {path}: {cause}; check that `nodeweir agent` runs with this state directory")]
    Unreachable { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Refused(String),
}

pub fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join("agent.sock")
}

pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &impl Serialize) -> Result<T, Error> {
    ask_streaming(state_dir, request).map(|(answer, _)| answer)
}

/// Also returns the connection, for a request whose answer is followed by more lines.
pub fn ask_streaming<T: DeserializeOwned>(
    state_dir: &Path,
    request: &impl Serialize,
) -> Result<(T, BufReader<UnixStream>), Error> {
    let path = socket_path(state_dir);
    let exchange = || -> io::Result<Result<_, String>> {
        let mut stream = UnixStream::connect(&path)?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        stream.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
        let mut line = String::new();
        let mut rest = BufReader::new(stream);
        rest.read_line(&mut line)?;
        rest.get_ref().set_read_timeout(None)?;
        let outcome: Result<T, String> = serde_json::from_str(&line)?;
        Ok(outcome.map(|answer| (answer, rest)))
    };
    let unreachable = |cause: io::Error| {
        // No agent can create its socket in a read-only directory. A timeout shows that there is one.
        let blames_directory = cause.kind() != io::ErrorKind::WouldBlock && crate::is_read_only(state_dir);
        let cause = if blames_directory { io::Error::other("the state directory is read-only") } else { cause };
        Error::Unreachable { path: path.clone(), cause }
    };
    exchange().map_err(unreachable)?.map_err(Error::Refused)
}
