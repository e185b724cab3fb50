//! A session's task: dials the router, moves bytes between the socket and the session, and dials again.

use std::future::pending;
use std::time::{Duration, Instant};

use nodeweir_model::bgp::{NextHops, Notification, Phase, Router, Session};
use socket2::TcpKeepalive;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::assignment::{OnChange, Order, Parting, SharedCondition, Terms};
use super::bfd::{self, BfdOrder};
use super::discovery;
use super::failure::Failure;
use super::path::Path;
use crate::runtime::Backoff;
use crate::runtime::threads::{lock, until};

const CONNECT_TIME: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A session that fails sooner than this goes on with its last pause, and not with the first.
const STEADY: Duration = Duration::from_secs(10);
/// How long the router may take to read a NOTIFICATION.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// We read no more than this in each pause. A full table then takes some seconds, and no flood fills a processor.
const READ_BYTES: usize = 32 << 10;
const READ_PAUSE: Duration = Duration::from_millis(4);
/// It finds a dead router that has asked for no hold time.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

struct Dialer {
    orders: watch::Receiver<Order>,
    address_changes: watch::Receiver<()>,
    bfd_orders: watch::Sender<BfdOrder>,
    /// When the path last worked, before BFD's last failure.
    bfd_failures: watch::Receiver<Option<Instant>>,
    condition: SharedCondition,
    on_change: OnChange,
}

/// Ends after an order to part.
pub async fn run(
    orders: watch::Receiver<Order>,
    address_changes: watch::Receiver<()>,
    condition: SharedCondition,
    on_change: OnChange,
    restart_time: Duration,
) {
    let (bfd_orders, bfd_inbox) = watch::channel(BfdOrder::Rest);
    let (failures, bfd_failures) = watch::channel(None);
    let detection = bfd::run(bfd_inbox, failures, condition.clone());
    let mut dialer = Dialer { orders, address_changes, bfd_orders, bfd_failures, condition, on_change };
    let speech = async move {
        // BGP goes first, since some routers make a neighbour wait whose session BFD has ended.
        let last_order = match dialer.keep_dialling().await {
            Parting::Restart => BfdOrder::Pause(restart_time),
            Parting::Leave(_) => BfdOrder::Rest,
        };
        dialer.bfd_orders.send_replace(last_order);
    };
    tokio::join!(speech, detection);
}

impl Dialer {
    async fn keep_dialling(&mut self) -> Parting {
        let mut backoff = Backoff::between(Duration::from_millis(250), LONGEST_PAUSE);
        loop {
            let terms = match self.orders.borrow_and_update().clone() {
                Order::Speak(terms, _) => terms,
                Order::Part(parting) => return parting,
            };
            let outcome = self.attempt(&terms).await;
            let uptime = self.note_end(outcome.clone().err());
            if uptime.is_some() {
                (self.on_change)();
                backoff.end_problem();
            }
            if outcome.is_ok() || uptime.is_some_and(|uptime| uptime > STEADY) {
                backoff.restart();
            }
            let Err(failure) = outcome else { continue };
            if backoff.is_new(&failure.to_string()) {
                warn!(router = %terms.peer.router, "no BGP session, as {failure}; will retry");
            }
            tokio::select! {
                () = backoff.wait() => {}
                () = superseded(self.orders.clone(), &terms) => {}
            }
        }
    }

    /// `Ok` if the terms or the next hops no longer hold.
    async fn attempt(&mut self, terms: &Terms) -> Result<(), Failure> {
        let (path, stream) = tokio::select! {
            dialled = self.dial(terms) => dialled?,
            () = superseded(self.orders.clone(), terms) => return Ok(()),
        };
        if let Ok(Err(error)) = spawn_blocking(move || path.admit_clients()).await {
            warn!("{error}");
        }
        let mut address_changes = self.address_changes.clone();
        address_changes.mark_unchanged();
        let first_hops = next_hops(path, terms).await?;
        let hops_change = async {
            while address_changes.changed().await.is_ok() {
                if next_hops(path, terms).await.is_ok_and(|hops| hops != first_hops) {
                    return;
                }
            }
            pending().await
        };
        tokio::select! {
            outcome = self.converse(stream, terms, first_hops) => outcome,
            () = hops_change => Ok(()),
        }
    }

