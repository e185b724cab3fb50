//! The flow cache's programs, and the links that they are attached to.

use std::collections::HashMap;
use std::path::Path;

use aya::programs::TcAttachType::{Egress, Ingress};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use aya::{Ebpf, EbpfLoader};

use crate::Error;
use crate::bpf::Hook;
use crate::bpf::hook::{LinkPins, Place, loaded};

const FORWARD: (&str, Place) = ("nodeweir_fast", Place::LastOnIngress);
const LEARN: (&str, Place) = ("nodeweir_learn", Place::First(Egress));
const CLOCK: &str = "nodeweir_clock";

/// How the two programs are attached to a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hooks {
    pub learn: Hook,
    pub forward: Hook,
}

pub struct Programs {
    object: Ebpf,
    learn_pins: LinkPins,
    forward_pins: LinkPins,
    /// The names of the links on which the forwarding program is under tcx, by their index.
    under_tcx: HashMap<u32, String>,
}

/// Loads all programs at once, while the object still owns the maps that they refer to.
pub(super) fn load() -> Result<Ebpf, Error> {
    let object = EbpfLoader::new().btf(None).load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/fast_path")));
    let mut object = object.map_err(Error::bpf("create the fast path's maps"))?;
    [FORWARD.0, LEARN.0, CLOCK].into_iter().try_for_each(|name| loaded(&mut object, name).map(drop)).map(|()| object)
}

impl Programs {
    pub(super) fn new(object: Ebpf, pins: &Path) -> Result<Self, Error> {
        let (learn_pins, forward_pins) = (LinkPins::open(pins.join("learn"))?, LinkPins::open(pins.join("forward"))?);
        Ok(Self { object, learn_pins, forward_pins, under_tcx: HashMap::new() })
    }

    /// Replaces the programs that the link has, an earlier agent's included. Call [`retain`](Self::retain) afterwards.
    pub fn attach(&mut self, Hooks { learn, forward }: Hooks, index: u32, link: &str) -> Result<(), Error> {
        // The one that learns comes first, since it also ends the flows of a connection that closes.
        for ((name, place), hook, pins) in [(LEARN, learn, &self.learn_pins), (FORWARD, forward, &self.forward_pins)] {
            hook.attach(loaded(&mut self.object, name)?, link, place, &pins.of(index))?;
            if hook == Hook::Tcx {
                Hook::detach(link, place);
            }
        }
        match forward {
            Hook::Tcx => self.under_tcx.insert(index, link.into()),
            Hook::Clsact => self.under_tcx.remove(&index),
        };
        Ok(())
    }

    /// Ends every tcx attachment but those that are `wanted`, by the index of their link.
    pub fn retain(&mut self, wanted: impl Fn(u32) -> Option<Hooks>) -> Result<(), Error> {
        let forwards = |index| wanted(index).is_some_and(|hooks| hooks.forward == Hook::Tcx);
        self.under_tcx.retain(|&index, _| forwards(index));
        self.forward_pins.retain(forwards)?;
        self.learn_pins.retain(|index| wanted(index).is_some_and(|hooks| hooks.learn == Hook::Tcx))
    }

    /// Removes the clsact filters, and says whether the link had any.
    pub fn detach(link: &str) -> bool {
        Hook::detach(link, FORWARD.1) | Hook::detach(link, LEARN.1)
    }

    /// Moves the forwarding program behind the tcx programs that others have attached since. An attachment ends a
    /// moment after its pin, so that takes two calls.
    pub fn stay_last(&mut self) -> Result<(), Error> {
        let program = loaded(&mut self.object, FORWARD.0)?;
        let ours = program.info().map_err(Error::bpf("identify the fast path's program"))?.id();
        for (&index, link) in &self.under_tcx {
            // The link may be gone.
            let Ok((_, attached)) = SchedClassifier::query_tcx(link, Ingress) else { continue };
            match attached.iter().rev().position(|it| it.id() == ours) {
                Some(0) => {}
                Some(_) => self.forward_pins.retain(|pinned| pinned != index)?,
                None => Hook::Tcx.attach(program, link, FORWARD.1, &self.forward_pins.of(index))?,
            }
        }
        Ok(())
    }

    /// The low bits of the programs' clock.
    pub(super) fn ticks(&mut self) -> Result<u32, Error> {
        let options = TestRunOptions { data_in: Some(&[0; 64]), ..TestRunOptions::new() };
        let outcome = loaded(&mut self.object, CLOCK)?.test_run(options);
        Ok(outcome.map_err(Error::bpf("read the kernel's clock"))?.return_value)
    }
}
