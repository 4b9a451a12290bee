//! The process's one store, filled from the environment and `libfabric.conf`.

use std::io;

use super::file::File;
use super::store::{Origin, Store};
use super::value::{Kind, Value};
use crate::sys::environment::fabric_variables;
use crate::sys::pthread_mutex::PthreadMutex;

pub const FILE_VARIABLE: &str = "FI_CONFIG_FILE";
pub const DEFAULT_FILE: &str = "/etc/libfabric.conf";

static STORE: PthreadMutex<Option<Store>> = PthreadMutex::new(None);

/// Only the first use reads the environment. After that, only `reread` does.
pub fn with_store<R>(body: impl FnOnce(&mut Store) -> R) -> R {
    STORE.with(|store| {
        body(store.get_or_insert_with(|| {
            let mut store = Store::default();
            reread(&mut store);
            store
        }))
    })
}

/// Reads the environment again, and the file if another one is now named.
pub fn reread(store: &mut Store) {
    store.environment = fabric_variables().into_iter().collect();
    let entries = store.entries(FILE_VARIABLE);
    let named = entries.iter().filter(|entry| entry.origin != Origin::File);
    let path = match named.filter_map(|entry| entry.value(Kind::Text)).next() {
        Some(Value::Text(path)) => path,
        _ => DEFAULT_FILE.into(),
    };
    if path == store.file_path {
        return;
    }
    store.file = match File::read(&path) {
        Ok(file) => file,
        Err(error) if error.kind() == io::ErrorKind::NotFound && path == DEFAULT_FILE => {
            File::default()
        }
        Err(error) => File { faults: vec![format!("cannot be read: {error}")], ..File::default() },
    };
    store.file_path = path;
}
