//! Reading the process's environment. Nothing here changes it.

use std::ffi::OsString;

/// A set-user-id program gets no variables: they name files to write and libraries to load.
fn is_trusted() -> bool {
    // SAFETY: `getauxval` has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) == 0 }
}

pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|_| is_trusted())
}

/// Every variable whose name starts with `FI_`, in any letter case.
pub fn fabric_variables() -> Vec<(String, String)> {
    if !is_trusted() {
        return Vec::new();
    }
    let is_ours =
        |name: &[u8]| name.get(..3).is_some_and(|start| start.eq_ignore_ascii_case(b"FI_"));
    std::env::vars_os()
        .filter(|(name, _)| is_ours(name.as_encoded_bytes()))
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .collect()
}
