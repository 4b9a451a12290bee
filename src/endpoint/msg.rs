//! Connected endpoints: an engine whose every operation goes over one channel, its line.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use super::Endpoint;
use super::passive::ConnectionRequest;
use crate::abi::{FI_CONNECTED, FI_SHUTDOWN};
use crate::address::Address;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::link::api::{ChannelId, Ending, Fault, Transport, Violation};
use crate::link::caps::LinkFlags;
use crate::link::{self, Call, Links, Statement, Word};
use crate::object::event_queue::{EventFailure, EventQueue, Subject};
use crate::proto::completion::Problem;
use crate::proto::conn::msg::{Line, Stage};
use crate::proto::engine::Engine;
use crate::proto::request::SILENT;
use crate::proto::tx::Stage as Sending;

type Outcome<T> = std::result::Result<T, Fault>;

impl Engine<Links> {
    /// Moves the connection on, and reports what has become of it.
    #[inline(never)]
    pub(super) fn tend_line(&mut self) {
        if let Err(fault) = self.advance_line() {
            self.end_line(&fault, None);
        }
        if let Stage::Ended(problem) = &self.core.line().stage {
            let problem = problem.clone();
            self.core.fail_receives(|_| true, None, &problem);
        }
    }

    fn advance_line(&mut self) -> Outcome<()> {
        let line = self.core.line();
        let heard = line.call.as_mut().map_or(Ok(None), Call::hear);
        match (&line.stage, heard) {
            (Stage::Idle | Stage::Ended(_), _) => return Ok(()),
            (Stage::Choosing(data), heard) => {
                let data = data.clone();
                self.choose_link(heard, &data)?;
            }
            (_, Ok(None)) => {}
            (Stage::Calling, Ok(Some(answer))) => self.take_answer(answer)?,
            (Stage::Calling, Err(fault)) => return Err(fault),
            (Stage::Connected, _) => line.call = None,
            // The peer has gone, but the channel that it left may hold messages.
            (Stage::Accepted(_), heard) => {
                self.transport.look_for_callers(&mut self.core);
                if self.core.line().incarnation.is_none() {
                    return Err(heard.err().unwrap_or(Violation("a second answer").into()));
                }
            }
        }
        let line = self.core.line();
        if let (Stage::Accepted(answer), Some(incarnation)) = (&line.stage, line.incarnation) {
            if answer.incarnation != incarnation {
                return Err(Fault::new(
                    Error::CONNABORTED,
                    "another endpoint answered in its place",
                ));
            }
            let data = answer.data.clone();
            line.call = None;
            self.establish(&data);
        }
        let line = self.core.line();
        match (&line.stage, &line.fault) {
            (Stage::Accepted(_) | Stage::Connected, Some(fault)) => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    fn take_answer(&mut self, answer: Statement) -> Outcome<()> {
        match answer.word {
            Word::Request => {
                let reply = self.transport.name_device();
                return self.core.line().call.iter_mut().try_for_each(|call| call.say(&reply));
            }
            Word::Busy => return Err(Fault::new(Error::CONNREFUSED, "its backlog is full")),
            Word::Reject => {
                let fault = Fault::new(Error::CONNREFUSED, "it rejected the connection");
                self.end_line(&fault, Some(answer.data));
                return Ok(());
            }
            Word::AcceptHere => {
                let call = self.core.line().call.take().expect("an answer comes on a call");
                let channel = self.transport.continue_call(call)?;
                self.core.take_line(channel);
            }
            Word::AcceptElsewhere => {}
        }
        self.core.line().stage = Stage::Accepted(answer);
        self.transport.look_for_callers(&mut self.core);
        Ok(())
    }

    fn choose_link(&mut self, heard: Outcome<Option<Statement>>, data: &[u8]) -> Outcome<()> {
        let line = self.core.line();
        line.fault.clone().map_or(Ok(()), Err)?;
        let is_open = line.incarnation.is_some();
        // The engine hears of a channel that may give way to tcp only if it opens.
        let is_lost =
            !is_open && line.channel.take_if(|_| !self.transport.is_trying_device()).is_some();
        match (heard?, &line.peer) {
            (None, _) if is_open || is_lost => {}
            (None, _) => return Ok(()),
            (Some(reply), Some(caller))
                if line.channel.is_none() && reply.word == Word::Request =>
            {
                line.channel = self.transport.try_device(caller, &reply);
                if line.channel.is_some() {
                    return Ok(());
                }
            }
            _ => return Err(Violation("a statement that is out of place").into()),
        }
        let (call, direct) = (line.call.take().expect("it was heard on a call"), line.channel);
        self.accept_on(call, direct, data)
    }

    fn accept_on(&mut self, call: Call, direct: Option<ChannelId>, data: &[u8]) -> Outcome<()> {
        let (channel, call) = self.transport.accept(call, direct, data)?;
        self.core.line().call = call;
        if self.core.line().channel.is_none() {
            self.core.take_line(channel);
        }
        self.establish(&[]);
        Ok(())
    }

    fn establish(&mut self, data: &[u8]) {
        self.transport.stop_listening();
        let line = self.core.line();
        line.stage = Stage::Connected;
        line.report(FI_CONNECTED, data);
        if let Some(channel) = line.channel.filter(|_| line.fault.is_none()) {
            self.core.peers.connect(self.core.connections[channel].peer);
        }
    }

    /// Ends every receive, and then reports the end: once, whatever its cause.
    fn end_line(&mut self, fault: &Fault, rejection: Option<Vec<u8>>) {
        self.transport.stop_listening();
        let (provider, line) = (self.core.domain.provider(), self.core.line());
        let text = line.peer.as_ref().map_or_else(String::new, |peer| format!("{peer}: "));
        let text = text + &fault.cause;
        let error = if fault.is_orderly() { Error::CANCELED } else { fault.error };
        let problem = Problem { error, text: text.clone() };
        let before = std::mem::replace(&mut line.stage, Stage::Ended(problem.clone()));
        line.call = None;
        if line.fault.is_none() {
            line.fault = Some(fault.clone());
            if !fault.is_orderly() {
                log!(Warn, provider, EpCtrl, "{text}");
            }
            if let Some(channel) = line.channel {
                self.transport.abort(channel, fault.clone(), &mut self.core);
            }
        }
        self.core.fail_receives(|_| true, None, &problem);
        let line = self.core.line();
        let failure = EventFailure { subject: line.subject, error: fault.error, text };
        match (before, &line.events) {
            (Stage::Connected, _) => line.report(FI_SHUTDOWN, &[]),
            // Programs read the `err_data` of a refusal as the peer's data, so it has no text.
            (_, Some(events)) if fault.error == Error::CONNREFUSED => {
                events.push_refusal(failure, rejection.unwrap_or_default())
            }
            (_, Some(events)) => events.push_failure(failure),
            (_, None) => {}
        }
    }

    fn shut_down(&mut self) -> Result<()> {
        if matches!(self.core.line().stage, Stage::Idle) {
            return Err(Error::NOTCONN);
        }
        let deadline = Instant::now() + link::linger_time();
        self.deliver_owed_frames(deadline);
        self.tend_line();
        self.flush_injects();
        self.transport.close(deadline, &self.core.pulled_channels());

        // An inject that has left is complete, though its answer will never be read.
        let core = &mut self.core;
        let injected = core.outbound.iter().filter(|(_, operation)| {
            operation.notice.flags & SILENT != 0 && operation.stage == Sending::Awaiting
        });
        for id in injected.map(|(id, _)| id as u32).collect::<Vec<_>>() {
            core.end_outbound(id, Ok(()));
        }
        let injected = core.briefs.iter().filter(|(_, brief)| brief.notice.flags & SILENT != 0);
        for key in injected.map(|(key, _)| key).collect::<Vec<_>>() {
            core.end_brief(key, Ok(()));
        }
        let fault = Fault::new(Error::CANCELED, "fi_shutdown was called").with(Ending::Orderly);
        for channel in core.connections.channels() {
            core.on_closed(channel, &fault);
        }
        if !matches!(core.line().stage, Stage::Ended(_)) {
            self.end_line(&fault, None);
        }
        Ok(())
    }
}

impl Endpoint {
    /// Makes a new endpoint a connected one, whose events are about `subject`.
    pub fn require_connection(&self, subject: Subject) {
        if let Some(engine) = &mut self.state.lock().engine {
            engine.core.peers.ignore_addresses();
            engine.core.line = Some(Box::new(Line {
                stage: Stage::Idle,
                call: None,
                channel: None,
                incarnation: None,
                fault: None,
                peer: None,
                subject,
                events: None,
            }));
        }
    }

    /// Has the queue of a connected endpoint drive it and hear of its connection.
    pub(super) fn report_connection_to(self: &Arc<Self>, queue: &Arc<EventQueue>) -> Result<()> {
        match self.configure(|engine| Ok(engine.core.line.as_deref().map(Line::has_events)))? {
            None => return Ok(()),
            Some(true) => return Err(Error::INVAL),
            Some(false) => queue.attach(self.clone())?,
        }
        self.on_line(|engine| {
            engine.core.line().events = Some(queue.clone());
            Ok(())
        })
    }

    fn on_line<R>(&self, change: impl FnOnce(&mut Engine<Links>) -> Result<R>) -> Result<R> {
        self.configure(|engine| {
            if engine.core.line.is_some() { change(engine) } else { Err(Error::OPNOTSUPP) }
        })
    }

    /// Starts the endpoint's one connection. From here on, a failure is an event.
    fn start_line(
        &self,
        peer: Address,
        start: impl FnOnce(&mut Engine<Links>) -> Outcome<()>,
    ) -> Result<()> {
        self.post(|engine| {
            let line = engine.core.line.as_mut().ok_or(Error::OPNOTSUPP)?;
            match line.stage {
                Stage::Idle => (line.stage, line.peer) = (Stage::Calling, Some(peer)),
                Stage::Calling | Stage::Accepted(_) | Stage::Choosing(_) => {
                    return Err(Error::ALREADY);
                }
                Stage::Connected => return Err(Error::ISCONN),
                Stage::Ended(_) => return Err(Error::OPBADSTATE),
            }
            if let Err(fault) = start(engine) {
                engine.end_line(&fault, None);
            }
            // A thread that is asleep on the links has not asked the new channel to wake it.
            engine.core.needs_attention = true;
            Ok(())
        })
    }

    pub fn connect(&self, to: SocketAddr, data: &[u8]) -> Result<()> {
        self.start_line(Address::Ip(to), |engine| {
            engine.core.line().call = Some(engine.transport.call(to, data)?);
            Ok(())
        })
    }

    pub fn accept(&self, request: ConnectionRequest, data: &[u8]) -> Result<()> {
        self.start_line(request.peer_address, |engine| {
            let mut call = request.call;
            let direct = engine.transport.find_direct(&mut call)?;
            match direct {
                Some(channel) if channel.has(LinkFlags::RDMA) => engine.core.take_line(channel),
                None if engine.transport.ask_for_device(&mut call)? => {}
                _ => return engine.accept_on(call, direct, data),
            }
            engine.transport.watch(&mut call)?;
            let line = engine.core.line();
            (line.stage, line.call) = (Stage::Choosing(data.into()), Some(call));
            Ok(())
        })
    }

    /// Delivers what closing would, and cancels the rest.
    pub fn shut_down(&self) -> Result<()> {
        self.on_line(Engine::shut_down)
    }

    /// The socket that carries its traffic, or is going to.
    pub fn socket(&self) -> Result<RawFd> {
        self.on_line(|engine| engine.transport.socket().ok_or(Error::NODATA))
    }

    pub fn peer_address(&self) -> Result<Address> {
        self.on_line(|engine| match engine.core.line() {
            Line { stage: Stage::Connected | Stage::Ended(_), peer: Some(peer), .. } => {
                Ok(peer.clone())
            }
            _ => Err(Error::NOTCONN),
        })
    }
}
