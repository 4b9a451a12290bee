//! `fi_strerror`.

use std::ffi::{CStr, CString, c_char, c_int};

use crate::abi::*;
use crate::sys::once::Once;

/// The text for a code of either sign. It lives as long as the process, unlike `strerror`'s.
pub fn describe(code: i32) -> &'static CStr {
    match code.saturating_abs() {
        code if code < FI_ERRNO_OFFSET => system_text(code),
        FI_ETOOSMALL => c"Provided buffer is too small",
        FI_EOPBADSTATE => c"Operation not permitted in current state",
        FI_EAVAIL => c"Error available",
        FI_EBADFLAGS => c"Flags not supported",
        FI_ENOEQ => c"Missing or unavailable event queue",
        FI_EDOMAIN => c"Invalid resource domain",
        FI_ENOCQ => c"Missing or unavailable completion queue",
        FI_ECRC => c"CRC error",
        FI_ETRUNC => c"Truncation error",
        FI_ENOKEY => c"Required key not available",
        FI_ENOAV => c"Missing or unavailable address vector",
        FI_EOVERRUN => c"Queue has been overrun",
        FI_ENORX => c"Receiver not ready, no receive buffers available",
        FI_ENOMR => c"Memory registration limit exceeded",
        FI_EFIREWALLADDR => c"Host address unreachable due to firewall",
        _ => c"Unspecified error",
    }
}

fn system_text(code: i32) -> &'static CStr {
    const COUNT: usize = FI_ERRNO_OFFSET as usize;
    static TEXTS: [Once<CString>; COUNT] = [const { Once::new() }; COUNT];
    TEXTS[code as usize].get_or_init(|| {
        let mut text = [0u8; 256];
        // SAFETY: the call writes within the length given. It also words an unknown code.
        unsafe { libc::strerror_r(code, text.as_mut_ptr().cast(), text.len()) };
        CStr::from_bytes_until_nul(&text).unwrap_or_default().into()
    })
}

pub extern "C" fn fi_strerror(code: c_int) -> *const c_char {
    describe(code).as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_sign_gives_the_same_text() {
        assert_eq!(describe(FI_EINVAL), c"Invalid argument");
        assert_eq!(describe(-FI_EINVAL), c"Invalid argument");
        assert_eq!(describe(-FI_ETRUNC), c"Truncation error");
    }

    #[test]
    fn every_fabric_code_has_its_own_text() {
        let texts: std::collections::HashSet<_> = (FI_EOTHER..FI_ERRNO_MAX).map(describe).collect();
        assert_eq!(texts.len(), (FI_ERRNO_MAX - FI_EOTHER) as usize);
    }

    #[test]
    fn unknown_codes_still_have_text() {
        assert_eq!(describe(i32::MIN), describe(FI_EOTHER));
        assert!(!describe(FI_ERRNO_OFFSET - 1).is_empty());
    }
}
