//! The fuzz target for `libfabric.conf` and the values in it.

use super::file::File;
use super::value::{Kind, NameFilter, Value};

pub fn file(bytes: &[u8]) {
    for (name, (text, _)) in File::parse(bytes).values {
        // Both are handed to C as strings.
        assert!(!name.contains('\0') && !text.contains(['\0', '\n', '\r']));
        NameFilter::new(Some(&text)).admits(&name);
        for (kind, allowed) in [
            (Kind::Bool, 0..=1),
            (Kind::Int(-5, i32::MAX), -5..=i32::MAX.into()),
            (Kind::Time("seconds"), 0..=i32::MAX.into()),
            (Kind::Size, 0..=usize::MAX as i128),
            (Kind::Choice(&["no", "maybe", "yes"]), 0..=2),
        ] {
            if let Some(value) = kind.parse(&text) {
                assert!(matches!(value, Value::Number(number) if allowed.contains(&number)));
            }
        }
    }
}
