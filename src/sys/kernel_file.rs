//! The small text files of `/proc` and `/sys`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Unlike `fs::read_to_string`, this does not ask for the size. These files have none, and race
/// detectors object to how the standard library remembers whether `statx` works.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    io::read_to_string(File::open(path).ok()?.take(u64::MAX)).ok()
}
