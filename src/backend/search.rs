//! Which files `FI_BACKEND=auto` stands for.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::elf;
use crate::sys::loader::{self, Library};

pub const FILE_NAME: &str = "libfabric.so.1";
/// Where the packages of AWS and HPE install it.
const VENDOR_DIRECTORIES: [&str; 2] = ["/opt/amazon/efa/lib*", "/opt/cray/libfabric/*/lib64"];

/// The files that exist, starting with the one that the program would have loaded without Weft.
pub fn candidates() -> Vec<PathBuf> {
    let is_system = |path: &PathBuf| {
        ["/lib", "/lib64", "/usr/lib", "/usr/lib64"].iter().any(|root| path.starts_with(root))
    };
    let (mut own, mut system) = (Vec::new(), Vec::new());
    for mut path in search_paths() {
        // The loader tries its cache before the directories that end every list.
        system.extend(
            path.split_off(path.iter().rposition(|it| !is_system(it)).map_or(0, |at| at + 1)),
        );
        own.extend(path);
    }
    let inside = |directories: Vec<PathBuf>| directories.into_iter().map(|it| it.join(FILE_NAME));
    let mut files: Vec<PathBuf> = Vec::new();
    for file in inside(own).chain(cached()).chain(inside(system)).chain(inside(of_vendors())) {
        if !files.contains(&file) && file.is_file() {
            files.push(file);
        }
    }
    files
}

/// That of each loaded object, with those first that are linked against libfabric.
fn search_paths() -> Vec<Vec<PathBuf>> {
    let mut objects = loader::objects();
    objects.sort_by_cached_key(|object| {
        let is_program = object.path.as_os_str().is_empty();
        let file = if is_program { Path::new("/proc/self/exe") } else { &object.path };
        !elf::needs(file, FILE_NAME).unwrap_or(false)
    });
    let libraries = objects.iter().filter_map(|object| Library::loaded(&object.path));
    libraries.map(Library::search_path).collect()
}

/// Every format of the cache keeps its paths as C strings.
fn cached() -> Vec<PathBuf> {
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let paths = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    paths.filter(|it| it.is_absolute() && it.ends_with(FILE_NAME)).map(PathBuf::from).collect()
}

/// The highest version of each comes first.
fn of_vendors() -> Vec<PathBuf> {
    let numbers = |path: &PathBuf| -> Vec<u64> {
        path.to_string_lossy().split(|it: char| !it.is_ascii_digit()).flat_map(str::parse).collect()
    };
    let expand = |pattern| {
        let mut found: Vec<_> = glob::glob(pattern).into_iter().flatten().flatten().collect();
        found.sort_by_key(|path| Reverse(numbers(path)));
        found
    };
    VENDOR_DIRECTORIES.into_iter().flat_map(expand).collect()
}
