//! Each kernel's verifier has limits of its own, so `make test-matrix` and `make test-arm64` matter here.

use nodeweir_kernel::bpf::FlowCache;
use nodeweir_kernel::{Nftables, fast_path};
use nodeweir_lab::*;

#[test]
fn the_kernel_takes_the_programs_and_the_table() {
    let _lab = Lab::enter();
    FlowCache::is_supported().unwrap();
    Family::ALL.into_iter().for_each(|family| fast_path::is_supported(&Nftables::open().unwrap(), family).unwrap());
}
