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

pub struct Programs {
    object: Ebpf,
    learn_pins: LinkPins,
    forward_pins: LinkPins,
    wrap_pins: LinkPins,
    /// The names of the links on which the forwarding program is under tcx, by their index.
    under_tcx: HashMap<u32, String>,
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
    pub fn attach(&mut self, Hooks { learn, forward, wrap }: Hooks, index: u32, link: &str) -> Result<(), Error> {
        let on_every_link = [(LEARN, learn, &self.learn_pins), (FORWARD, forward, &self.forward_pins)];
        for ((name, point), hook, pins) in on_every_link.into_iter().chain(wrap.map(|it| (WRAP, it, &self.wrap_pins))) {
            hook.attach(loaded(&mut self.object, name)?, link, point, &pins.of(index))?;
            if hook == Hook::Tcx {
                Hook::detach(link, point);
            }
        }
        match forward {
            Hook::Tcx => self.under_tcx.insert(index, link.into()),
            Hook::Clsact => self.under_tcx.remove(&index),
        };
        Ok(())
    }

    /// Ends this link's tcx attachments, but for those that are `wanted`.
    pub fn unpin_unwanted(&mut self, index: u32, wanted: Option<Hooks>) -> Result<(), Error> {
        if wanted.is_none_or(|hooks| hooks.forward != Hook::Tcx) {
            self.under_tcx.remove(&index);
            self.forward_pins.remove(index)?;
        }
        if wanted.is_none_or(|hooks| hooks.learn != Hook::Tcx) {
            self.learn_pins.remove(index)?;
        }
        if wanted.is_none_or(|hooks| hooks.wrap != Some(Hook::Tcx)) {
            self.wrap_pins.remove(index)?;
        }
        Ok(())
    }

    /// Ends every tcx attachment but those that are `wanted`, by the index of their link.
    pub fn retain(&mut self, wanted: impl Fn(u32) -> Option<Hooks>) -> Result<(), Error> {
        let forwards = |index| wanted(index).is_some_and(|hooks| hooks.forward == Hook::Tcx);
        self.under_tcx.retain(|&index, _| forwards(index));
        self.forward_pins.retain(forwards)?;
        self.wrap_pins.retain(|index| wanted(index).is_some_and(|hooks| hooks.wrap == Some(Hook::Tcx)))?;
        self.learn_pins.retain(|index| wanted(index).is_some_and(|hooks| hooks.learn == Hook::Tcx))
    }

    /// Removes the clsact filters, and says whether the link had any.
    pub fn detach(link: &str) -> bool {
        Hook::detach(link, FORWARD.1) | Hook::detach(link, WRAP.1) | Hook::detach(link, LEARN.1)
    }

    /// The links on which the forwarding program is under tcx, and is missing or has another program behind it.
    pub fn overtaken(&mut self) -> Result<Vec<u32>, Error> {
        let info = loaded(&mut self.object, FORWARD.0)?.info();
        let ours = info.map_err(Error::bpf("identify the fast path's program"))?.id();
        // The link may be gone.
        let is_overtaken = |link: &str| {
            SchedClassifier::query_tcx(link, Ingress).is_ok_and(|(_, all)| all.last().is_none_or(|it| it.id() != ours))
        };
        Ok(self.under_tcx.iter().filter(|(_, link)| is_overtaken(link)).map(|(&index, _)| index).collect())
    }

    /// Moves the forwarding program behind these links' other programs. An attachment ends a moment after its pin, so
    /// that takes two calls.
    pub fn move_last(&mut self, links: Vec<u32>) -> Result<(), Error> {
        let program = loaded(&mut self.object, FORWARD.0)?;
        for (&index, link) in self.under_tcx.iter().filter(|(index, _)| links.contains(index)) {
            match self.forward_pins.of(index) {
                pin if pin.exists() => self.forward_pins.remove(index)?,
                pin => Hook::Tcx.attach(program, link, FORWARD.1, &pin)?,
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
