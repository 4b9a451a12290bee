//! Arriving messages: matching them, or keeping them until a receive comes.
#![forbid(unsafe_code)]

use super::bounce::Stash;
use super::{Arrival, ArrivalId, Contents, Envelope, Receive};
use crate::error::Result;
use crate::link::api::{ChannelId, Checked, Header, Violation};
use crate::proto::completion::Problem;
use crate::proto::conn::{Following, Reply, credit};
use crate::proto::engine::Core;
use crate::proto::rndv::{Landing, Transfer};
use crate::proto::wire::{Announcement, Location, flag, kind, outcome_frame};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

const ANY_ACK: u8 = flag::ACK_ARRIVAL | flag::ACK_MATCH;
/// No link sends more than this unasked.
const MOST_FOLLOWING: usize = 1 << 20;

impl Core {
    #[inline(always)]
    fn envelope(&mut self, channel: ChannelId, header: &Header, len: usize) -> Checked<Envelope> {
        self.check_context(header)?;
        let connection = &mut self.connections[channel];
        connection.was_heard = true;
        Ok(Envelope { header: *header, len, peer: connection.peer })
    }

    #[inline(always)]
    pub fn check_context(&self, header: &Header) -> Checked {
        if usize::from(header.context) >= self.receive_ports.len() {
            return Err(Violation("it named a receive context that this endpoint does not have"));
        }
        Ok(())
    }

    #[inline(never)]
    pub fn on_message(
        &mut self,
        channel: ChannelId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        self.check_turn(channel)?;
        let mut envelope = self.envelope(channel, header, payload.len())?;
        if let Some(receive) = self.take_receive(&envelope) {
            self.note_match(channel, payload.len());
            self.land_whole(Some(channel), &envelope, Some(receive), payload);
        } else {
            self.admit(channel, &envelope, payload.len())?;
            self.acknowledge_arrival(channel, &mut envelope.header, Ok(()));
            // Filled in its place: moving bytes that were just copied stalls.
            let room = self.stashes.take(payload.len());
            let key = self.keep(channel, envelope, Contents::Whole, room);
            payload.copy_to(&mut self.arrival_mut(key).stash);
        }
        let connection = &mut self.connections[channel];
        connection.counts.add(Protocol::Eager, Way::Received, payload.len());
        connection.check_debts()
    }

    pub fn on_announce(
        &mut self,
        channel: ChannelId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        // A copy, because it is read again when a receive comes.
        let stash = self.stashes.copy(payload);
        let Announcement { len, location } = Announcement::decode(stash[..].into())?;
        let (envelope, follows) =
            (self.envelope(channel, header, len)?, header.flags & flag::FOLLOWS != 0);
        if follows
            && (len == 0 || len > MOST_FOLLOWING || self.connections[channel].following.is_some())
        {
            return Err(Violation("a stream that is out of place"));
        }
        match (self.take_receive(&envelope), follows) {
            (None, false) => {
                self.admit(channel, &envelope, stash.len())?;
                let key = self.keep(channel, envelope, Contents::Announced, stash);
                self.connections[channel].announced.insert(key);
                return Ok(());
            }
            (None, true) => {
                self.admit(channel, &envelope, len)?;
                let room = self.stashes.take(len);
                let key = self.keep(channel, envelope, Contents::Filling(0), room);
                self.connections[channel].following = Some(Following::Arrival(key));
            }
            (Some(receive), false) => {
                self.note_match(channel, 0);
                self.start_fetch(channel, envelope, Some(receive), location);
            }
            (Some(receive), true) => {
                self.note_match(channel, len);
                self.follow(Transfer::new(
                    channel,
                    *header,
                    Landing::message(envelope, Some(receive)),
                    len,
                ));
            }
        }
        if follows {
            self.connections[channel].counts.add(Protocol::EagerMulti, Way::Received, len);
        }
        self.stashes.give_back(stash);
        Ok(())
    }

    #[inline(always)]
    fn note_match(&mut self, channel: ChannelId, payload: usize) {
        if let Some(bytes) = self.connections[channel].credit.note_matches(payload) {
            self.return_credit(channel, bytes);
        }
    }

    #[cold]
    pub fn return_credit(&mut self, channel: ChannelId, bytes: usize) {
        self.connections.reply(channel, credit::frame(bytes));
    }

    /// Sends the answer that a request is waiting for, if it is waiting for one.
    #[inline]
    pub fn acknowledge(&mut self, channel: ChannelId, header: &Header, outcome: Result<()>) {
        if header.flags & ANY_ACK != 0 {
            self.connections.reply(channel, outcome_frame(kind::ACK, 0, header.id, outcome));
        }
    }

    #[inline]
    fn acknowledge_arrival(
        &mut self,
        channel: ChannelId,
        header: &mut Header,
        outcome: Result<()>,
    ) {
        if header.flags & flag::ACK_ARRIVAL != 0 {
            self.acknowledge(channel, header, outcome);
            header.flags &= !ANY_ACK;
        }
    }

