//! The commonest sends. Each does nothing, and says so, in a case that `post` must take.

use super::post::ARRIVAL_LEVELS;
use crate::abi::{FI_FENCE, FI_INJECT, FI_MATCH_COMPLETE, FI_SEND, FI_TRIGGER};
use crate::limits::INJECT_SIZE;
use crate::link::LinkSet;
use crate::link::api::{Header, INLINE_SIZE, LaneId};
use crate::proto::completion::{Counted, message_flags};
use crate::proto::conn::routes::Route;
use crate::proto::engine::Engine;
use crate::proto::request::{Queue, SILENT, TxRequest};
use crate::proto::wire::{SMALL, kind};

impl Engine {
    /// A message of one frame that needs no answer, on a connection with nothing waiting.
    #[inline(always)]
    pub fn try_send(&mut self, request: TxRequest, queue: Queue, tag: u64, bytes: &[u8]) -> bool {
        let route = self.core.peers.route(request.to);
        if bytes.len() > if request.flags & FI_INJECT != 0 { INJECT_SIZE } else { SMALL } {
            return self.try_send_long(route, &TxRequest { ..request }, (queue, tag), bytes);
        }
        self.send_by(
            route,
            request,
            (queue, tag, bytes.len()),
            // A call would copy the request and the header in wider pieces than they were stored in.
            // Such a load waits for all earlier stores, and so for the last message's cache misses.
            #[inline(always)]
            |transport, lane, header| transport.send(lane, header, bytes, request.urgency()),
        )
    }

    /// A message that would otherwise take several frames, each with its bookkeeping at both ends.
    #[inline(never)]
    fn try_send_long(
        &mut self,
        route: Option<Route>,
        request: &TxRequest,
        (queue, tag): (Queue, u64),
        bytes: &[u8],
    ) -> bool {
        let connection = route.and_then(|it| self.core.conns.get_mut(it.conn));
        let may_be_whole = connection.is_some_and(|it| {
            bytes.len() <= it.lane().link().caps().whole_limit && it.credit.can_spare(bytes.len())
        });
        let send = |transport: &mut LinkSet, lane, header| transport.send_long(lane, header, bytes);
        may_be_whole
            && request.flags & FI_INJECT == 0
            && self.send_by(route, *request, (queue, tag, bytes.len()), send)
    }

    /// The commonest case of `try_send`, which calls nothing on its way.
    #[inline(always)]
    pub fn try_send_inline(
        &mut self,
        request: TxRequest,
        queue: Queue,
        tag: u64,
        bytes: &[u8],
    ) -> bool {
        self.transport.prepare_to_send();
        bytes.len() <= INLINE_SIZE
            && self.send_by(
                self.core.peers.recent_route(request.to),
                request,
                (queue, tag, bytes.len()),
                #[inline(always)]
                |transport, lane, header| transport.try_send_inline(lane, header, bytes),
            )
    }

    #[inline(always)]
    fn send_by(
        &mut self,
        route: Option<Route>,
        request: TxRequest,
        (queue, tag, len): (Queue, u64, usize),
        send: impl FnOnce(&mut LinkSet, LaneId, Header) -> bool,
    ) -> bool {
        let (core, inject) = (&mut self.core, request.flags & FI_INJECT != 0);
        let Some(Route { conn, context, .. }) = route else { return false };
        let (Some(connection), Some(ctx)) =
            (core.conns.get_mut(conn), core.tx.contexts.get(usize::from(request.ctx)))
        else {
            return false;
        };
        if request.flags & (FI_FENCE | FI_TRIGGER | FI_MATCH_COMPLETE | ARRIVAL_LEVELS) != 0
            || connection.is_tentative()
            || !connection.is_clear()
            || !connection.credit.allows_payload(len, inject)
            || (request.flags & SILENT == 0 && ctx.is_backlogged())
        {
            return false;
        }
        let mut header = request.header(kind::EAGER, context, tag);
        header.flags |= queue as u8;
        if !connection.out.send_eager(
            len,
            #[inline(always)]
            |lane| send(&mut self.transport, lane, header),
        ) {
            return false;
        }
        connection.credit.spend(len);
        ctx.succeed(request.tx_info(), (FI_SEND | message_flags(queue), Counted::Message), len);
        true
    }
}
