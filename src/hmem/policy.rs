//! The precedence rules of the GPU settings. Nothing here does I/O or keeps state.
#![forbid(unsafe_code)]

use super::vendor::Vendor;
use crate::abi::{FI_HMEM_P2P_DISABLED, FI_HMEM_P2P_ENABLED, FI_HMEM_P2P_REQUIRED};
use crate::error::{Error, Result};
use crate::mem::nic_copy::GpuAccess;

/// `P2p` is every vendor's, and those that name none are CUDA's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    ApiPermitted,
    P2p,
    MappedCopy,
    Dmabuf,
    SyncMemops,
    RocrApiPermitted,
    RocrDmabuf,
}

impl Setting {
    pub const ALL: [Self; 7] = [
        Self::ApiPermitted,
        Self::P2p,
        Self::MappedCopy,
        Self::Dmabuf,
        Self::SyncMemops,
        Self::RocrApiPermitted,
        Self::RocrDmabuf,
    ];

    pub const fn default_value(self) -> i32 {
        if matches!(self, Self::P2p) { FI_HMEM_P2P_ENABLED } else { 1 }
    }

    /// How a value is written in the setting's variable, or `None` if it is no value of it.
    pub fn text(self, value: i32) -> Option<&'static str> {
        let texts: &[_] = match self {
            Self::P2p => &["enabled", "required", "preferred", "disabled"],
            _ => &["0", "1"],
        };
        texts.get(usize::try_from(value).ok()?).copied()
    }

    /// A ban binds every level below it. Any other value is only their default.
    pub fn is_ban(self, value: i32) -> bool {
        match self {
            Self::P2p => value == FI_HMEM_P2P_DISABLED,
            Self::SyncMemops => false,
            _ => value == 0,
        }
    }

    pub fn bans_calls(self, value: i32) -> bool {
        self.is_ban(value) && Vendor::ALL.iter().any(|vendor| vendor.api() == self)
    }

    pub fn concerns(self, vendor: Vendor) -> bool {
        match self {
            Self::P2p => true,
            Self::RocrApiPermitted | Self::RocrDmabuf => vendor == Vendor::Rocr,
            _ => vendor == Vendor::Cuda,
        }
    }

    /// Whether a value takes away one of the ways to move device memory.
    pub fn restricts(self, value: i32) -> bool {
        self.is_ban(value) || (self == Self::P2p && value == FI_HMEM_P2P_REQUIRED)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
    Program,
    Admin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Process,
    Domain,
    Endpoint,
}

/// The process-wide value, from what was written in the variables that bear on a setting.
pub fn process_value(setting: Setting, written: &[(i32, Origin)]) -> (i32, Origin) {
    let rank = |&(value, origin): &(i32, Origin)| (origin as u8, setting.is_ban(value));
    written.iter().copied().max_by_key(rank).unwrap_or((setting.default_value(), Origin::Default))
}

/// Whether the program may write a process-wide value, or withdraw its own with `None`.
pub fn check_process_change(
    setting: Setting,
    (in_force, origin): (i32, Origin),
    wanted: Option<i32>,
) -> Result<()> {
    let lifts = setting.is_ban(in_force) && wanted != Some(in_force);
    // What the administrator overrides is accepted, so that an `export` aborts no program.
    if lifts && origin == Origin::Program { Err(Error::PERM) } else { Ok(()) }
}

/// Whether a domain's or an endpoint's own value counts, given the one in force above it.
pub fn may_differ(setting: Setting, above: i32) -> bool {
    !setting.is_ban(above)
}

/// Whether a domain or an endpoint may take a value.
pub fn check_object_change(level: Level, setting: Setting, above: i32, wanted: i32) -> Result<()> {
    match level {
        _ if wanted == above || may_differ(setting, above) => Ok(()),
        Level::Endpoint => Err(Error::OPNOTSUPP),
        _ => Err(Error::PERM),
    }
}

/// What could move device memory if the settings allowed it, besides staging.
#[derive(Clone, Copy, Debug)]
pub struct Means {
    pub vendor: Vendor,
    pub mapped_copy: bool,
    /// There is IPC, and a link to local peers.
    pub peer_copy: bool,
    /// The program gave its own copy functions, which replace every other way.
    pub own_copies: bool,
}

