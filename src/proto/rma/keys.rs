//! Telling a peer how its card can reach a region.

use crate::abi::FI_RMA_EVENT;
use crate::hmem::Visit;
use crate::link::api::Header;
use crate::link::native::Answer;
use crate::object::region::Region;
use crate::proto::completion::{Completer, Counted};
use crate::proto::conn::ConnId;
use crate::proto::engine::Engine;

impl Engine {
    /// Answers a `KEY` frame. False if the lane is full.
    #[inline(never)]
    pub fn answer_key(&mut self, conn: ConnId, request: &Header) -> bool {
        let (core, lane, key) = (&self.core, self.core.conns[conn].lane(), request.tag);
        let Some(rdma) = self.transport.rdma(lane) else { return true };
        let Some((card, protection)) = rdma.native().zip(rdma.protection()) else { return true };
        let counts_accesses =
            |ctx: &Completer| ctx.counter(Counted::Read).or(ctx.counter(Counted::Write)).is_some();
        let is_told =
            core.settings.caps & FI_RMA_EVENT != 0 || core.rx.completers().any(counts_accesses);
        // Inside an access, so that the region cannot close before it has the lease.
        let answer = |region: &Region, _| {
            let window = (!is_told).then(|| region.window(&*protection)).flatten();
            let lease = card.answer(lane, key, window.map_or(Answer::Refused, Answer::Window));
            lease.inspect(|lease| region.lend(lease)).is_some()
        };
        let via = (&core.scope, &Visit::default());
        (core.domain.regions().access(key, request.data, 0, 0, via, answer))
            .unwrap_or_else(|_| card.answer(lane, key, Answer::Unknown).is_some())
    }
}
