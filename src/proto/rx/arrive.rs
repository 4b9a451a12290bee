//! Arriving messages: matching them, or keeping them until a receive comes.

use super::bounce::BounceBuffer;
use super::{Contents, Envelope, Following, Receive, RecvState, UnexpectedId, UnexpectedMsg};
use crate::error::{Failure, Result};
use crate::limits::UNMATCHED_BYTES;
use crate::link::api::{Checked, Header, Violation};
use crate::proto::conn::{ConnId, credit};
use crate::proto::engine::Core;
use crate::proto::wire::{Location, Rts, flag, head_of};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

const ANY_ACK: u8 = flag::ACK_ARRIVAL | flag::ACK_MATCH;
/// No message has more than this sent unasked: see `Credit::can_spare`.
const MOST_FOLLOWING: usize = UNMATCHED_BYTES / 2;

impl Core {
    #[inline(always)]
    fn envelope(&mut self, conn: ConnId, header: &Header, len: usize) -> Checked<Envelope> {
        self.rx.check_context(header)?;
        let connection = &mut self.conns[conn];
        connection.note_heard();
        Ok(Envelope { header: *header, len, peer: connection.source() })
    }

    #[inline(never)]
    pub fn on_message(&mut self, conn: ConnId, header: &Header, bytes: SharedBytes<'_>) -> Checked {
        self.check_turn(conn)?;
        let mut envelope = self.envelope(conn, header, bytes.len())?;
        let posted = &mut self.rx.match_queues(envelope.place()).posted;
        let node = posted.find(envelope.label());
        if let Some(node) = node
            && let &Receive { rx_info, ref buffers } = posted.get(node)
            && rx_info.multi.is_none()
            && buffers.device().is_none()
        {
            // Used where it lies, as moving a receive costs more than filling it.
            let (memory, landed) = ((buffers.start(), buffers.len()), buffers.write_at(0, bytes));
            let outcome = landed.map_err(|error| Failure::in_memory(error, buffers));
            posted.remove(node);
            self.note_match(conn, bytes.len());
            self.end_receive(&envelope, rx_info, memory, outcome);
            self.acknowledge(conn, header, landed);
        } else if (node.is_some() || self.rx.membership.is_some())
            && let Some(receive) = self.take_receive(&envelope)
        {
            self.note_match(conn, bytes.len());
            self.land_whole(Some(conn), &envelope, Some(receive), bytes);
        } else {
            self.admit(conn, &envelope, bytes.len())?;
            self.acknowledge_arrival(conn, &mut envelope.header, Ok(()));
            // Filled in its place: moving bytes that were just copied stalls.
            let room = self.bounces.take(bytes.len());
            let key = self.keep(conn, envelope, Contents::Whole, room);
            bytes.copy_to(&mut self.rx.unexpected_msg_mut(key).bounce);
        }
        let connection = &mut self.conns[conn];
        connection.counts.add(Protocol::Eager, Way::Received, bytes.len());
        connection.tx.check_debts()
    }

    pub fn on_rts(&mut self, conn: ConnId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        // A copy, because it is read again when a receive comes.
        let bounce = self.bounces.copy(payload);
        let Rts { len, location } = Rts::decode(bounce[..].into())?;
        let envelope = self.envelope(conn, header, len)?;
        let (is_eager, head) = (header.flags & flag::MULTI_FRAGMENT != 0, head_of(header));
        let (follows, unasked) = (is_eager || head > 0, if is_eager { len } else { head });
        if follows
            && (len <= head
                || (is_eager && head > 0)
                || unasked > MOST_FOLLOWING
                || self.conns[conn].rx.following.is_some())
        {
            return Err(Violation("a stream that is out of place"));
        }
        let receive = self.take_receive(&envelope);
        let drops_head = head > 0 && receive.is_none() && !self.has_room_for_head(head);
        match (receive, follows && !drops_head) {
            (None, false) => {
                self.admit(conn, &envelope, bounce.len())?;
                let key = self.keep(conn, envelope, Contents::AtSender, bounce);
                self.conns[conn].rx.at_sender.insert(key);
                if drops_head {
                    self.note_match(conn, head);
                    self.drop_following(conn, head);
                }
                return Ok(());
            }
            (None, true) => {
                self.admit(conn, &envelope, unasked)?;
                let room = self.bounces.take(unasked);
                let key = self.keep(conn, envelope, Contents::Filling(0), room);
                self.conns[conn].rx.following = Some(Following::UnexpectedMsg(key));
            }
            (Some(receive), false) => {
                self.note_match(conn, 0);
                self.start_rndv(conn, envelope, Some(receive), location);
            }
            (Some(receive), true) => {
                self.note_match(conn, unasked);
                self.follow_message(conn, envelope, Some(receive), &[]);
            }
        }
        if is_eager {
            self.conns[conn].counts.add(Protocol::EagerMulti, Way::Received, len);
        }
        self.bounces.give_back(bounce);
        Ok(())
    }

