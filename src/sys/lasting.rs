//! Strings for C callers that keep what they are given.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};

use super::pthread_mutex::PthreadMutex;

/// The text up to its first NUL. Each distinct one is kept for good.
pub fn c_str(text: &str) -> &'static CStr {
    static KEPT: PthreadMutex<BTreeSet<&'static CStr>> = PthreadMutex::new(BTreeSet::new());
    let text = CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default();
    KEPT.with(|kept| {
        let text = kept.get(text.as_c_str()).copied().unwrap_or_else(|| Box::leak(text.into()));
        kept.insert(text);
        text
    })
}
