//! The first thing that each side of a lane says.
#![forbid(unsafe_code)]

use std::mem::offset_of;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use super::api::{Identity, LaneError, Shard, Violation};
use crate::address::Address;
use crate::error::Error;
use crate::limits::{ADDRESS_SIZE, SHARDS};

/// Raised with any change to frames, rings or this hello. The magic and the version stay first.
pub const WIRE_VERSION: u16 = 9;
const MAGIC: &[u8; 4] = b"WEFT";

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Wire {
    magic: [u8; 4],
    version: U16,
    refusal: u8,
    detail: u8,
    incarnation: U64,
    nonce: Nonce,
    proof: Proof,
    whereabouts: Whereabouts,
    address: [u8; ADDRESS_SIZE],
}

/// Up to here, a hello says only what speaks and whether it refuses.
pub const PREAMBLE_SIZE: usize = offset_of!(Wire, detail);
pub const HELLO_SIZE: usize = size_of::<Wire>();

/// The error that `Refusal::Enquiry` is read as.
pub const ENQUIRY: Error = Error::NOMSG;
/// Likewise for `Refusal::Rejoin`.
pub const REJOIN: Error = Error::ISCONN;

/// In `Hello::detail`: the socket is for a lane that exists.
pub const JOIN: u8 = 2;
const SHARD_SHIFT: u32 = 2;
const _: () = assert!(SHARDS << SHARD_SHIFT <= 1 << u8::BITS);

/// The part of a tcp hello's `detail` that names the shard which is called.
pub fn calling(shard: Shard) -> u8 {
    shard << SHARD_SHIFT
}

/// Whether these bytes have our magic and version, as far as they go.
pub fn may_start_hello(start: &[u8]) -> bool {
    start.iter().zip(&preamble()[..offset_of!(Wire, refusal)]).all(|(theirs, ours)| theirs == ours)
}

/// The shard that is called, if these bytes are the start of a hello.
pub fn called(start: &[u8]) -> Option<Shard> {
    let detail = start.get(offset_of!(Wire, detail)).filter(|_| may_start_hello(start));
    detail.map(|detail| detail >> SHARD_SHIFT)
}

pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];
pub type Whereabouts = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub identity: Identity,
    /// On shm, the doorbell bit that stands for this lane. On tcp, whether there is a secret, `JOIN` and `calling`.
    pub detail: u8,
    pub nonce: Nonce,
    pub proof: Proof,
    /// On shm, where its memory can be opened. On tcp, the address of its own end of the connection,
    /// or the lane that it joins.
    pub whereabouts: Whereabouts,
}

/// What the listening side answers in place of a hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Protocol = 1,
    Secret = 2,
    Resources = 3,
    User = 4,
    /// There is no such lane to join.
    Unknown = 5,
    Context = 6,
    /// No refusal, but a caller that has a further carrier for a verbs lane.
    Rejoin = 13,
    LockedMemory = 14,
    /// No refusal, but a caller that wants only the endpoint's verbs address.
    Enquiry = 15,
}

impl Refusal {
    /// The refusal that tells a peer about our own fault with it.
    pub fn of(fault: &LaneError) -> Self {
        match fault.error {
            Error::KEYREJECTED => Self::Secret,
            Error::MFILE | Error::NOMEM => Self::Resources,
            Error::ACCES => Self::User,
            _ => Self::Protocol,
        }
    }

    pub fn encode(self) -> [u8; HELLO_SIZE] {
        self.encode_for(0)
    }

    /// For one that is a request.
    pub fn encode_for(self, shard: Shard) -> [u8; HELLO_SIZE] {
        transmute!(Wire { refusal: self as u8, detail: calling(shard), ..blank() })
    }

    fn explain(code: u8) -> LaneError {
        let is = |refusal: Self| code == refusal as u8;
        if is(Self::Secret) {
            wrong_secret()
        } else if is(Self::Resources) {
            let cause = "it is out of file descriptors (ulimit -n) or memory";
            LaneError::new(Error::CONNREFUSED, cause)
        } else if is(Self::User) {
            another_user()
        } else if is(Self::Unknown) {
            unknown_lane()
        } else if is(Self::Context) {
            LaneError::new(
                Error::CONNREFUSED,
                "it has no such receive context, or FI_SEP_SHARDS differs",
            )
        } else if is(Self::Rejoin) {
            LaneError::new(REJOIN, "it asked to resume a verbs connection")
        } else if is(Self::LockedMemory) {
            LaneError::new(Error::CONNREFUSED, "it is out of locked memory (ulimit -l)")
        } else if is(Self::Enquiry) {
            LaneError::new(ENQUIRY, "it asked for our verbs address")
        } else {
            LaneError::new(Error::PROTO, "it did not understand our greeting")
        }
    }
}

