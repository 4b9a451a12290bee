//! Fuzz targets: functions that take any bytes, and panic only on a fault. `scripts/fuzz` runs them.

use crate::address::Address;
use crate::{config, link, proto};

type Target = fn(&[u8]);

const TARGETS: &[(&str, Target)] = &[
    ("address", address),
    ("configuration", config::fuzz::file),
    ("frames", proto::simulation::fuzz::frames),
    ("handshake", link::fuzz_handshake),
    ("ring", link::fuzz_ring),
];

/// Whatever is accepted means the same peer in each of its forms.
fn address(bytes: &[u8]) {
    if let Ok(address) = Address::from_bytes(bytes) {
        assert_eq!(Address::from_bytes(&address.to_bytes()).as_ref(), Ok(&address));
        let text = address.to_string();
        assert!(text.len() < crate::limits::ADDRESS_SIZE);
        assert_eq!(Address::parse(&text), Ok(address));
    }
}

/// # Safety
/// `bytes` points to `len` readable bytes.
#[cfg(fuzzing)]
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn run_one_input(bytes: *const u8, len: usize) -> i32 {
    static CHOSEN: std::sync::LazyLock<Target> = std::sync::LazyLock::new(|| {
        let wanted = std::env::var("WEFT_FUZZ_TARGET").unwrap_or_default();
        TARGETS.iter().find(|(name, _)| *name == wanted).expect("no such fuzz target").1
    });
    // SAFETY: the caller's promise.
    CHOSEN(unsafe { std::slice::from_raw_parts(bytes, len) });
    0
}

#[test]
fn every_target_survives_seeded_input() {
    let dictionary = include_str!("words.txt").lines().map(|line| line.trim_matches('"'));
    let words: Vec<&str> = dictionary.filter(|word| !word.contains('\\')).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut input = Vec::new();
        for _ in 0..random.usize(..120) {
            match random.u8(..8) {
                0 => input.extend(random.choice(&words).unwrap().bytes()),
                1 => input.push(random.u8(..)),
                _ => input.push(random.u8(..16)),
            }
        }
        TARGETS.iter().for_each(|(_, target)| target(&input));
    }
}
