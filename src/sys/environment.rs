//! Reading the process's environment. Nothing here changes it.

/// Every variable whose name starts with `FI_`, in any letter case.
///
/// A set-user-id program gets none: they name files to write and libraries to load.
pub fn fabric_variables() -> Vec<(String, String)> {
    // SAFETY: `getauxval` has no preconditions.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return Vec::new();
    }
    let is_ours =
        |name: &[u8]| name.get(..3).is_some_and(|start| start.eq_ignore_ascii_case(b"FI_"));
    std::env::vars_os()
        .filter(|(name, _)| is_ours(name.as_encoded_bytes()))
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .collect()
}