pub fn wrong_secret() -> LaneError {
    let cause = "the two sides' job secrets (auth_key or FI_TCP_SECRET) differ";
    LaneError::new(Error::KEYREJECTED, cause)
}

pub fn unknown_lane() -> LaneError {
    LaneError::new(Error::CONNREFUSED, "it no longer knows the connection")
}

pub fn another_user() -> LaneError {
    let cause = "it belongs to another user, and shared memory is for one user only";
    LaneError::new(Error::ACCES, cause)
}

fn blank() -> Wire {
    Wire { magic: *MAGIC, version: WIRE_VERSION.into(), ..Wire::new_zeroed() }
}

pub fn preamble() -> [u8; HELLO_SIZE] {
    transmute!(blank())
}

impl Hello {
    pub fn new(identity: &Identity, detail: u8) -> Self {
        let (nonce, proof, whereabouts) = Default::default();
        Self { identity: identity.clone(), detail, nonce, proof, whereabouts }
    }

    pub fn encode(&self) -> [u8; HELLO_SIZE] {
        let Self { ref identity, detail, nonce, proof, whereabouts } = *self;
        let (incarnation, address) = (identity.incarnation.into(), identity.address.to_bytes());
        let mut wire = Wire { detail, incarnation, nonce, proof, whereabouts, ..blank() };
        wire.address[..address.len()].copy_from_slice(&address);
        transmute!(wire)
    }

    /// `None` while `bytes` is the start of a hello. A stranger is known by its first wrong byte.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, LaneError> {
        if bytes.iter().zip(MAGIC).any(|(byte, magic)| byte != magic) {
            let cause =
                "it does not speak Weft's protocol (stock libfabric?); both ends must run Weft";
            return Err(LaneError::new(Error::PROTO, cause));
        }
        if let Some(rest) = bytes.strip_prefix(MAGIC)
            && let Ok((version, _)) = U16::read_from_prefix(rest)
            && version != WIRE_VERSION
        {
            let cause = format!("it speaks wire version {version} and this library {WIRE_VERSION}");
            return Err(LaneError::new(Error::PROTO, cause));
        }
        let Ok((wire, _)) = Wire::read_from_prefix(bytes) else { return Ok(None) };
        let Wire { refusal, detail, incarnation, nonce, proof, whereabouts, address, .. } = wire;
        if refusal != 0 {
            return Err(Refusal::explain(refusal));
        }
        let address =
            Address::from_bytes(&address).or(Err(Violation("a greeting with no address")))?;
        let identity = Identity { address, incarnation: incarnation.get() };
        Ok(Some(Self { identity, detail, nonce, proof, whereabouts }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Hello {
        let identity = Identity { address: Address::Token(7), incarnation: 9 };
        Hello { nonce: [1; 16], proof: [2; 32], whereabouts: [3; 32], ..Hello::new(&identity, 5) }
    }

    #[test]
    fn a_hello_is_read_only_when_it_is_whole() {
        let bytes = sample().encode();
        for len in 0..HELLO_SIZE {
            assert_eq!(Hello::decode(&bytes[..len]), Ok(None));
        }
        assert_eq!(Hello::decode(&bytes), Ok(Some(sample())));
    }

    #[test]
    fn strangers_other_versions_and_refusals_are_named() {
        let cause = |bytes: &[u8]| Hello::decode(bytes).unwrap_err().cause;
        assert!(cause(b"G").contains("both ends must run Weft"));
        assert!(cause(b"WEFT\x63\x00").contains("wire version 99"));
        assert!(cause(&Refusal::Resources.encode()).contains("ulimit -n"));
    }

    #[test]
    fn the_bytes_on_the_wire_are_fixed() {
        let mut hello = sample();
        hello.identity.address = Address::Ip(([10, 0, 0, 1], 0x1234).into());
        let start = b"WEFT\x09\0\0\x05\x09\0\0\0\0\0\0\0";
        let address = b"\x02\0\x12\x34\x0a\0\0\x01";
        let bytes = [&start[..], &[1; 16], &[2; 32], &[3; 32], address, &[0; 88]].concat();
        assert_eq!(hello.encode()[..], bytes);
        assert_eq!(Refusal::User.encode()[..], [&b"WEFT\x09\0\x04"[..], &[0; 185]].concat());
        assert_eq!(preamble()[..PREAMBLE_SIZE], *b"WEFT\x09\0\0");
    }

    #[test]
    fn every_start_of_a_call_may_yet_name_a_shard() {
        for call in [sample().encode(), Refusal::Enquiry.encode(), Refusal::Rejoin.encode()] {
            assert!((0..=PREAMBLE_SIZE).all(|len| may_start_hello(&call[..len])));
        }
        assert!(!may_start_hello(b"G") && !may_start_hello(b"WEFT\x63"));
    }
}
