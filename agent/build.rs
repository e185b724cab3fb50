fn main() {
    // The loader reads all relocations, so they stay resident. Packed, they take half a mebibyte less.
    println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    println!("cargo::rerun-if-changed=build.rs");
}
