//! Arriving messages: matching them, or keeping them until a receive comes.
#![forbid(unsafe_code)]

use super::bounce::BounceBuffer;
use super::{Contents, Envelope, Receive, UnexpectedId, UnexpectedMsg};
use crate::error::Result;
use crate::link::api::{Checked, Header, LaneId, Violation};
use crate::proto::completion::ErrorDetail;
use crate::proto::conn::{Following, Reply, credit};
use crate::proto::engine::Core;
use crate::proto::rndv::{Destination, RndvOp};
use crate::proto::wire::{Location, Rts, flag, kind, outcome_frame};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

const ANY_ACK: u8 = flag::ACK_ARRIVAL | flag::ACK_MATCH;
/// No link sends more than this unasked.
const MOST_FOLLOWING: usize = 1 << 20;

impl Core {
    #[inline(always)]
    fn envelope(&mut self, lane: LaneId, header: &Header, len: usize) -> Checked<Envelope> {
        self.check_context(header)?;
        let connection = &mut self.connections[lane];
        connection.was_heard = true;
        Ok(Envelope { header: *header, len, peer: connection.peer })
    }

    #[inline(always)]
    pub fn check_context(&self, header: &Header) -> Checked {
        if usize::from(header.context) >= self.rx_contexts.len() {
            return Err(Violation("it named a receive context that this endpoint does not have"));
        }
        Ok(())
    }

    #[inline(never)]
    pub fn on_message(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        self.check_turn(lane)?;
        let mut envelope = self.envelope(lane, header, payload.len())?;
        if let Some(receive) = self.take_receive(&envelope) {
            self.note_match(lane, payload.len());
            self.land_whole(Some(lane), &envelope, Some(receive), payload);
        } else {
            self.admit(lane, &envelope, payload.len())?;
            self.acknowledge_arrival(lane, &mut envelope.header, Ok(()));
            // Filled in its place: moving bytes that were just copied stalls.
            let room = self.bounces.take(payload.len());
            let key = self.keep(lane, envelope, Contents::Whole, room);
            payload.copy_to(&mut self.unexpected_msg_mut(key).bounce);
        }
        let connection = &mut self.connections[lane];
        connection.counts.add(Protocol::Eager, Way::Received, payload.len());
        connection.check_debts()
    }

    pub fn on_rts(&mut self, lane: LaneId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        // A copy, because it is read again when a receive comes.
        let bounce = self.bounces.copy(payload);
        let Rts { len, location } = Rts::decode(bounce[..].into())?;
        let (envelope, follows) =
            (self.envelope(lane, header, len)?, header.flags & flag::MULTI_FRAGMENT != 0);
        if follows
            && (len == 0 || len > MOST_FOLLOWING || self.connections[lane].following.is_some())
        {
            return Err(Violation("a stream that is out of place"));
        }
        match (self.take_receive(&envelope), follows) {
            (None, false) => {
                self.admit(lane, &envelope, bounce.len())?;
                let key = self.keep(lane, envelope, Contents::AtSender, bounce);
                self.connections[lane].at_sender.insert(key);
                return Ok(());
            }
            (None, true) => {
                self.admit(lane, &envelope, len)?;
                let room = self.bounces.take(len);
                let key = self.keep(lane, envelope, Contents::Filling(0), room);
                self.connections[lane].following = Some(Following::UnexpectedMsg(key));
            }
            (Some(receive), false) => {
                self.note_match(lane, 0);
                self.start_rndv(lane, envelope, Some(receive), location);
            }
            (Some(receive), true) => {
                self.note_match(lane, len);
                self.follow(RndvOp::new(
                    lane,
                    *header,
                    Destination::message(envelope, Some(receive)),
                    len,
                ));
            }
        }
        if follows {
            self.connections[lane].counts.add(Protocol::EagerMulti, Way::Received, len);
        }
        self.bounces.give_back(bounce);
        Ok(())
    }

    #[inline(always)]
    fn note_match(&mut self, lane: LaneId, payload: usize) {
        if let Some(bytes) = self.connections[lane].credit.note_matches(payload) {
            self.return_credit(lane, bytes);
        }
    }

    #[cold]
    pub fn return_credit(&mut self, lane: LaneId, bytes: usize) {
        self.connections.reply(lane, credit::frame(bytes));
    }

    /// Sends the answer that a request is waiting for, if it is waiting for one.
    #[inline]
    pub fn acknowledge(&mut self, lane: LaneId, header: &Header, outcome: Result<()>) {
        if header.flags & ANY_ACK != 0 {
            self.connections.reply(lane, outcome_frame(kind::ACK, 0, header.id, outcome));
        }
    }

    #[inline]
    fn acknowledge_arrival(&mut self, lane: LaneId, header: &mut Header, outcome: Result<()>) {
        if header.flags & flag::ACK_ARRIVAL != 0 {
            self.acknowledge(lane, header, outcome);
            header.flags &= !ANY_ACK;
        }
    }

