//! Locking, opening and rebuilding the database.

use std::fs::{self, File, TryLockError};
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nodeweir_link::Netlink;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};

use crate::attachment::{aliased_addresses, ifb_name};

const VERSION: u32 = 1;
/// Every process reads the whole write-ahead log, so it is kept short.
const MAX_LOG: u64 = 256 * 1024;
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot lock state directory {path}: {cause}")]
    Lock { path: PathBuf, cause: io::Error },
    #[error("state directory {path} is read-only")]
    ReadOnly { path: PathBuf },
    #[error("cannot use lease database {path}: {cause}")]
    Query { path: PathBuf, cause: rusqlite::Error },
    #[error("cannot write lease database {path}: its disk is full")]
    DiskFull { path: PathBuf },
    #[error(
        "lease database {path} is damaged ({cause}); it was set aside, and the next call rebuilds it from the node's links"
    )]
    Damaged { path: PathBuf, cause: rusqlite::Error },
    #[error("lease database {path} has version {found}, but this nodeweir knows only up to {VERSION}; upgrade it")]
    TooNew { path: PathBuf, found: u32 },
    #[error(transparent)]
    Link(#[from] nodeweir_link::Error),
}

pub struct Store {
    connection: Connection,
    path: PathBuf,
    /// Declared last, so that the database is closed before the lock is released.
    _lock: File,
}

impl Store {
    /// Waits for other processes. The lock lasts until this value is dropped or the process dies.
    pub fn open(state_dir: &Path, node: &mut Netlink) -> Result<Self, Error> {
        Self::open_with(state_dir, node, File::lock)
    }

    /// Like `open`, but waits only briefly, since the agent has other work.
    pub fn open_soon(state_dir: &Path, node: &mut Netlink) -> Result<Self, Error> {
        Self::open_with(state_dir, node, |directory| {
            let deadline = Instant::now() + LOCK_TIMEOUT;
            loop {
                match directory.try_lock() {
                    Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(Duration::from_millis(1)),
                    Err(TryLockError::WouldBlock) => return Err(io::Error::other("another process holds its lock")),
                    outcome => return Ok(outcome?),
                }
            }
        })
    }

    fn open_with(state_dir: &Path, node: &mut Netlink, wait: fn(&File) -> io::Result<()>) -> Result<Self, Error> {
        let lock = || {
            crate::create_private_dir(state_dir)?;
            let directory = File::open(state_dir)?;
            wait(&directory)?;
            Ok(directory)
        };
        let _lock = lock().map_err(|cause| Error::Lock { path: state_dir.to_owned(), cause })?;
        if crate::is_read_only(state_dir) {
            return Err(Error::ReadOnly { path: state_dir.to_owned() });
        }
        let path = state_dir.join("leases.db");
        let connection = connect(&path).map_err(|cause| handle_failure(&path, cause))?;
        let mut store = Self { connection, path, _lock };
        match store.transact(|db| db.pragma_query_value(None, "user_version", |row| row.get(0)))? {
            0 => {
                let links = node.links()?;
                store.transact(|db| {
                    db.execute_batch(include_str!("schema.sql"))?;
                    for link in &links {
                        adopt(db, &link.name, &aliased_addresses(link))?;
                    }
                    Ok(())
                })?;
            }
            VERSION => {}
            found => return Err(Error::TooNew { path: store.path, found }),
        }
        Ok(store)
    }

    pub(super) fn transact<T>(&mut self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T, Error> {
        let outcome = self.connection.transaction().and_then(|transaction| {
            let value = work(&transaction)?;
            transaction.commit()?;
            Ok(value)
        });
        outcome.map_err(|cause| handle_failure(&self.path, cause))
    }

    /// Frees the leases of pods that vanished. An ADD makes its link before it gives up the lock,
    /// so a lease without a link has no owner.
    pub fn reclaim(&mut self, node: &mut Netlink) -> Result<(), Error> {
        for link in self.links()? {
            if node.link(&link)?.is_none() {
                node.delete_link(&ifb_name(&link))?;
                self.release(&link)?;
            }
        }
        Ok(())
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(path)?;
    // Commits do not wait for the disk. A power cut may undo the last few, but it also kills their pods.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.execute_batch(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = 1024; PRAGMA journal_mode = WAL;
         PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;",
    )?;
    if fs::metadata(path.with_extension("db-wal")).is_ok_and(|log| log.len() > MAX_LOG) {
        connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
    }
    Ok(connection)
}

/// Names the failure, and sets a damaged database aside.
fn handle_failure(path: &Path, cause: rusqlite::Error) -> Error {
    let path = path.to_owned();
    let damaged = match cause.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => return Error::DiskFull { path },
        // Trust only SQLite's corruption codes. Any other error may be our own bug, with the leases intact.
        code => matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)),
    };
    if damaged && fs::rename(&path, path.with_extension("db.damaged")).is_ok() {
        let _ = fs::rename(path.with_extension("db-wal"), path.with_extension("db.damaged-wal"));
        return Error::Damaged { path, cause };
    }
    Error::Query { path, cause }
}

/// Records the leases that a link's alias names, when the database is rebuilt.
fn adopt(db: &Connection, link: &str, addresses: &[IpAddr]) -> rusqlite::Result<()> {
    for address in addresses {
        db.execute("INSERT OR IGNORE INTO attachments (link) VALUES (?)", [link])?;
        db.execute("INSERT OR IGNORE INTO leases VALUES (?, ?)", [&address.to_string(), link])?;
    }
    Ok(())
}