    #[inline(always)]
    fn note_match(&mut self, conn: ConnId, payload: usize) {
        if let Some(bytes) = self.conns[conn].credit.note_matches(payload) {
            self.return_credit(conn, bytes);
        }
    }

    #[cold]
    pub(super) fn return_credit(&mut self, conn: ConnId, bytes: usize) {
        self.conns.reply(conn, credit::frame(bytes));
    }

    /// Sends the answer that a request is waiting for, if it is waiting for one.
    #[inline]
    pub fn acknowledge(&mut self, conn: ConnId, header: &Header, outcome: Result<()>) {
        if header.flags & ANY_ACK != 0 {
            self.answer(conn, header, outcome);
        }
    }

    #[inline]
    fn acknowledge_arrival(&mut self, conn: ConnId, header: &mut Header, outcome: Result<()>) {
        if header.flags & flag::ACK_ARRIVAL != 0 {
            self.acknowledge(conn, header, outcome);
            header.flags &= !ANY_ACK;
        }
    }

    /// With no receive, the message is dropped.
    #[inline]
    fn land_whole(
        &mut self,
        conn: Option<ConnId>,
        envelope: &Envelope,
        receive: Option<Receive>,
        bytes: SharedBytes<'_>,
    ) {
        let mut landed = Ok(());
        if let Some(Receive { rx_info, buffers }) = receive {
            if let (Some(conn), Some(_)) = (conn, buffers.device()) {
                let receive = Receive { rx_info, buffers };
                return self.land_message_on_device(conn, (envelope, receive), bytes);
            }
            landed = buffers.write_at(0, bytes).and_then(|()| buffers.settle());
            let outcome = landed.map_err(|error| Failure::in_memory(error, &buffers));
            self.end_receive(envelope, rx_info, (buffers.start(), buffers.len()), outcome);
        }
        if let Some(conn) = conn {
            self.acknowledge(conn, &envelope.header, landed);
        }
    }

    /// After `admit`.
    #[inline(always)]
    fn keep(
        &mut self,
        conn: ConnId,
        envelope: Envelope,
        contents: Contents,
        bounce: BounceBuffer,
    ) -> UnexpectedId {
        let payload = if matches!(contents, Contents::AtSender) { 0 } else { bounce.len() };
        self.stats.add_unexpected(payload);
        let (place, sender) = (envelope.place(), self.conns.lifetime(conn));
        let (payload, arrived_at) = (payload as u32, self.clock.stamp());
        let message = UnexpectedMsg { envelope, sender, contents, payload, arrived_at, bounce };
        let node = self.rx.match_queues(place).unexpected.push(envelope.label(), message);
        UnexpectedId { place, node }
    }

    /// Gives it with its connection, if that is still open.
    #[inline(always)]
    fn remove_unexpected(&mut self, key: UnexpectedId) -> (UnexpectedMsg, Option<ConnId>) {
        let unexpected_msg = self.rx.match_queues(key.place).unexpected.remove(key.node);
        let conn = self.conns.live(unexpected_msg.sender);
        self.stats.remove_unexpected(unexpected_msg.payload as usize);
        self.release(conn, unexpected_msg.bounce.len());
        if let Some(conn) = conn {
            self.note_match(conn, unexpected_msg.payload as usize);
        }
        (unexpected_msg, conn)
    }