    /// With no receive, the message is dropped.
    #[inline]
    fn land_whole(
        &mut self,
        lane: Option<LaneId>,
        envelope: &Envelope,
        receive: Option<Receive>,
        bytes: SharedBytes<'_>,
    ) {
        let mut landed = Ok(());
        if let Some(Receive { rx_info, buffers }) = receive {
            landed = buffers.write_at(0, bytes).and_then(|()| buffers.settle());
            self.end_receive(
                envelope,
                rx_info,
                (buffers.start(), buffers.len()),
                landed.map_err(|error| ErrorDetail::in_memory(error, &buffers)),
            );
        }
        if let Some(lane) = lane {
            self.acknowledge(lane, &envelope.header, landed);
        }
    }

    /// After `admit`.
    #[inline(always)]
    fn keep(
        &mut self,
        lane: LaneId,
        envelope: Envelope,
        contents: Contents,
        bounce: BounceBuffer,
    ) -> UnexpectedId {
        let payload = if matches!(contents, Contents::AtSender) { 0 } else { envelope.len };
        self.stats.add_unexpected(payload);
        let (place, sender) = (envelope.place(), self.connections.lifetime(lane));
        let (payload, arrived_at) = (payload as u32, self.clock.stamp());
        let unexpected_msg =
            UnexpectedMsg { envelope, sender, contents, payload, arrived_at, bounce };
        UnexpectedId {
            place,
            node: self.match_queues(place).unexpected.push(envelope.label(), unexpected_msg),
        }
    }

    /// Gives it with its lane, if that is still open.
    #[inline(always)]
    pub fn remove_unexpected(&mut self, key: UnexpectedId) -> (UnexpectedMsg, Option<LaneId>) {
        let unexpected_msg = self.match_queues(key.place).unexpected.remove(key.node);
        let lane = self.connections.lane_of(unexpected_msg.sender);
        self.stats.remove_unexpected(unexpected_msg.payload as usize);
        self.release(lane, unexpected_msg.bounce.len());
        if let Some(lane) = lane {
            self.note_match(lane, unexpected_msg.payload as usize);
        }
        (unexpected_msg, lane)
    }

    /// Gives an unexpected message to a receive, or with none drops it.
    pub fn deliver(&mut self, key: UnexpectedId, receive: Option<Receive>) {
        let (UnexpectedMsg { envelope, contents, bounce, .. }, lane) = self.remove_unexpected(key);
        match (contents, lane) {
            (Contents::Filling(filled), Some(lane)) => {
                let mut rndv = RndvOp::new(
                    lane,
                    envelope.header,
                    Destination::message(envelope, receive),
                    envelope.len,
                );
                rndv.land((self.domain.regions(), &self.scope), bounce[..filled].into());
                self.follow(rndv);
            }
            (Contents::AtSender, Some(lane)) => {
                self.connections[lane].at_sender.remove(&key);
                let location =
                    Rts::decode(bounce[..].into()).map_or(Location::Unsaid, |found| found.location);
                self.start_rndv(lane, envelope, receive, location);
            }
            (Contents::Lost(detail), _) => {
                if let Some(Receive { rx_info, buffers }) = receive {
                    self.end_receive(
                        &envelope,
                        rx_info,
                        (buffers.start(), buffers.len()),
                        Err(*detail),
                    );
                }
            }
            // Only a whole message outlives its lane.
            _ => self.land_whole(lane, &envelope, receive, bounce[..].into()),
        }
        self.bounces.give_back(bounce);
    }

    fn start_rndv(
        &mut self,
        lane: LaneId,
        envelope: Envelope,
        receive: Option<Receive>,
        location: Location,
    ) {
        let len = receive.as_ref().map_or(0, |receive| receive.buffers.len().min(envelope.len));
        let rndv = RndvOp {
            location,
            ..RndvOp::new(lane, envelope.header, Destination::message(envelope, receive), len)
        };
        let rndv = self.rndv_ops.insert(rndv) as u32;
        self.offer_to_held();
        self.connections.schedule(lane).replies.push_back(Reply::Rendezvous { rndv });
    }

    /// The next bytes of an unexpected message.
    pub fn fill_unexpected(
        &mut self,
        lane: LaneId,
        key: UnexpectedId,
        bytes: SharedBytes<'_>,
    ) -> Checked {
        let unexpected_msg = self.unexpected_msg_mut(key);
        let Contents::Filling(filled) = &mut unexpected_msg.contents else {
            unreachable!("a followed arrival is filling")
        };
        let room = unexpected_msg.bounce.get_mut(*filled..*filled + bytes.len());
        bytes.copy_plainly(room.ok_or(Violation("more bytes than it announced"))?);
        *filled += bytes.len();
        if *filled == unexpected_msg.envelope.len {
            unexpected_msg.contents = Contents::Whole;
            let mut header = unexpected_msg.envelope.header;
            self.connections[lane].following = None;
            self.acknowledge_arrival(lane, &mut header, Ok(()));
            self.unexpected_msg_mut(key).envelope.header = header;
        }
        Ok(())
    }

    /// Gives up an unexpected message whose bytes will never come. No receive fails for it, unless it claimed it.
    pub fn lose_unexpected(&mut self, key: UnexpectedId, detail: &ErrorDetail) {
        if self.is_claimed(key) {
            self.unexpected_msg_mut(key).contents = Contents::Lost(Box::new(detail.clone()));
        } else {
            self.remove_unexpected(key);
        }
    }
}
