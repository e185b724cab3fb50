//! The flow cache's programs, and the links that they are attached to.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use aya::programs::TcAttachType::{Egress, Ingress};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use aya::{Ebpf, EbpfLoader};
use nodeweir_ebpf_common::fast_path::connection::CatchUpRequest;
use socket2::{Domain, Socket, Type};

use super::connections::{HANDLES, RECORDS};
use crate::Error;
use crate::bpf::Hook;
use crate::bpf::hook::{AttachPoint, LinkPins, loaded};

const FORWARD: (&str, AttachPoint) = ("nodeweir_fast", AttachPoint::Last(Ingress));
const WRAP: (&str, AttachPoint) = ("nodeweir_wrap", AttachPoint::Last(Egress));
const LEARN: (&str, AttachPoint) = ("nodeweir_learn", AttachPoint::First(Egress));
const CLOCK: &str = "nodeweir_clock";
const TELL: &str = "nodeweir_tell";

/// How the programs are attached to a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hooks {
    pub learn: Hook,
    pub forward: Hook,
    /// Only a tunnel has this one.
    pub wrap: Option<Hook>,
}

/// A program that sends packets on itself, and so must run after a link's other programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Last {
    Forward,
    Wrap,
}

/// One of those on the link with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attachment(Last, u32);

impl Attachment {
    fn is_under_tcx(self, hooks: Option<Hooks>) -> bool {
        hooks.is_some_and(|hooks| match self.0 {
            Last::Forward => hooks.forward == Hook::Tcx,
            Last::Wrap => hooks.wrap == Some(Hook::Tcx),
        })
    }
}

pub struct Programs {
    object: Ebpf,
    learn_pins: LinkPins,
    forward_pins: LinkPins,
    wrap_pins: LinkPins,
    /// With the name of each one's link.
    under_tcx: HashMap<Attachment, String>,
    any_socket: Socket,
}

/// Loads all programs at once, while the object still owns the maps that they refer to. The connections' maps are
/// pinned in `pins`, or are taken from there with their content.
pub(super) fn load(pins: Option<&Path>) -> Result<Ebpf, Error> {
    let mut loader = EbpfLoader::new();
    if let Some(pins) = pins {
        fs::create_dir_all(pins).map_err(Error::bpf(format!("create {}", pins.display())))?;
        loader.map_pin_path(RECORDS, pins.join(RECORDS)).map_pin_path(HANDLES, pins.join(HANDLES));
    }
    let object = loader.btf(None).load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/fast_path")));
    let mut object = object.map_err(Error::bpf("create the fast path's maps"))?;
    [FORWARD.0, LEARN.0, WRAP.0, CLOCK, TELL].into_iter().try_for_each(|name| loaded(&mut object, name).map(drop))?;
    Ok(object)
}

impl Programs {
    pub(super) fn new(object: Ebpf, pins: &Path) -> Result<Self, Error> {
        let learn_pins = LinkPins::open(pins.join("learn"))?;
        let forward_pins = LinkPins::open(pins.join("forward"))?;
        let wrap_pins = LinkPins::open(pins.join("wrap"))?;
        let any_socket = Socket::new(Domain::UNIX, Type::DGRAM, None).map_err(Error::bpf("open a socket"))?;
        Ok(Self { object, learn_pins, forward_pins, wrap_pins, under_tcx: HashMap::new(), any_socket })
    }

    /// Replaces the programs that the link has, an earlier agent's included.
    /// Call [`unpin_unwanted`](Self::unpin_unwanted) afterwards.
    pub fn attach(
        &mut self,
        hooks @ Hooks { learn, forward, wrap }: Hooks,
        index: u32,
        link: &str,
    ) -> Result<(), Error> {
        let on_every_link = [(LEARN, learn, &self.learn_pins), (FORWARD, forward, &self.forward_pins)];
        for ((name, point), hook, pins) in on_every_link.into_iter().chain(wrap.map(|it| (WRAP, it, &self.wrap_pins))) {
            hook.attach(loaded(&mut self.object, name)?, link, point, &pins.of(index))?;
            if hook == Hook::Tcx {
                Hook::detach(link, point);
            }
        }
        for attachment in [Last::Forward, Last::Wrap].map(|last| Attachment(last, index)) {
            self.under_tcx.remove(&attachment);
            if attachment.is_under_tcx(Some(hooks)) {
                self.under_tcx.insert(attachment, link.into());
            }
        }
        Ok(())
    }

