//! The prepared claims. Each change is on the disk before it is acted on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nodeweir_model::dra::Prepared;
use rusqlite::Connection;

/// Each version only adds fields that have defaults, so an older record needs no conversion.
const VERSION: u32 = 3;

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
            connection.pragma_update(None, "user_version", VERSION)?;
            let records: Vec<String> = connection
                .prepare("SELECT record FROM claims")?
                .query_map([], |row| row.get(0))?
                .collect::<Result<_, _>>()?;
            let mut claims = BTreeMap::new();
            for record in records {
                let claim: Prepared = serde_json::from_str(&record)?;
                claims.insert(claim.uid.clone(), claim);
            }
            Ok(Self { connection, path: path.clone(), claims })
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
        self.write("DELETE FROM claims WHERE uid = ?", [uid])?;
        self.claims.remove(uid);
        Ok(())
    }

    fn write(&self, statement: &str, values: impl rusqlite::Params) -> Result<()> {
        self.connection.execute(statement, values).with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(())
    }
}

#[test]
fn a_file_of_each_version_opens_whole_and_gets_the_current_version() {
    let version_of = |store: &Store| store.connection.pragma_query_value(None, "user_version", |row| row.get(0));
    let records = [include_str!("version-1.json"), include_str!("version-2.json"), include_str!("version-3.json")];
    for (version, record) in (1..).zip(records) {
        let folder = tempfile::tempdir().unwrap();
        let old = Connection::open(Store::path(folder.path())).unwrap();
        old.execute_batch("CREATE TABLE claims (uid TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID").unwrap();
        old.execute("INSERT INTO claims VALUES ('u', ?)", [record]).unwrap();
        old.pragma_update(None, "user_version", version).unwrap();
        drop(old);

        let mut store = Store::open(folder.path()).unwrap();
        let claim = store.get("u").unwrap().clone();
        assert_eq!(serde_json::to_value(&claim).unwrap(), serde_json::from_str::<serde_json::Value>(record).unwrap());
        assert_eq!(version_of(&store), Ok(VERSION));

        store.save(claim.clone()).unwrap();
        assert_eq!(Store::open(folder.path()).unwrap().get("u"), Some(&claim));
        store.remove("u").unwrap();
        assert_eq!(version_of(&store), Ok(VERSION));
    }
}
