//! Backstops are programs that stop packets while the table that should filter them is missing.

mod policy;
mod sources;

use std::collections::BTreeMap;
use std::path::Path;

use aya::Ebpf;
use aya::programs::TcAttachType::{Egress, Ingress};
use nodeweir_link::packet_path::clsact;

pub use self::policy::{Need, Passage, PolicyNeeds};
pub use self::sources::{SourceMaps, SourceRanges};
use super::hook::{AttachPoint, LinkPins, loaded};
use super::{Hook, Logging};
use crate::Error;

/// One of the backstops' programs, named after where it is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BackstopProgram {
    /// These three check sources. A link has at most one of them.
    FromPod,
    FromUplink,
    FromTunnel,
    /// These two are policy's.
    ToNode,
    Leaving,
    /// These three are the egress addresses'. A link has at most one of them.
    FromSelectedPod,
    FromEgressTunnel,
    LeavingGateway,
}

impl BackstopProgram {
    pub const OF_SOURCES: &[Self] = &[Self::FromPod, Self::FromUplink, Self::FromTunnel];
    pub const OF_POLICY: &[Self] = &[Self::ToNode, Self::Leaving];
    pub const OF_EGRESS: &[Self] = &[Self::FromSelectedPod, Self::FromEgressTunnel, Self::LeavingGateway];

    fn name(self) -> &'static str {
        match self {
            Self::FromPod => "nodeweir_pod",
            Self::FromUplink => "nodeweir_uplink",
            Self::FromTunnel => "nodeweir_tunnel",
            Self::ToNode => "nodeweir_enter",
            Self::Leaving => "nodeweir_leave",
            Self::FromSelectedPod => "nodeweir_await",
            Self::FromEgressTunnel => "nodeweir_accept",
            Self::LeavingGateway => "nodeweir_depart",
        }
    }

    fn point(self) -> AttachPoint {
        let side = if self.is_on_egress() { Egress } else { Ingress };
        AttachPoint::Early(side, clsact::BACKSTOPS + self as u16)
    }

    pub fn is_on_egress(self) -> bool {
        matches!(self, Self::Leaving | Self::LeavingGateway)
    }

    /// For [`Hook::Clsact`], which has no pin to remove.
    pub fn detach(self, link: &str) {
        Hook::detach(link, self.point());
    }
}

/// One feature's programs, and their attachments.
pub struct Backstop {
    object: Ebpf,
    pins: BTreeMap<BackstopProgram, LinkPins>,
}

impl Backstop {
    /// The subdirectory of the bpffs that holds the pins of [`for_egress`](Self::for_egress).
    pub const EGRESS_PINS: &str = "egress";

    pub fn for_egress(pins: &Path) -> Result<Self, Error> {
        let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/egress"));
        Self::load(object, &pins.join(Self::EGRESS_PINS), BackstopProgram::OF_EGRESS)
    }

    fn load(object: &[u8], directory: &Path, programs: &[BackstopProgram]) -> Result<Self, Error> {
        let mut object = super::load(object, directory, Logging::Off)?;
        let mut pins = BTreeMap::new();
        for &program in programs {
            loaded(&mut object, program.name())?;
            pins.insert(program, LinkPins::open(directory.join(program.name()))?);
        }
        Ok(Self { object, pins })
    }

    /// `program` must be one of this feature's.
    pub fn attach(&mut self, hook: Hook, program: BackstopProgram, index: u32, name: &str) -> Result<(), Error> {
        let pin = self.pins[&program].of(index);
        // An earlier agent may have used the other hook, and a tunnel's program must not run twice.
        match hook {
            Hook::Tcx => program.detach(name),
            Hook::Clsact => drop(std::fs::remove_file(&pin)),
        }
        hook.attach(loaded(&mut self.object, program.name())?, name, program.point(), &pin)
    }

    pub fn unpin(&self, index: u32) -> Result<(), Error> {
        self.pins.values().try_for_each(|pins| pins.remove(index))
    }

    /// Removes the pins of the links that are not `wanted`.
    pub fn retain(&self, wanted: impl Fn(u32) -> bool) -> Result<(), Error> {
        self.pins.values().try_for_each(|pins| pins.retain(&wanted))
    }
}
