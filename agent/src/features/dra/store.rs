//! The prepared claims. Each change is on the disk before it is acted on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rusqlite::Connection;

use super::claim::Prepared;

const VERSION: u32 = 1;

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
                "CREATE TABLE IF NOT EXISTS claims (uid TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;
                 PRAGMA user_version = 1;",
            )?;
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
        self.write("REPLACE INTO claims VALUES (?, ?)", [&claim.uid, &serde_json::to_string(&claim)?])?;
        self.claims.insert(claim.uid.clone(), claim);
        Ok(())
    }

    pub fn remove(&mut self, uid: &str) -> Result<()> {
        self.write("DELETE FROM claims WHERE uid = ?", [uid]).map(|()| drop(self.claims.remove(uid)))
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
    Store::open(folder.path()).unwrap().write("INSERT INTO claims VALUES ('u', ?)", [record]).unwrap();
    let store = Store::open(folder.path()).unwrap();
    assert_eq!(
        serde_json::to_value(store.get("u")).unwrap(),
        serde_json::from_str::<serde_json::Value>(record).unwrap()
    );
}
