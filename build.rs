//! Links the library as a versioned `libfabric.so.1` and compiles the entry points that must be C.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SONAME: &str = "libfabric.so.1";
const VARIADIC_SHIM: &str = "src/capi/variadic.c";
const CANCELLATION_SHIM: &str = "src/capi/cancellation.c";
const NEWEST_FABRIC_NODE: u32 = 10;

fn main() -> io::Result<()> {
    let out_dir = PathBuf::from(variable("OUT_DIR"));

    compile_shims()?;
    wrap_cancellation_points()?;

    let script = out_dir.join("libfabric.map");
    fs::write(&script, version_script())?;
    link_arg(&format!("-Wl,--version-script={}", script.display()));
    link_arg(&format!("-Wl,-soname,{SONAME}"));
    // The library's threads and exit hooks must survive dlclose.
    link_arg("-Wl,-z,nodelete");
    link_arg("-Wl,-z,defs");
    use_lld()?;
    link_soname(&out_dir)
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo did not set {name}"))
}

fn link_arg(argument: &str) {
    println!("cargo::rustc-cdylib-link-arg={argument}");
}

fn compile_shims() -> io::Result<()> {
    let shims = [VARIADIC_SHIM, CANCELLATION_SHIM];
    shims.iter().for_each(|shim| println!("cargo::rerun-if-changed={shim}"));
    match cc::Build::new().files(shims).flag("-fvisibility=hidden").try_compile("shims") {
        // `cargo check` for another target needs no C compiler. A link still fails, by `-z defs`.
        Err(error) if variable("HOST") != variable("TARGET") => {
            println!("cargo::warning=this target can be checked but not linked: {error}");
            Ok(())
        }
        other => other.map_err(io::Error::other),
    }
}

/// The linker does it, so that the calls of the standard library and of crates are covered too.
fn wrap_cancellation_points() -> io::Result<()> {
    let shim = fs::read_to_string(CANCELLATION_SHIM)?;
    let rows = shim.lines().filter(|line| line.starts_with("SHIELDED("));
    for name in rows.filter_map(|row| row.split(',').nth(1)) {
        println!("cargo::rustc-link-arg=-Wl,--wrap={}", name.trim());
    }
    Ok(())
}

/// Only declares the nodes: `src/capi/exports.rs` puts the symbols in them.
fn version_script() -> String {
    let later = (1..=NEWEST_FABRIC_NODE)
        .map(|minor| format!("FABRIC_1.{minor} {{ }} FABRIC_1.{};\n", minor - 1));
    format!("FABRIC_1.0 {{ }};\n{}WEFT_1.0 {{ }};\n", later.collect::<String>())
}

/// GNU ld refuses a second version script beside rustc's own. Prefers the toolchain's lld.
fn use_lld() -> io::Result<()> {
    let sysroot = Command::new(variable("RUSTC")).args(["--print", "sysroot"]).output()?.stdout;
    let bundled = Path::new(String::from_utf8_lossy(&sysroot).trim())
        .join("lib/rustlib")
        .join(variable("HOST"))
        .join("bin/gcc-ld");
    if bundled.is_dir() {
        link_arg(&format!("-B{}", bundled.display()));
    }
    link_arg("-fuse-ld=lld");
    Ok(())
}

/// Cargo writes only `libfabric.so`, three levels above `OUT_DIR`; the loader wants the SONAME.
fn link_soname(out_dir: &Path) -> io::Result<()> {
    let Some(profile_dir) = out_dir.ancestors().nth(3) else { return Ok(()) };
    match std::os::unix::fs::symlink("libfabric.so", profile_dir.join(SONAME)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}
