//! The built-in providers: each is a name for a choice of links.
#![forbid(unsafe_code)]

use std::fmt;

use crate::abi::{FI_MAJOR_VERSION, FI_MINOR_VERSION, version};

/// libfabric numbers its providers after its own release.
pub const PROVIDER_VERSION: u32 = version(FI_MAJOR_VERSION * 100 + FI_MINOR_VERSION, 0);

/// Whether this part of a name like `tcp;ofi_rxm` is a provider that needs another beneath it.
pub fn is_layer(part: &str) -> bool {
    let prefix = part.get(..4).unwrap_or_default();
    prefix.eq_ignore_ascii_case("ofi_") || prefix.eq_ignore_ascii_case("off_")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Provider {
    Hybrid,
    Verbs,
    Tcp,
    Shm,
    Udp,
}

impl Provider {
    /// In the order of `fi_getinfo`'s answers.
    pub const ALL: [Self; 5] = [Self::Hybrid, Self::Verbs, Self::Tcp, Self::Shm, Self::Udp];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Hybrid => "hybrid",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::Shm => "shm",
            Self::Udp => "udp",
        }
    }

    /// libfabric's name for reliable endpoints layered over this provider. Programs ask for it.
    pub const fn layered_name(self) -> Option<&'static str> {
        match self {
            Self::Verbs => Some("verbs;ofi_rxm"),
            Self::Tcp => Some("tcp;ofi_rxm"),
            Self::Hybrid | Self::Shm | Self::Udp => None,
        }
    }

    /// Takes either name, in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        let is_it = |known: &str| known.eq_ignore_ascii_case(name);
        Self::ALL.into_iter().find(|it| is_it(it.name()) || it.layered_name().is_some_and(is_it))
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
