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

// `FABRIC_1.10` is no default: a program that links against this library has the headers of 2.6.
export! {
    fi_fabric: "FABRIC_1.0" => super::fabric::fi_fabric::<0>;
    fi_fabric: ["FABRIC_1.1"] => super::fabric::fi_fabric::<1>;
    fi_fabric2: ["FABRIC_1.8"] => super::fabric::fi_fabric2;
    fi_dupinfo: "FABRIC_1.0" => super::getinfo::fi_dupinfo::<0>;
    fi_dupinfo: "FABRIC_1.1" => super::getinfo::fi_dupinfo::<1>;
    fi_dupinfo: "FABRIC_1.2" => super::getinfo::fi_dupinfo::<2>;
    fi_dupinfo: "FABRIC_1.3" => super::getinfo::fi_dupinfo::<3>;
    fi_dupinfo: "FABRIC_1.7" => super::getinfo::fi_dupinfo::<7>;
    fi_dupinfo: "FABRIC_1.8" => super::getinfo::fi_dupinfo::<8>;
    fi_dupinfo: ["FABRIC_1.9"] => super::getinfo::fi_dupinfo::<9>;
    fi_dupinfo: "FABRIC_1.10" => super::getinfo::fi_dupinfo::<10>;
    fi_freeinfo: "FABRIC_1.0" => super::getinfo::fi_freeinfo::<0>;
    fi_freeinfo: "FABRIC_1.1" => super::getinfo::fi_freeinfo::<1>;
    fi_freeinfo: "FABRIC_1.2" => super::getinfo::fi_freeinfo::<2>;
    fi_freeinfo: "FABRIC_1.3" => super::getinfo::fi_freeinfo::<3>;
    fi_freeinfo: "FABRIC_1.7" => super::getinfo::fi_freeinfo::<7>;
    fi_freeinfo: "FABRIC_1.8" => super::getinfo::fi_freeinfo::<8>;
    fi_freeinfo: ["FABRIC_1.9"] => super::getinfo::fi_freeinfo::<9>;
    fi_freeinfo: "FABRIC_1.10" => super::getinfo::fi_freeinfo::<10>;
    fi_getinfo: "FABRIC_1.0" => super::getinfo::fi_getinfo::<0>;
    fi_getinfo: "FABRIC_1.1" => super::getinfo::fi_getinfo::<1>;
    fi_getinfo: "FABRIC_1.2" => super::getinfo::fi_getinfo::<2>;
    fi_getinfo: "FABRIC_1.3" => super::getinfo::fi_getinfo::<3>;
    fi_getinfo: "FABRIC_1.7" => super::getinfo::fi_getinfo::<7>;
    fi_getinfo: "FABRIC_1.8" => super::getinfo::fi_getinfo::<8>;
    fi_getinfo: ["FABRIC_1.9"] => super::getinfo::fi_getinfo::<9>;
    fi_getinfo: "FABRIC_1.10" => super::getinfo::fi_getinfo::<10>;
    fi_freeparams: ["FABRIC_1.0"] => super::params::fi_freeparams;
    fi_getparams: ["FABRIC_1.0"] => super::params::fi_getparams;
    fi_log: ["FABRIC_1.0"] => weft_log;
    fi_log_enabled: ["FABRIC_1.0"] => super::log::fi_log_enabled;
    fi_log_ready: ["FABRIC_1.6"] => super::log::fi_log_ready;
    fi_open: ["FABRIC_1.5"] => super::open::fi_open;
    fi_param_define: ["FABRIC_1.0"] => weft_param_define;
    fi_param_get: ["FABRIC_1.0"] => super::params::fi_param_get;
    fi_param_set: ["WEFT_1.0"] => super::params::fi_param_set;
    fi_strerror: ["FABRIC_1.0"] => super::strerror::fi_strerror;
    fi_tostr: ["FABRIC_1.0"] => super::tostr::fi_tostr;
    fi_tostr_r: ["FABRIC_1.4"] => super::tostr::fi_tostr_r;
    fi_version: ["FABRIC_1.0"] => fi_version;
}

// The two halves of each variadic function: `variadic.c` formats, then calls back.
unsafe extern "C" {
    fn weft_log();
    fn weft_param_define();
}

/// Gives the C files the functions that they call.
macro_rules! hidden {
    ($($label:literal => $target:path;)*) => {$(stub!($label, concat!(".hidden ", $label), $target);)*};
}

hidden! {
    "weft_log_text" => super::log::log_text::<false>;
    "weft_param_define_text" => super::params::define_text;
    "weft_cq_sreadfrom_step" => super::cq::read_blocking;
    "weft_eq_sread_step" => super::event_queue::read_blocking;
    "weft_cntr_wait_step" => super::counter::wait_for;
    "weft_wait_step" => super::wait_set::wait;
    "weft_abandon_wait" => super::blocking::abandon;
}

extern "C" fn fi_version() -> u32 {
    crate::abi::API_VERSION
}
