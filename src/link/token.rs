//! What each descriptor in an endpoint's watchlist stands for.
#![forbid(unsafe_code)]

/// An index may be stale by the time its event is handled; a spurious look is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    ShmListener,
    ShmCaller(usize),
    ShmLane(usize),
    TcpListener,
    TcpLane(usize),
    /// A connected endpoint's call, which the engine attends to.
    Call,
    Alarm,
    VerbsConnections,
    VerbsCompletions,
    VerbsEnquiry(usize),
    VerbsHealth,
}

const KIND_BITS: u32 = 4;

impl Token {
    pub fn encode(self) -> u64 {
        let (kind, index) = match self {
            Self::ShmListener => (0, 0),
            Self::ShmCaller(index) => (1, index),
            Self::ShmLane(index) => (2, index),
            Self::TcpListener => (3, 0),
            Self::TcpLane(index) => (4, index),
            Self::Call => (15, 0),
            Self::Alarm => (6, 0),
            Self::VerbsConnections => (12, 0),
            Self::VerbsCompletions => (13, 0),
            Self::VerbsEnquiry(index) => (14, index),
            Self::VerbsHealth => (11, 0),
        };
        (index as u64) << KIND_BITS | kind
    }

    pub fn decode(token: u64) -> Self {
        let index = (token >> KIND_BITS) as usize;
        match token & ((1 << KIND_BITS) - 1) {
            0 => Self::ShmListener,
            1 => Self::ShmCaller(index),
            2 => Self::ShmLane(index),
            3 => Self::TcpListener,
            4 => Self::TcpLane(index),
            15 => Self::Call,
            12 => Self::VerbsConnections,
            13 => Self::VerbsCompletions,
            14 => Self::VerbsEnquiry(index),
            11 => Self::VerbsHealth,
            _ => Self::Alarm,
        }
    }
}
