//! Sets `cfg(loom)` for this package alone, so that nothing else is built again.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(loom)");
    println!("cargo::rustc-cfg=loom");
}
