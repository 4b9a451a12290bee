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

    /// Whether this build has the provider's link.
    pub const fn is_built(self) -> bool {
        cfg!(feature = "verbs") || !matches!(self, Self::Verbs)
    }
}

/// Names of libfabric's that programs and job scripts ask for, and the provider that serves each.
pub const ALIASES: [(&str, Provider); 6] = [
    ("verbs;ofi_rxm", Provider::Verbs),
    ("tcp;ofi_rxm", Provider::Tcp),
    ("net", Provider::Tcp),
    ("net;ofi_rxm", Provider::Tcp),
    ("sockets", Provider::Tcp),
    ("udp;ofi_rxd", Provider::Tcp),
];

/// Every name that a built-in provider goes by.
pub fn names() -> impl Iterator<Item = (&'static str, Provider)> {
    Provider::ALL.into_iter().map(|provider| (provider.name(), provider)).chain(ALIASES)
}

/// Finds a name in any letter case, and with its layers in either order.
pub fn named(name: &str) -> Option<(&'static str, Provider)> {
    let reversed = name.rsplit(';').collect::<Vec<_>>().join(";");
    names().find(|(known, _)| [name, &reversed].iter().any(|it| it.eq_ignore_ascii_case(known)))
}

/// The part of a name like `tcp;ofi_rxm` that the layers stand on.
pub fn core_of(name: &str) -> &str {
    name.split(';').find(|part| !is_layer(part)).unwrap_or(name)
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
