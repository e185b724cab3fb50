//! What was decided for each prepared claim. It is on the disk before it is acted on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nodeweir_link::Mac;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::Device;
use super::parameters::{Mode, RouteEntry};

const VERSION: u32 = 1;

// These are stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Prepared {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub pod_uid: String,
    pub pod_name: String,
    pub attachments: Vec<Attachment>,
    /// Addresses may have been leased that `attachments` lacks.
    pub leasing: bool,
    pub has_leases: bool,
    /// The sandbox in which the devices may be.
    pub sandbox: Option<String>,
    pub attached: bool,
    /// Why the last attempt to attach failed.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    /// Unique on the node.
    pub id: String,
    pub request: String,
    pub share_id: Option<String>,
    pub device: Device,
    pub original: Original,
    pub mode: Mode,
    pub name: String,
    pub mtu: u32,
    pub mac: Mac,
    pub addresses: Vec<IpNet>,
    pub routes: Vec<RouteEntry>,
    pub guard: bool,
    pub bits_per_second: Option<u64>,
}

/// The NIC as the node had it, beyond what [`Device`] says.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Original {
    pub mac: Mac,
    pub alias: String,
    pub up: bool,
    pub addresses: Vec<IpNet>,
}

impl Attachment {
    pub fn pins(&self, bpf_dir: &Path) -> PathBuf {
        bpf_dir.join("dra").join(&self.id)
    }
}

pub struct Store {
    connection: Connection,
    path: PathBuf,
}

impl Store {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("dra.db")
    }

    pub fn open(state_dir: &Path) -> Result<(Self, Vec<Prepared>)> {
        let path = Self::path(state_dir);
        let open = || {
            std::fs::create_dir_all(state_dir)?;
            let connection = Connection::open(&path)?;
            let found: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            ensure!(
                found <= VERSION,
                "it has version {found}, but this nodeweir knows only up to {VERSION}; upgrade it"
            );
            connection.execute_batch(
                "CREATE TABLE IF NOT EXISTS claims (uid TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;
                 PRAGMA user_version = 1;",
            )?;
            let records: Vec<String> = connection
                .prepare("SELECT record FROM claims")?
                .query_map([], |row| row.get(0))?
                .collect::<Result<_, _>>()?;
            let claims = records.iter().map(|record| serde_json::from_str(record)).collect::<Result<_, _>>()?;
            Ok((Self { connection, path: path.clone() }, claims))
        };
        open().with_context(|| format!("cannot use DRA state {}", path.display()))
    }

    pub fn save(&self, claim: &Prepared) -> Result<()> {
        self.write("REPLACE INTO claims VALUES (?, ?)", [&claim.uid, &serde_json::to_string(claim)?])
    }

    pub fn remove(&self, uid: &str) -> Result<()> {
        self.write("DELETE FROM claims WHERE uid = ?", [uid])
    }

    fn write(&self, statement: &str, values: impl rusqlite::Params) -> Result<()> {
        self.connection
            .execute(statement, values)
            .map(drop)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

#[test]
fn a_record_of_version_1_opens_whole() {
    let (folder, record) = (tempfile::tempdir().unwrap(), include_str!("version-1.json"));
    Store::open(folder.path()).unwrap().0.write("INSERT INTO claims VALUES ('u', ?)", [record]).unwrap();
    let (_, claims) = Store::open(folder.path()).unwrap();
    assert_eq!(serde_json::to_value(&claims[0]).unwrap(), serde_json::from_str::<serde_json::Value>(record).unwrap());
}