    /// With no receive, the message is dropped.
    #[inline]
    fn land_whole(
        &mut self,
        channel: Option<ChannelId>,
        envelope: &Envelope,
        receive: Option<Receive>,
        bytes: SharedBytes<'_>,
    ) {
        let mut landed = Ok(());
        if let Some(Receive { receipt, buffers }) = receive {
            landed = buffers.write_at(0, bytes).and_then(|()| buffers.settle());
            self.end_receive(
                envelope,
                receipt,
                (buffers.start(), buffers.len()),
                landed.map_err(|error| Problem::in_memory(error, &buffers)),
            );
        }
        if let Some(channel) = channel {
            self.acknowledge(channel, &envelope.header, landed);
        }
    }

    /// After `admit`.
    #[inline(always)]
    fn keep(
        &mut self,
        channel: ChannelId,
        envelope: Envelope,
        contents: Contents,
        stash: Stash,
    ) -> ArrivalId {
        let payload = if matches!(contents, Contents::Announced) { 0 } else { envelope.len };
        self.stats.add_unexpected(payload);
        let (place, sender) = (envelope.place(), self.connections.lifetime(channel));
        let (payload, arrived_at) = (payload as u32, self.last_tick);
        let arrival = Arrival { envelope, sender, contents, payload, arrived_at, stash };
        ArrivalId { place, node: self.inbox(place).unexpected.push(envelope.label(), arrival) }
    }

    /// Gives it with its channel, if that is still open.
    #[inline(always)]
    pub fn remove_arrival(&mut self, key: ArrivalId) -> (Arrival, Option<ChannelId>) {
        let arrival = self.inbox(key.place).unexpected.remove(key.node);
        let channel = self.connections.channel_of(arrival.sender);
        self.stats.remove_unexpected(arrival.payload as usize);
        self.release(channel, arrival.stash.len());
        if let Some(channel) = channel {
            self.note_match(channel, arrival.payload as usize);
        }
        (arrival, channel)
    }

    /// Gives an arrival to a receive, or with none drops it.
    pub fn deliver(&mut self, key: ArrivalId, receive: Option<Receive>) {
        let (Arrival { envelope, contents, stash, .. }, channel) = self.remove_arrival(key);
        match (contents, channel) {
            (Contents::Filling(filled), Some(channel)) => {
                let mut transfer = Transfer::new(
                    channel,
                    envelope.header,
                    Landing::message(envelope, receive),
                    envelope.len,
                );
                transfer.land((self.domain.regions(), &self.scope), stash[..filled].into());
                self.follow(transfer);
            }
            (Contents::Announced, Some(channel)) => {
                self.connections[channel].announced.remove(&key);
                let location = Announcement::decode(stash[..].into())
                    .map_or(Location::Unsaid, |found| found.location);
                self.start_fetch(channel, envelope, receive, location);
            }
            (Contents::Lost(problem), _) => {
                if let Some(Receive { receipt, buffers }) = receive {
                    self.end_receive(
                        &envelope,
                        receipt,
                        (buffers.start(), buffers.len()),
                        Err(*problem),
                    );
                }
            }
            // Only a whole message outlives its channel.
            _ => self.land_whole(channel, &envelope, receive, stash[..].into()),
        }
        self.stashes.give_back(stash);
    }

    fn start_fetch(
        &mut self,
        channel: ChannelId,
        envelope: Envelope,
        receive: Option<Receive>,
        location: Location,
    ) {
        let len = receive.as_ref().map_or(0, |receive| receive.buffers.len().min(envelope.len));
        let transfer = Transfer {
            location,
            ..Transfer::new(channel, envelope.header, Landing::message(envelope, receive), len)
        };
        let transfer = self.transfers.insert(transfer) as u32;
        self.offer_to_held();
        self.connections.schedule(channel).replies.push_back(Reply::Fetch { transfer });
    }

    /// The next bytes of an unexpected message.
    pub fn fill_arrival(
        &mut self,
        channel: ChannelId,
        key: ArrivalId,
        bytes: SharedBytes<'_>,
    ) -> Checked {
        let arrival = self.arrival_mut(key);
        let Contents::Filling(filled) = &mut arrival.contents else {
            unreachable!("a followed arrival is filling")
        };
        let room = arrival.stash.get_mut(*filled..*filled + bytes.len());
        bytes.copy_plainly(room.ok_or(Violation("more bytes than it announced"))?);
        *filled += bytes.len();
        if *filled == arrival.envelope.len {
            arrival.contents = Contents::Whole;
            let mut header = arrival.envelope.header;
            self.connections[channel].following = None;
            self.acknowledge_arrival(channel, &mut header, Ok(()));
            self.arrival_mut(key).envelope.header = header;
        }
        Ok(())
    }

    /// Gives up an arrival whose bytes will never come. No receive fails for it, unless it claimed it.
    pub fn lose_arrival(&mut self, key: ArrivalId, problem: &Problem) {
        if self.is_claimed(key) {
            self.arrival_mut(key).contents = Contents::Lost(Box::new(problem.clone()));
        } else {
            self.remove_arrival(key);
        }
    }
}
