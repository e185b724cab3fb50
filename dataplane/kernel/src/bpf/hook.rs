//! Attaches a tc classifier to a link so that it outlives the agent, replacing any earlier version.

use std::fs;
use std::path::{Path, PathBuf};

use aya::Ebpf;
use aya::programs::links::{FdLink, LinkOrder, PinnedLink};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle};
use aya::programs::{Link, ProgramError, SchedClassifier, TcAttachType};
use aya::util::KernelVersion;
use nodeweir_link::packet_path::clsact;

use crate::Error;

const HANDLE: TcHandle = TcHandle::new(0, 0x6e77);

type Failure = Box<dyn std::error::Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Tcx,
    Clsact,
}

impl Hook {
    pub fn best() -> Self {
        let has_tcx = KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 6, 0));
        if has_tcx { Self::Tcx } else { Self::Clsact }
    }

    /// `link` is in this thread's namespace. Under tcx, `pin` holds the attachment.
    pub(super) fn attach(
        self,
        program: &mut SchedClassifier,
        link: &str,
        point: AttachPoint,
        pin: &Path,
    ) -> Result<(), Error> {
        match self {
            Self::Tcx => tcx(program, link, point, pin),
            Self::Clsact => clsact(program, link, point),
        }
        .map_err(Error::bpf(format!("attach an eBPF program to {link}")))
    }

    /// Removes what [`Clsact`](Self::Clsact) attached, and says whether there was anything. A tcx attachment ends with
    /// its pin.
    pub(super) fn detach(link: &str, point: AttachPoint) -> bool {
        point.filter(link).is_ok_and(|filter| filter.detach().is_ok())
    }
}

/// Where a program runs among those of its link.
#[derive(Clone, Copy)]
pub(super) enum AttachPoint {
    /// Early, since another program could end the chain and hide packets from ours.
    First(TcAttachType),
    /// The same, at a clsact priority of its own.
    Early(TcAttachType, u16),
    /// For a program that forwards packets itself, and so hides them from all that follow.
    Last(TcAttachType),
}

impl AttachPoint {
    fn side(self) -> TcAttachType {
        let (Self::First(side) | Self::Early(side, _) | Self::Last(side)) = self;
        side
    }

    fn priority(self) -> u16 {
        match self {
            Self::First(_) => clsact::OBSERVE,
            Self::Early(_, priority) => priority,
            Self::Last(_) => clsact::FORWARD,
        }
    }

    fn order(self) -> LinkOrder {
        if let Self::Last(_) = self { LinkOrder::last() } else { LinkOrder::first() }
    }

    fn filter(self, link: &str) -> std::io::Result<SchedClassifierLink> {
        SchedClassifierLink::attached(link, self.side(), self.priority(), HANDLE, None)
    }
}

/// The pins of one program's tcx attachments, each named after its link's index.
pub(super) struct LinkPins(PathBuf);

impl LinkPins {
    pub fn open(links: PathBuf) -> Result<Self, Error> {
        fs::create_dir_all(&links).map_err(Error::bpf(format!("create {}", links.display()))).map(|()| Self(links))
    }

    pub fn of(&self, index: u32) -> PathBuf {
        self.0.join(index.to_string())
    }

    /// Removes this link's pin, if it has one.
    pub fn remove(&self, index: u32) -> Result<(), Error> {
        match fs::remove_file(self.of(index)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.map_err(Error::bpf("remove a link's pin")),
        }
    }

    /// Removes the pins of links that are not `wanted`, since a pin outlives its device.
    pub fn retain(&self, wanted: impl Fn(u32) -> bool) -> Result<(), Error> {
        let retain = || {
            for pin in fs::read_dir(&self.0)? {
                let pin = pin?;
                if !pin.file_name().to_string_lossy().parse().is_ok_and(&wanted) {
                    fs::remove_file(pin.path())?;
                }
            }
            Ok::<_, std::io::Error>(())
        };
        retain().map_err(Error::bpf("remove the pins of links that are gone"))
    }
}

pub(super) fn loaded<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier, Error> {
    let load = |object: &'a mut Ebpf| {
        let program: &mut SchedClassifier = object.program_mut(name).ok_or(ProgramError::NotLoaded)?.try_into()?;
        if program.fd().is_err() {
            program.load()?;
        }
        Ok::<_, ProgramError>(program)
    };
    load(object).map_err(|error| {
        // The verifier's reason comes just before its statistics.
        let log = if let ProgramError::LoadError { verifier_log, .. } = &error {
            verifier_log.to_string()
        } else {
            String::new()
        };
        let reason = log.lines().take_while(|line| !line.starts_with("verification time")).last();
        let reason = reason.map(|line| format!(", of which the verifier says {line:?}")).unwrap_or_default();
        Error::bpf(format!("load eBPF program {name}{reason}"))(error)
    })
}

fn tcx(program: &mut SchedClassifier, link: &str, point: AttachPoint, pin: &Path) -> Result<(), Failure> {
    if let Ok(old) = PinnedLink::from_pin(pin) {
        // This fails if the pin has outlived its device.
        match program.attach_to_link(FdLink::from(old).try_into()?) {
            Ok(id) => return Ok(program.take_link(id).map(drop)?),
            Err(_) => fs::remove_file(pin)?,
        }
    }
    let id = program.attach_with_options(link, point.side(), TcAttachOptions::TcxOrder(point.order()))?;
    FdLink::try_from(program.take_link(id)?)?.pin(pin)?;
    Ok(())
}

fn clsact(program: &mut SchedClassifier, link: &str, point: AttachPoint) -> Result<(), Failure> {
    // The qdisc may exist already. If adding it fails for another reason, the attach below reports that.
    let _ = tc::qdisc_add_clsact(link);
    let options = TcAttachOptions::Netlink(NlOptions { priority: point.priority(), handle: HANDLE, classid: None });
    let id = match program.attach_with_options(link, point.side(), options) {
        Ok(id) => id,
        Err(_) => program.attach_to_link(point.filter(link)?)?,
    };
    // Dropping the value would detach the filter. It owns no memory and no descriptor.
    std::mem::forget(program.take_link(id)?);
    Ok(())
}