    fn pins(&self, last: Last) -> &LinkPins {
        if last == Last::Forward { &self.forward_pins } else { &self.wrap_pins }
    }

    /// Ends this link's tcx attachments, but for those that are `wanted`.
    pub fn unpin_unwanted(&mut self, index: u32, wanted: Option<Hooks>) -> Result<(), Error> {
        for last in [Last::Forward, Last::Wrap] {
            if !Attachment(last, index).is_under_tcx(wanted) {
                self.under_tcx.remove(&Attachment(last, index));
                self.pins(last).remove(index)?;
            }
        }
        if wanted.is_none_or(|hooks| hooks.learn != Hook::Tcx) {
            self.learn_pins.remove(index)?;
        }
        Ok(())
    }

    /// Ends every tcx attachment but those that are `wanted`, by the index of their link.
    pub fn retain(&mut self, wanted: impl Fn(u32) -> Option<Hooks>) -> Result<(), Error> {
        self.under_tcx.retain(|attachment, _| attachment.is_under_tcx(wanted(attachment.1)));
        for last in [Last::Forward, Last::Wrap] {
            self.pins(last).retain(|index| Attachment(last, index).is_under_tcx(wanted(index)))?;
        }
        self.learn_pins.retain(|index| wanted(index).is_some_and(|hooks| hooks.learn == Hook::Tcx))
    }

    /// Removes the clsact filters, and says whether the link had any.
    pub fn detach(link: &str) -> bool {
        Hook::detach(link, FORWARD.1) | Hook::detach(link, WRAP.1) | Hook::detach(link, LEARN.1)
    }

    /// The attachments under tcx that are missing, or have another program behind them.
    pub fn overtaken(&mut self) -> Result<Vec<Attachment>, Error> {
        let mut id = |name| {
            loaded(&mut self.object, name)?
                .info()
                .map(|it| it.id())
                .map_err(Error::bpf("identify the fast path's program"))
        };
        let forward = (Ingress, id(FORWARD.0)?);
        let wrap = (Egress, id(WRAP.0)?);
        let is_overtaken = |&(&Attachment(last, _), link): &(&Attachment, &String)| {
            let (side, ours) = if last == Last::Forward { forward } else { wrap };
            // The link may be gone.
            SchedClassifier::query_tcx(link, side).is_ok_and(|(_, all)| all.last().is_none_or(|it| it.id() != ours))
        };
        Ok(self.under_tcx.iter().filter(is_overtaken).map(|(&attachment, _)| attachment).collect())
    }

    /// Moves these behind their links' other programs. An attachment ends a moment after its pin, so that takes two
    /// calls.
    pub fn move_last(&mut self, attachments: Vec<Attachment>) -> Result<(), Error> {
        for attachment @ Attachment(last, index) in attachments {
            let Some(link) = self.under_tcx.get(&attachment) else { continue };
            let (name, point) = if last == Last::Forward { FORWARD } else { WRAP };
            match self.pins(last).of(index) {
                pin if pin.exists() => self.pins(last).remove(index)?,
                pin => Hook::Tcx.attach(loaded(&mut self.object, name)?, link, point, &pin)?,
            }
        }
        Ok(())
    }

    /// The low bits of the programs' clock.
    pub(super) fn ticks(&mut self) -> Result<u32, Error> {
        self.run(CLOCK, &[], "read the kernel's clock")
    }

    pub(super) fn send_request(&mut self, request: CatchUpRequest) -> Result<(), Error> {
        const OPERATION: &str = "bring conntrack up to date on a cached connection";
        let status = self.run(TELL, bytemuck::bytes_of(&request), OPERATION)?;
        // Older kernels leave the stand-ins in the backlog until an interrupt comes, or until a socket is unlocked.
        self.any_socket.set_keepalive(false).map_err(Error::bpf(OPERATION))?;
        match status {
            0 => Ok(()),
            _ => Err(Error::bpf(OPERATION)("the CPU's backlog or the memory is full")),
        }
    }

    /// Runs a program once, on a frame that is large enough to become any stand-in.
    fn run(&mut self, program: &str, payload: &[u8], operation: &str) -> Result<u32, Error> {
        let mut frame = [0; 128];
        frame[libc::ETH_HLEN as usize..][..payload.len()].copy_from_slice(payload);
        let options = TestRunOptions { data_in: Some(&frame), ..TestRunOptions::new() };
        Ok(loaded(&mut self.object, program)?.test_run(options).map_err(Error::bpf(operation))?.return_value)
    }
}