/// Whether the settings leave a way to move device memory. `card` comes last, because it opens the
/// RDMA device to learn what that can reach.
pub fn has_way(
    value_of: impl Fn(Setting) -> i32,
    means: Means,
    card: impl FnOnce() -> GpuAccess,
) -> bool {
    let permits = |setting: Setting| !setting.is_ban(value_of(setting));
    if value_of(Setting::P2p) == FI_HMEM_P2P_REQUIRED {
        return permits(means.vendor.api()) && means.peer_copy && !means.own_copies;
    }
    means.own_copies
        || permits(means.vendor.api())
        || (permits(Setting::MappedCopy) && means.mapped_copy)
        || card_serves(&value_of, means.vendor, card)
}

/// Whether the settings let a card register a vendor's memory in a way that it can.
pub fn card_serves(
    value_of: impl Fn(Setting) -> i32,
    vendor: Vendor,
    card: impl FnOnce() -> GpuAccess,
) -> bool {
    let permits = |setting: Setting| !setting.is_ban(value_of(setting));
    let reaches = |card: GpuAccess| card.peer_memory || (card.dmabuf && permits(vendor.dmabuf()));
    permits(Setting::P2p) && reaches(card())
}

#[cfg(test)]
mod tests {
    use super::Origin::{Admin, Program};
    use super::Setting::{ApiPermitted, Dmabuf, P2p, SyncMemops};
    use super::*;

    #[test]
    fn the_administrator_decides_and_a_ban_wins_among_equals() {
        assert_eq!(process_value(ApiPermitted, &[]), (1, Origin::Default));
        let written = [(FI_HMEM_P2P_REQUIRED, Admin), (FI_HMEM_P2P_DISABLED, Program)];
        assert_eq!(process_value(P2p, &written), (FI_HMEM_P2P_REQUIRED, Admin));
        let written = [(FI_HMEM_P2P_DISABLED, Admin), (FI_HMEM_P2P_REQUIRED, Admin)];
        assert_eq!(process_value(P2p, &written), (FI_HMEM_P2P_DISABLED, Admin));
    }

    #[test]
    fn only_the_programs_own_ban_refuses_a_process_wide_change() {
        assert_eq!(check_process_change(ApiPermitted, (0, Program), Some(1)), Err(Error::PERM));
        assert_eq!(check_process_change(ApiPermitted, (0, Program), None), Err(Error::PERM));
        assert_eq!(check_process_change(ApiPermitted, (0, Program), Some(0)), Ok(()));
        assert_eq!(check_process_change(ApiPermitted, (0, Admin), Some(1)), Ok(()));
        assert_eq!(check_process_change(SyncMemops, (0, Program), Some(1)), Ok(()));
    }

    const UNASKED: fn() -> GpuAccess = || panic!("the card was opened");

    #[test]
    fn required_needs_a_peer_copy_and_the_calls_that_make_it() {
        let required = |api| move |setting| if setting == P2p { FI_HMEM_P2P_REQUIRED } else { api };
        let local =
            Means { vendor: Vendor::Cuda, peer_copy: true, mapped_copy: true, own_copies: false };
        assert!(has_way(required(1), local, UNASKED));
        assert!(!has_way(required(0), local, UNASKED));
        assert!(!has_way(required(1), Means { peer_copy: false, ..local }, UNASKED));
    }

    #[test]
    fn the_card_is_asked_only_when_nothing_else_is_left() {
        let bare =
            Means { vendor: Vendor::Cuda, peer_copy: true, mapped_copy: false, own_copies: false };
        let banning = |banned: &'static [Setting]| {
            move |setting: Setting| match setting {
                _ if !banned.contains(&setting) => setting.default_value(),
                P2p => FI_HMEM_P2P_DISABLED,
                _ => 0,
            }
        };
        let by_dmabuf = || GpuAccess { dmabuf: true, peer_memory: false };
        let by_address = || GpuAccess { dmabuf: false, peer_memory: true };
        assert!(has_way(banning(&[]), bare, UNASKED));
        assert!(has_way(banning(&[ApiPermitted]), bare, by_dmabuf));
        assert!(!has_way(banning(&[ApiPermitted, Dmabuf]), bare, by_dmabuf));
        assert!(has_way(banning(&[ApiPermitted, Dmabuf]), bare, by_address));
        assert!(!has_way(banning(&[ApiPermitted, P2p]), bare, UNASKED));
    }
}