    async fn dial(&self, Terms { peer, .. }: &Terms) -> Result<(Path, TcpStream), Failure> {
        let mut router = match &peer.router {
            Router::Address(address) => (*address, 0).into(),
            Router::Interface(name) => discovery::find_router(name).await?,
        };
        router.set_port(peer.port);
        let source = peer.source;
        let path = off_thread(move || Path::find(router, source)).await?;
        lock(&self.condition).path = Some(path);
        self.bfd_orders.send_replace(BfdOrder::for_peer(peer, path));

        let socket = path.tcp_socket(peer)?;
        let prepared = socket.set_nonblocking(true).and_then(|()| socket.set_tcp_keepalive(&KEEPALIVE));
        prepared.map_err(Failure::during("open a TCP socket"))?;
        let connected = timeout(CONNECT_TIME, TcpSocket::from_std_stream(socket.into()).connect(router)).await;
        match connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(Failure::of_connect) {
            Err(Failure::Silent | Failure::Unreachable) if !path.is_on_link && peer.hop_limit() == 1 => {
                Err(Failure::TooFar)
            }
            connected => Ok((path, connected?)),
        }
    }

    /// To return is to close the connection. Unless the session has ended, the router then keeps its routes.
    async fn converse(&mut self, mut stream: TcpStream, terms: &Terms, hops: NextHops) -> Result<(), Failure> {
        let connected = Instant::now();
        let Order::Speak(_, mut offer) = self.orders.borrow().clone() else { return Ok(()) };
        let mut session = Session::new(terms.peer.clone(), terms.introduction, hops, &offer, connected);
        let (mut reader, mut writer) = stream.split();
        let mut buffer = vec![0; READ_BYTES];
        let mut next_read = connected;
        loop {
            match self.orders.borrow_and_update().clone() {
                Order::Speak(current, newest) if current == *terms => offer = newest,
                Order::Part(Parting::Leave(notification)) => session.give_up(notification),
                Order::Speak(..) | Order::Part(Parting::Restart) => return Ok(()),
            }
            if self.bfd_failures.borrow_and_update().is_some_and(|worked| worked > connected) {
                session.give_up(Notification::BFD_DOWN);
            }
            session.advance(&offer, Instant::now());
            if let Phase::Ended(ending) = session.phase() {
                let _ = timeout(CLOSING_TIME, close(stream, session.unsent())).await;
                let is_ordered = matches!(*self.orders.borrow(), Order::Part(_));
                return if is_ordered { Ok(()) } else { Err(Failure::Ended(ending)) };
            }
            self.note_phase(session.phase(), terms);
            let closed = if session.phase() == Phase::Greeting { Failure::TurnedAway } else { Failure::Closed };
            let read = async {
                sleep_until(next_read.into()).await;
                reader.read(&mut buffer).await
            };
            tokio::select! {
                count = read => {
                    let count = count.ok().filter(|&count| count > 0).ok_or(closed)?;
                    session.receive(&buffer[..count], Instant::now());
                    next_read = Instant::now() + READ_PAUSE;
                }
                count = writer.write(session.unsent()), if !session.unsent().is_empty() => match count {
                    Ok(count) => session.note_sent(count, Instant::now()),
                    // The router's last words, which say why, may still be unread.
                    Err(_) => session.note_sent(session.unsent().len(), Instant::now()),
                },
                Ok(()) = self.orders.changed() => {}
                Ok(()) = self.bfd_failures.changed() => {}
                () = until(session.deadline()) => {}
            }
        }
    }

    fn note_phase(&self, phase: Phase, terms: &Terms) {
        let mut condition = lock(&self.condition);
        let was_established = condition.is_established();
        condition.phase = Some(phase);
        if condition.is_established() && !was_established {
            info!(router = %terms.peer.router, "the BGP session is established");
            condition.since = Instant::now();
            condition.failure = None;
            (self.on_change)();
        }
    }

    /// Returns for how long the session has been established, if it has.
    fn note_end(&self, failure: Option<Failure>) -> Option<Duration> {
        let mut condition = lock(&self.condition);
        let uptime = condition.is_established().then(|| condition.since.elapsed());
        if uptime.is_some() {
            condition.since = Instant::now();
            condition.losses += u64::from(failure.is_some());
        }
        condition.phase = None;
        condition.failure = failure;
        uptime
    }
}

async fn superseded(mut orders: watch::Receiver<Order>, terms: &Terms) {
    if orders.wait_for(|order| !matches!(order, Order::Speak(current, _) if current == terms)).await.is_err() {
        pending().await
    }
}

async fn next_hops(path: Path, terms: &Terms) -> Result<NextHops, Failure> {
    let node_addresses = terms.node_addresses.clone();
    off_thread(move || path.next_hops(&node_addresses)).await
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    spawn_blocking(work).await.map_err(Failure::during("read the node's addresses"))?
}

/// Reads to the end, since to close with unread bytes sends a reset, which may overtake the NOTIFICATION.
async fn close(mut stream: TcpStream, last_words: &[u8]) -> std::io::Result<()> {
    stream.write_all(last_words).await?;
    stream.shutdown().await?;
    let mut buffer = vec![0; READ_BYTES];
    while stream.read(&mut buffer).await? > 0 {
        sleep(READ_PAUSE).await;
    }
    Ok(())
}
