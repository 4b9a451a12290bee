//! Which files `FI_PROVIDER_PATH` stands for.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::config::log::{Core, log};

/// Providers that vendors ship as `libNAME-fi.so` on the loader's path.
const VENDOR_PROVIDERS: [&str; 8] = ["efa", "psm2", "opx", "usnic", "cxi", "psm3", "ucx", "lpp"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// It wins over any other provider of its name.
    Preferred,
    Found,
    /// Its absence is no fault.
    Guessed,
}

pub struct SearchPath {
    pub candidates: Vec<(PathBuf, Standing)>,
    /// Of two providers with one name, the first one found wins, not the newer.
    pub ranks_by_discovery: bool,
}

impl SearchPath {
    pub fn parse(list: &str) -> Self {
        let mut candidates = Vec::new();
        for item in list.trim_start_matches('@').split(':').filter(|item| !item.is_empty()) {
            match item.strip_prefix('+') {
                Some(file) if file.starts_with('/') => {
                    candidates.push((file.into(), Standing::Preferred));
                }
                Some(file) => {
                    log!(Warn, Core, Core, "FI_PROVIDER_PATH: +{file} must be a full path")
                }
                None => match scan(Path::new(item)) {
                    Ok(found) => candidates.extend(found),
                    Err(error) => log!(Warn, Core, Core, "FI_PROVIDER_PATH: {item}: {error}"),
                },
            }
        }
        Self { candidates, ranks_by_discovery: list.starts_with('@') }
    }

    /// The loader's path, then the directory `libfabric` beside this library.
    pub fn usual(library: Option<&Path>) -> Self {
        let guess = |name| (format!("lib{name}-fi.so").into(), Standing::Guessed);
        let mut candidates = Vec::from(VENDOR_PROVIDERS.map(guess));
        let beside = library.and_then(|library| scan(&library.with_file_name("libfabric")).ok());
        candidates.extend(beside.unwrap_or_default());
        Self { candidates, ranks_by_discovery: false }
    }
}

/// In reverse alphabetical order, as libfabric has it.
fn scan(directory: &Path) -> io::Result<Vec<(PathBuf, Standing)>> {
    let mut paths: Vec<PathBuf> = fs::read_dir(directory)?.flatten().map(|it| it.path()).collect();
    paths.retain(|path| path.as_os_str().as_encoded_bytes().ends_with(b"fi.so"));
    paths.sort();
    Ok(paths.into_iter().rev().map(|path| (path, Standing::Found)).collect())
}
