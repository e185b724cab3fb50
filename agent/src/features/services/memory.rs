//! What the next agent must know, and the API server cannot tell it: the last good size of each refused Service.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};
use nodeweir_model::services::{Name, Planner, Size};
use tracing::warn;

use crate::runtime::files::{self, Existing};
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime, Worker};

pub const FILE: &str = "refused-services-v1.json";

/// By `namespace/name`.
type Sizes = BTreeMap<String, Size>;

/// The planning thread's end.
pub struct Memory {
    /// What the last agent stored, until the planner has it.
    recalled: Sizes,
    /// What [`Planner::kept_frontends`] said when the writer was last told.
    told: Option<Vec<(Name, usize)>>,
    writer: Worker<Writer>,
}

impl Memory {
    pub fn start(state_dir: &Path, runtime: &Runtime) -> Result<Self> {
        let recalled: Sizes = read(state_dir).inspect_err(|error| warn!("{error:#}")).unwrap_or_default();
        let (writer, pending) = runtime.worker("services-memory");
        pending.start(Writer { state_dir: state_dir.into(), unwritten: None })?;
        Ok(Self { recalled, told: None, writer })
    }

    /// Call before each plan. Only the first call does anything.
    pub fn hand_over(&mut self, planner: &mut Planner) {
        for (key, size) in std::mem::take(&mut self.recalled) {
            let Some((namespace, name)) = key.split_once('/') else { continue };
            planner.recall(Name::new(namespace, name), &size);
        }
    }

    /// Call after each plan, once the kernel has had its say.
    pub fn update(&mut self, planner: &Planner) {
        let kept: Option<Vec<(Name, usize)>> = Some(planner.kept_frontends());
        if kept == self.told {
            return;
        }
        self.told = kept;
        let sizes: Sizes = planner.kept_sizes().map(|(name, size)| (name.as_str().into(), size)).collect();
        self.writer.tell(|writer| {
            writer.unwritten = Some(sizes);
            Due::NOW
        });
    }
}

fn read(state_dir: &Path) -> Result<Sizes> {
    let path: PathBuf = state_dir.join(FILE);
    let read = || match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Sizes::new()),
        bytes => anyhow::Ok(serde_json::from_slice(&bytes?)?),
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// It has a thread of its own, so that no Service waits for the disk.
struct Writer {
    state_dir: PathBuf,
    unwritten: Option<Sizes>,
}

impl Writer {
    fn write(&mut self) -> Result<()> {
        // kube-proxy's manifests give the agent no state directory.
        let has_state_dir: bool = access(&self.state_dir, AccessFlags::W_OK).is_ok();
        let Some(sizes) = self.unwritten.as_ref().filter(|_| has_state_dir) else { return Ok(()) };
        let path: PathBuf = self.state_dir.join(FILE);
        if !sizes.is_empty() {
            files::write(&self.state_dir, FILE, 0o600, &serde_json::to_vec(sizes)?[..], Existing::Replace)?;
        } else if path.exists() {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        self.unwritten = None;
        Ok(())
    }
}

impl Reconciler for Writer {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        Ok(Progress::of([self.write()]))
    }
}

#[test]
fn the_first_format_opens_whole() {
    let text: &str = r#"{"shop/web":{"created":7,"cost":230,"sourceRanges":["192.0.2.0/24"],"ports":[{"protocol":"TCP","port":80,"frontends":[["clusterIp","10.96.0.9:80"],["nodePort","0.0.0.0:30080"],["loadBalancer","198.51.100.1:80"],["externalIp","198.51.100.2:80"]],"endpoints":["10.244.1.2:8080"],"localEndpoints":[],"affinitySeconds":60,"scheduler":"maglev","sharesEndpoints":false}]}}"#;
    let sizes: Sizes = serde_json::from_str(text).unwrap();
    let mut planner = Planner::default();
    planner.set_service(Name::new("shop", "web"), Some(nodeweir_model::services::Service::default()));
    planner.recall(Name::new("shop", "web"), &sizes["shop/web"]);
    let again: Sizes = planner.kept_sizes().map(|(name, size)| (name.to_string(), size)).collect();
    assert_eq!(serde_json::to_string(&again).unwrap(), text);
}

#[test]
fn no_state_directory_is_no_error() {
    let folder = tempfile::tempdir().unwrap();
    let state_dir: PathBuf = folder.path().join("missing");
    assert!(read(&state_dir).unwrap().is_empty());
    Writer { state_dir: state_dir.clone(), unwritten: Some([("a/b".into(), Size::default())].into()) }.write().unwrap();
    assert!(!state_dir.exists());
}