    /// Gives an unexpected message to a receive, or with none drops it.
    pub fn deliver(&mut self, key: UnexpectedId, receive: Option<Receive>) {
        let (UnexpectedMsg { envelope, contents, bounce, .. }, conn) = self.remove_unexpected(key);
        match (contents, conn) {
            (Contents::Filling(filled), Some(conn)) => {
                self.conns[conn].rx.at_sender.remove(&key);
                self.follow_message(conn, envelope, receive, &bounce[..filled]);
            }
            (Contents::AtSender, Some(conn)) => {
                self.conns[conn].rx.at_sender.remove(&key);
                let location =
                    Rts::decode(bounce[..].into()).map_or(Location::Unsaid, |rts| rts.location);
                self.start_rndv(conn, envelope, receive, location);
            }
            (Contents::Lost(detail), _) => {
                if let Some(Receive { rx_info, buffers }) = receive {
                    let memory = (buffers.start(), buffers.len());
                    self.end_receive(&envelope, rx_info, memory, Err(*detail));
                }
            }
            // Only a whole message outlives its connection.
            _ => self.land_whole(conn, &envelope, receive, bounce[..].into()),
        }
        self.bounces.give_back(bounce);
    }

    /// The next bytes of an unexpected message.
    pub fn fill_unexpected(
        &mut self,
        conn: ConnId,
        key: UnexpectedId,
        bytes: SharedBytes<'_>,
    ) -> Checked {
        let unexpected_msg = self.rx.unexpected_msg_mut(key);
        let Contents::Filling(filled) = &mut unexpected_msg.contents else {
            unreachable!("a followed message is filling")
        };
        let room = unexpected_msg.bounce.get_mut(*filled..*filled + bytes.len());
        bytes.copy_plainly(room.ok_or(Violation("more bytes than it announced"))?);
        *filled += bytes.len();
        if *filled == unexpected_msg.envelope.len {
            unexpected_msg.contents = Contents::Whole;
            let mut header = unexpected_msg.envelope.header;
            self.conns[conn].rx.following = None;
            self.acknowledge_arrival(conn, &mut header, Ok(()));
            self.rx.unexpected_msg_mut(key).envelope.header = header;
        } else if *filled == unexpected_msg.bounce.len() {
            let state = &mut self.conns[conn].rx;
            state.following = None;
            state.at_sender.insert(key);
        }
        Ok(())
    }

    /// The rest of an unexpected message will not follow.
    pub fn abort_unexpected(&mut self, conn: ConnId, key: UnexpectedId, detail: &Failure) {
        self.conns[conn].rx.following = None;
        let request = self.rx.unexpected_msg(key).envelope.header;
        self.acknowledge(conn, &request, Err(detail.error));
        self.lose_unexpected(key, detail);
    }

    /// For a peer that has hung up.
    pub fn lose_those_at_sender(&mut self, conn: ConnId, detail: &Failure) {
        let at_sender = std::mem::take(&mut self.conns[conn].rx.at_sender);
        at_sender.into_iter().for_each(|key| self.lose_unexpected(key, detail));
    }

    /// Whole messages outlive their connection. Whatever else was on its way never comes.
    pub fn end_inbound(&mut self, conn: ConnId, ended: &RecvState, detail: &Failure) {
        self.rx.budget.note_departure(conn, ended.cost, &self.settings);
        self.fail_rndvs(conn, detail);
        if let Some(Following::UnexpectedMsg(key)) = ended.following {
            self.lose_unexpected(key, detail);
        }
        ended.at_sender.iter().for_each(|&key| self.lose_unexpected(key, detail));
    }

    /// Gives up an unexpected message whose bytes will never come. No receive fails for it, unless it claimed it.
    fn lose_unexpected(&mut self, key: UnexpectedId, detail: &Failure) {
        if self.rx.is_claimed(key) {
            self.rx.unexpected_msg_mut(key).contents = Contents::Lost(Box::new(detail.clone()));
        } else {
            self.remove_unexpected(key);
        }
    }
}
