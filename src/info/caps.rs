//! Which capabilities an answer carries.

use crate::abi::*;

const MESSAGING: u64 = FI_MSG | FI_TAGGED;
const MESSAGING_MODIFIERS: u64 = FI_SEND | FI_RECV;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
const ONE_SIDED_MODIFIERS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// Every kind of transfer, in both directions.
pub const TRANSFERS: u64 = MESSAGING | MESSAGING_MODIFIERS | ONE_SIDED | ONE_SIDED_MODIFIERS;

const DIRECTED_RECEIVES: u64 = FI_DIRECTED_RECV | FI_TAGGED_DIRECTED_RECV | FI_EXACT_DIRECTED_RECV;
const SOURCES: u64 = FI_SOURCE | FI_SOURCE_ERR;
/// Those that concern addresses, which a connected endpoint does not use.
pub const ADDRESSING: u64 =
    DIRECTED_RECEIVES | SOURCES | FI_NAMED_RX_CTX | FI_SHARED_AV | FI_AV_USER_ID | FI_COLLECTIVE;

/// Granted unasked, as they cost nothing.
const FREE: u64 = FI_MULTI_RECV | FI_FENCE | FI_LOCAL_COMM | FI_REMOTE_COMM;

/// Left out even of the answer to "everything": they change what calls mean or cost, and MPICH
/// asks for whatever that answer holds.
const ONLY_ON_REQUEST: u64 =
    FI_XPU_TRIGGER | FI_COLLECTIVE | FI_EXACT_DIRECTED_RECV | FI_SOURCE_ERR | FI_AV_USER_ID;

const BOTH_CONTEXTS: u64 =
    MESSAGING | ONE_SIDED | FI_HMEM | FI_COLLECTIVE | FI_TRIGGER | FI_XPU_TRIGGER;
const TRANSMIT: u64 =
    BOTH_CONTEXTS | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_MULTICAST | FI_NAMED_RX_CTX;
const TARGET: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE | FI_RMA_EVENT;
const RECEIVE: u64 = BOTH_CONTEXTS | TARGET | SOURCES | FI_RECV | FI_MULTI_RECV | FI_DIRECTED_RECV;
/// Programs that predate these bits reject them in `rx_attr`, so it has them only on request.
const NEWER_RECEIVE: u64 = FI_TAGGED_MULTI_RECV | FI_TAGGED_DIRECTED_RECV | FI_EXACT_DIRECTED_RECV;
const DOMAIN: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV | FI_AV_USER_ID;

/// Adds the modifiers that are implied when a kind of transfer names none.
pub fn with_implied_modifiers(caps: u64) -> u64 {
    let implied = |kinds, modifiers| {
        if caps & kinds != 0 && caps & modifiers == 0 { modifiers } else { 0 }
    };
    caps | implied(MESSAGING | FI_COLLECTIVE, MESSAGING_MODIFIERS)
        | implied(ONE_SIDED, ONE_SIDED_MODIFIERS)
}

pub(super) struct Granted {
    pub all: u64,
    pub transmit: u64,
    pub receive: u64,
    pub domain: u64,
}

/// `asked` must be part of `offered`.
pub(super) fn grant(offered: u64, asked: u64) -> Granted {
    let wanted = if asked & !DOMAIN == 0 {
        !ONLY_ON_REQUEST
    } else if asked & (MESSAGING | ONE_SIDED | FI_COLLECTIVE) == 0 {
        FREE | MESSAGING | ONE_SIDED
    } else {
        FREE
    };
    let all = with_implied_modifiers(asked | wanted & offered) & offered;
    Granted {
        all,
        transmit: all & TRANSMIT,
        receive: all & RECEIVE | asked & NEWER_RECEIVE,
        domain: all & DOMAIN,
    }
}
