//! Builds the eBPF programs, which the library embeds.

use aya_build::{Package, Toolchain};

fn main() -> aya_build::Result<()> {
    // The programs are linted on their own, and clippy needs only something to embed.
    if cfg!(clippy) {
        let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
        return Ok(["dns", "egress", "fast_path", "guard", "isolation", "sources"]
            .iter()
            .try_for_each(|name| std::fs::write(out.join(name), []))?);
    }
    // Building `core` for the BPF target is an unstable feature of cargo.
    #[allow(unsafe_code)]
    // SAFETY: no other thread exists yet.
    unsafe {
        std::env::set_var("RUSTC_BOOTSTRAP", "1");
        // Unlike the agent, the programs are built for speed.
        std::env::set_var("CARGO_PROFILE_RELEASE_OPT_LEVEL", "3");
        std::env::set_var("CARGO_PROFILE_RELEASE_LTO", "false");
    }
    println!("cargo:rerun-if-changed=../../ebpf/common");
    let toolchain = std::env::var("RUSTUP_TOOLCHAIN").unwrap_or_else(|_| "stable".into());
    let package = Package { name: "nodeweir-ebpf", root_dir: "../../ebpf/programs", ..Package::default() };
    aya_build::build_ebpf([package], Toolchain::Custom(&toolchain))
}
