//! What the next agent must know, and the API server cannot tell it: the last good size of each refused Service.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use nix::unistd::{AccessFlags, access};
use nodeweir_model::services::{Name, Planner, Size};

use crate::runtime::Runtime;
use crate::runtime::state_file::{self, StateWriter};

pub const FILE: &str = "refused-services-v1.json";

/// By `namespace/name`.
type Sizes = BTreeMap<String, Size>;

/// The planning thread's end.
pub struct Memory {
    /// What the last agent stored, until the planner has it.
    recalled: Sizes,
    /// What [`Planner::kept_frontends`] said when the writer was last told.
    told: Option<Vec<(Name, usize)>>,
    writer: StateWriter<Sizes>,
}

impl Memory {
    pub fn start(state_dir: &Path, runtime: &Runtime) -> Result<Self> {
        let recalled: Sizes = state_file::read(&state_dir.join(FILE));
        let state_dir = state_dir.to_owned();
        let writer = StateWriter::start("services-memory", runtime, move |sizes| write(&state_dir, sizes))?;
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
        self.writer.set(sizes);
    }
}

fn write(state_dir: &Path, sizes: &Sizes) -> Result<()> {
    // kube-proxy's manifests give the agent no state directory.
    if access(state_dir, AccessFlags::W_OK).is_err() {
        return Ok(());
    }
    state_file::write(state_dir, FILE, Some(sizes).filter(|sizes| !sizes.is_empty()))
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
    let state_dir = folder.path().join("missing");
    write(&state_dir, &[("a/b".into(), Size::default())].into()).unwrap();
    assert!(!state_dir.exists());
}
