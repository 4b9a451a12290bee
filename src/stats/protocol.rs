//! The ways in which an operation's bytes can travel. `proto::select` chooses among them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// One frame.
    Eager,
    /// Several, sent unasked.
    EagerMulti,
    /// A rendezvous, after which the bytes come as frames.
    RndvStream,
    RndvCma,
    RndvIpc,
    /// A rendezvous, after which the receiver's card reads.
    RndvRead,
    /// A write, a read or an atomic in frames, which the target's processor serves.
    RmaAm,
    RmaCma,
    RmaIpc,
    RmaRdma,
}

impl Protocol {
    pub const ALL: [(Self, &str); 10] = [
        (Self::Eager, "eager"),
        (Self::EagerMulti, "eager_multi"),
        (Self::RndvStream, "rndv_stream"),
        (Self::RndvCma, "rndv_cma"),
        (Self::RndvIpc, "rndv_ipc"),
        (Self::RndvRead, "rndv_read"),
        (Self::RmaAm, "rma_am"),
        (Self::RmaCma, "rma_cma"),
        (Self::RmaIpc, "rma_ipc"),
        (Self::RmaRdma, "rma_rdma"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}
