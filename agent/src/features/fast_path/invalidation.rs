//! Ends the flows that a change could send elsewhere, or drop.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nodeweir_kernel::bpf::FlowCache;
use nodeweir_kernel::conntrack::Deletions;
use nodeweir_link::{PathChanges, PathEvents, QdiscChange};
use nodeweir_model::Concern;
use tracing::warn;

use super::links::Links;
use crate::runtime::threads::lock;
use crate::runtime::{Runtime, Worker};

/// Between two rounds of events, since a pod can cause them at will.
const REST: Duration = Duration::from_millis(10);

/// Acts on the kernel's events. It holds the cause instead once it has failed, since it may have lost some.
#[derive(Clone)]
pub struct Invalidator(Arc<Mutex<Result<Listener, String>>>);

struct Listener {
    cache: Arc<FlowCache>,
    links: Worker<Links>,
    paths: PathEvents,
    deletions: Deletions,
}

pub fn start(cache: Arc<FlowCache>, links: Worker<Links>, runtime: &Runtime) -> Result<Invalidator> {
    let listener = Listener { cache: cache.clone(), links, paths: PathEvents::open()?, deletions: Deletions::open()? };
    let sockets = listener.sockets()?;
    let invalidator = Invalidator(Arc::new(Mutex::new(Ok(listener))));
    runtime
        .verdict_changes
        .subscribe(&runtime.scope, move |concerns| cache.end(concerns).unwrap_or_else(|error| warn!("{error}")));
    let follower = invalidator.clone();
    runtime.scope.thread("path-events", move || {
        let Err(error) = follower.follow(&sockets);
        warn!("{error:#}; the fast path now follows a changed route within a second");
        *lock(&follower.0) = Err(format!("{error:#}"));
    })?;
    Ok(invalidator)
}

impl Invalidator {
    /// Returns when every event from before the call has ended its flows. After one failure it always fails.
    pub fn catch_up(&self) -> Result<()> {
        let mut listener = lock(&self.0);
        let outcome = listener.as_mut().map_err(|cause| anyhow!("{cause}"))?.act();
        outcome.inspect_err(|error| *listener = Err(format!("{error:#}")))
    }

    fn follow(&self, sockets: &[OwnedFd]) -> Result<Infallible> {
        let mut sockets = Vec::from_iter(sockets.iter().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)));
        loop {
            self.catch_up()?;
            thread::sleep(REST);
            match poll(&mut sockets, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(anyhow!("cannot wait for events: {error}")),
            }
        }
    }
}

impl Listener {
    /// Copies, on which a thread can wait without the lock.
    fn sockets(&self) -> Result<Vec<OwnedFd>> {
        self.paths.sockets().chain([self.deletions.as_fd()]).map(|socket| Ok(socket.try_clone_to_owned()?)).collect()
    }

    fn act(&mut self) -> Result<()> {
        let PathChanges { mut concerns, qdiscs } = self.paths.take()?;
        concerns.extend(self.deletions.take()?);
        if concerns.contains(&Concern::Everything) {
            concerns = [Concern::Everything].into();
        }
        for change in qdiscs {
            self.links.tell(move |links| match change {
                QdiscChange::Added { link } => links.note_new_qdisc(link),
                QdiscChange::Deleted { link } => links.recheck_attachments(Some(link)),
                QdiscChange::Unknown => links.recheck_attachments(None),
            });
        }
        Ok(self.cache.end(&Vec::from_iter(concerns))?)
    }
}
