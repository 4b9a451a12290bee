//! Every symbol that the library exports, with its versions.
//!
//! `#[no_mangle]` would leak an unversioned name, so each version is a jump to an ordinary function.

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {target}"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        // `hint 34` is `bti c`, spelt so that any assembler takes it.
        "hint 34; b {target}"
    };
}

/// Defines `$label` as a jump to `$target`, and applies `$directive` to it.
macro_rules! stub {
    ($label:expr, $directive:expr, $target:path) => {
        std::arch::global_asm!(
            concat!(".pushsection .text.", $label, ",\"ax\",%progbits"),
            ".p2align 2",
            concat!(".globl ", $label),
            concat!(".type ", $label, ",%function"),
            concat!($label, ":"),
            jump!(),
            concat!(".size ", $label, ", . - ", $label),
            $directive,
            ".popsection",
            target = sym $target,
        );
    };
}

/// A row is `name: older versions [default version] => function`; either list may be absent.
macro_rules! export {
    ($($name:ident: $($older:literal)* $([$default:literal])? => $target:path;)*) => {$(
        $(export!(@one $name, "@", $older, $target);)*
        $(export!(@one $name, "@@", $default, $target);)?
    )*};
    (@one $name:ident, $at:literal, $node:literal, $target:path) => {
        stub!(
            concat!("weft.", stringify!($name), ".", $node),
            concat!(".symver weft.", stringify!($name), ".", $node, ", ", stringify!($name), $at, $node),
            $target
        );
    };
}

export! {
    fi_strerror: ["FABRIC_1.0"] => super::strerror::fi_strerror;
    fi_tostr: ["FABRIC_1.0"] => super::tostr::fi_tostr;
    fi_tostr_r: ["FABRIC_1.4"] => super::tostr::fi_tostr_r;
    fi_version: ["FABRIC_1.0"] => fi_version;
}

extern "C" fn fi_version() -> u32 {
    crate::abi::API_VERSION
}
