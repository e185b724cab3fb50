//! The prepared claims. Each change is on the disk before it is acted on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rusqlite::Connection;

use super::claim::{Attachment, Prepared};
use super::inventory::Stay;

const VERSION: u32 = 2;

pub struct Store {
    connection: Connection,
    path: PathBuf,
    /// By UID.
    claims: BTreeMap<String, Prepared>,
}

impl Store {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("dra.db")
    }

    pub fn open(state_dir: &Path) -> Result<Self> {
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
                "CREATE TABLE IF NOT EXISTS claims (uid TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID",
            )?;
            connection.pragma_update(None, "user_version", found.max(1))?;
            let records: Vec<String> = connection
                .prepare("SELECT record FROM claims")?
                .query_map([], |row| row.get(0))?
                .collect::<Result<_, _>>()?;
            let entry =
                |record: &String| serde_json::from_str(record).map(|claim: Prepared| (claim.uid.clone(), claim));
            Ok(Self { connection, path: path.clone(), claims: records.iter().map(entry).collect::<Result<_, _>>()? })
        };
        open().with_context(|| format!("cannot use DRA state {}", path.display()))
    }

    pub fn claims(&self) -> impl Iterator<Item = &Prepared> {
        self.claims.values()
    }

    pub fn get(&self, uid: &str) -> Option<&Prepared> {
        self.claims.get(uid)
    }

    pub fn save(&mut self, claim: Prepared) -> Result<()> {
        let version = self.version_without(&claim.uid).max(version_of(&claim));
        self.write("REPLACE INTO claims VALUES (?, ?)", [&claim.uid, &serde_json::to_string(&claim)?], version)?;
        self.claims.insert(claim.uid.clone(), claim);
        Ok(())
    }

    pub fn remove(&mut self, uid: &str) -> Result<()> {
        self.write("DELETE FROM claims WHERE uid = ?", [uid], self.version_without(uid))?;
        self.claims.remove(uid);
        Ok(())
    }

    fn version_without(&self, uid: &str) -> u32 {
        self.claims().filter(|claim| claim.uid != uid).map(version_of).max().unwrap_or(1)
    }

    fn write(&self, statement: &str, values: impl rusqlite::Params, version: u32) -> Result<()> {
        let write = || {
            let transaction = self.connection.unchecked_transaction()?;
            transaction.execute(statement, values)?;
            transaction.pragma_update(None, "user_version", version)?;
            transaction.commit()
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The file has the lowest version that holds its claims, so that an older agent can take over whenever that is safe.
fn version_of(claim: &Prepared) -> u32 {
    let fits_version_1 = |it: &Attachment| {
        (it.vlan.is_none() && it.dhcp.is_none() && it.device.stays != Some(Stay::Uplink))
            && (it.rules.is_empty() && it.neighbors.is_empty() && it.sysctls.is_empty())
            && it.routes.iter().all(|route| route.table.is_none())
    };
    if claim.attachments.iter().all(fits_version_1) { 1 } else { VERSION }
}

#[test]
fn a_record_of_each_version_opens_whole_and_keeps_its_version() {
    for (version, record) in [(1, include_str!("version-1.json")), (2, include_str!("version-2.json"))] {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path()).unwrap().write("INSERT INTO claims VALUES ('u', ?)", [record], version).unwrap();
        let mut store = Store::open(folder.path()).unwrap();
        let claim = store.get("u").unwrap().clone();
        assert_eq!(serde_json::to_value(&claim).unwrap(), serde_json::from_str::<serde_json::Value>(record).unwrap());

        let stored = |store: &Store| store.connection.pragma_query_value(None, "user_version", |row| row.get(0));
        assert_eq!(store.save(claim).map(|()| stored(&store)).unwrap(), Ok(version));
        assert_eq!(store.remove("u").map(|()| stored(&store)).unwrap(), Ok(1));
    }
}
