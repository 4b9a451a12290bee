//! Why an offer does not answer a request.

use std::fmt::Display;

use crate::abi::names::Names;
use crate::config::value::NameFilter;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(pub String);

impl Refusal {
    pub fn differs(field: &str, asked: impl Display, offered: impl Display) -> Self {
        Self(format!("{field}: asked {asked}, offered {offered}"))
    }

    pub fn left_out(filter: &NameFilter) -> Self {
        Self(format!("left out by FI_PROVIDER={filter}"))
    }

    pub(super) fn value(field: &str, names: &Names, asked: u32, offered: u32) -> Self {
        Self::differs(field, names.value(asked), names.value(offered))
    }

    /// Names the flags that were asked for and are not offered.
    pub(super) fn flags(field: &str, names: &Names, asked: u64, offered: u64) -> Self {
        Self::differs(field, spell(names, asked & !offered), spell(names, offered))
    }

    /// Names the modes that the provider needs and the hints do not allow.
    pub(super) fn needs(field: &str, names: &Names, asked: u64, needed: u64) -> Self {
        Self(format!("{field}: asked {}, but needs {}", spell(names, asked), spell(names, needed)))
    }
}

fn spell(names: &Names, flags: u64) -> String {
    match names.flags(flags) {
        _ if flags == 0 => "none".into(),
        text if text.is_empty() => format!("{flags:#x}"),
        text => text.replace(", ", "|"),
    }
}
