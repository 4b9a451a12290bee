//! Connected endpoints: an engine whose every operation goes over one lane.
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
use crate::error::{Error, Failure, Result};
use crate::link::api::{Ending, LaneError, LaneId, Violation};
use crate::link::caps::LinkFlags;
use crate::link::{self, CmKind, CmMessage, CmSocket};
use crate::object::event_queue::{EventQueue, Subject};
use crate::proto::conn::msg::{MsgConn, Stage};
use crate::proto::engine::{Core, Engine};

type Outcome<T> = Result<T, LaneError>;

impl Engine {
    /// Moves the connection on, and reports what has become of it.
    #[inline(never)]
    pub(super) fn tend_msg_conn(&mut self) {
        if let Err(fault) = self.advance_msg_conn() {
            self.end_msg_conn(&fault, None);
        }
        if let Stage::Ended(detail) = &self.core.msg_conn().stage {
            let detail = detail.clone();
            self.core.fail_receives(|_| true, None, &detail);
        }
    }

    fn advance_msg_conn(&mut self) -> Outcome<()> {
        let msg_conn = self.core.msg_conn();
        let heard = msg_conn.call.as_mut().map_or(Ok(None), CmSocket::hear);
        match (&msg_conn.stage, heard) {
            (Stage::Idle | Stage::Ended(_), _) => return Ok(()),
            (Stage::Choosing(data), heard) => {
                let data = data.clone();
                self.choose_link(heard, &data)?;
            }
            (_, Ok(None)) => {}
            (Stage::Calling, Ok(Some(answer))) => self.take_answer(answer)?,
            (Stage::Calling, Err(fault)) => return Err(fault),
            (Stage::Connected, _) => msg_conn.call = None,
            // The peer has gone, but the lane that it left may hold messages.
            (Stage::Accepted(_), heard) => {
                self.transport.look_for_callers(&mut self.core);
                if self.core.msg_conn().incarnation.is_none() {
                    return Err(heard.err().unwrap_or(Violation("a second answer").into()));
                }
            }
        }
        let msg_conn = self.core.msg_conn();
        if let Stage::Accepted(answer) = &msg_conn.stage
            && let Some(incarnation) = msg_conn.incarnation
        {
            if answer.incarnation != incarnation {
                let cause = "another endpoint answered in its place";
                return Err(LaneError::new(Error::CONNABORTED, cause));
            }
            let data = answer.data.clone();
            msg_conn.call = None;
            self.establish(&data);
        }
        let msg_conn = self.core.msg_conn();
        match (&msg_conn.stage, &msg_conn.fault) {
            (Stage::Accepted(_) | Stage::Connected, Some(fault)) => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    fn take_answer(&mut self, answer: CmMessage) -> Outcome<()> {
        match answer.word {
            CmKind::Request => {
                let reply = self.transport.name_device();
                return self.core.msg_conn().call.iter_mut().try_for_each(|call| call.say(&reply));
            }
            CmKind::Busy => return Err(LaneError::new(Error::CONNREFUSED, "its backlog is full")),
            CmKind::Reject => {
                let fault = LaneError::new(Error::CONNREFUSED, "it rejected the connection");
                self.end_msg_conn(&fault, Some(answer.data));
                return Ok(());
            }
            CmKind::AcceptHere => {
                let call = self.core.msg_conn().call.take().expect("an answer comes on a call");
                let lane = self.transport.continue_call(call)?;
                self.core.adopt_lane(lane);
            }
            CmKind::AcceptElsewhere => {}
        }
        self.core.msg_conn().stage = Stage::Accepted(answer);
        self.transport.look_for_callers(&mut self.core);
        Ok(())
    }

    fn choose_link(&mut self, heard: Outcome<Option<CmMessage>>, data: &[u8]) -> Outcome<()> {
        let msg_conn = self.core.msg_conn();
        msg_conn.fault.clone().map_or(Ok(()), Err)?;
        let is_open = msg_conn.incarnation.is_some();
        // The engine hears of a lane that may give way to tcp only if it opens.
        let is_lost =
            !is_open && msg_conn.lane.take_if(|_| !self.transport.is_trying_device()).is_some();
        match (heard?, &msg_conn.peer) {
            (None, _) if is_open || is_lost => {}
            (None, _) => return Ok(()),
            (Some(reply), Some(caller))
                if msg_conn.lane.is_none() && reply.word == CmKind::Request =>
            {
                msg_conn.lane = self.transport.try_device(caller, &reply);
                if msg_conn.lane.is_some() {
                    return Ok(());
                }
            }
            _ => return Err(Violation("a statement that is out of place").into()),
        }
        let (call, direct) = (msg_conn.call.take().expect("it was heard on a call"), msg_conn.lane);
        self.accept_on(call, direct, data)
    }

    fn accept_on(&mut self, call: CmSocket, direct: Option<LaneId>, data: &[u8]) -> Outcome<()> {
        let (lane, call) = self.transport.accept(call, direct, data)?;
        self.core.msg_conn().call = call;
        if self.core.msg_conn().lane.is_none() {
            self.core.adopt_lane(lane);
        }
        self.establish(&[]);
        Ok(())
    }

    fn establish(&mut self, data: &[u8]) {
        self.transport.stop_listening();
        let msg_conn = self.core.msg_conn();
        msg_conn.stage = Stage::Connected;
        msg_conn.report(FI_CONNECTED, data);
        if let Some(lane) = msg_conn.lane.filter(|_| msg_conn.fault.is_none()) {
            self.core.route_to(lane);
        }
    }

    /// Ends every receive, and then reports the end: once, whatever its cause.
    fn end_msg_conn(&mut self, fault: &LaneError, rejection: Option<Vec<u8>>) {
        self.transport.stop_listening();
        let (provider, msg_conn) = (self.core.domain().provider(), self.core.msg_conn());
        let text = msg_conn.peer.as_ref().map_or_else(String::new, |peer| format!("{peer}: "));
        let text = text + &fault.cause;
        let error = if fault.is_orderly() { Error::CANCELED } else { fault.error };
        let detail = Failure::new(error, text.clone());
        let before = std::mem::replace(&mut msg_conn.stage, Stage::Ended(detail.clone()));
        msg_conn.call = None;
        if msg_conn.fault.is_none() {
            msg_conn.fault = Some(fault.clone());
            if !fault.is_orderly() {
                log!(Warn, provider, EpCtrl, "{text}");
            }
            if let Some(lane) = msg_conn.lane {
                self.transport.abort(lane, fault.clone(), &mut self.core);
            }
        }
        self.core.fail_receives(|_| true, None, &detail);
        let msg_conn = self.core.msg_conn();
        let (subject, failure) = (msg_conn.subject, Failure::new(fault.error, text));
        match (before, &msg_conn.events) {
            (Stage::Connected, _) => msg_conn.report(FI_SHUTDOWN, &[]),
            // Programs read the `err_data` of a refusal as the peer's data, so it has no text.
            (_, Some(events)) if fault.error == Error::CONNREFUSED => {
                events.push_refusal(subject, failure, rejection.unwrap_or_default())
            }
            (_, Some(events)) => events.push_failure(subject, failure),
            (_, None) => {}
        }
    }

    fn shut_down(&mut self) -> Result<()> {
        if matches!(self.core.msg_conn().stage, Stage::Idle) {
            return Err(Error::NOTCONN);
        }
        let deadline = Instant::now() + link::linger_time();
        self.deliver_owed_frames(deadline);
        self.tend_msg_conn();
        self.flush_injects();
        self.transport.close(deadline, &self.core.lanes_with_cts());
        let fault = LaneError::new(Error::CANCELED, "fi_shutdown was called").with(Ending::Orderly);
        self.core.close_all(&fault);
        if !matches!(self.core.msg_conn().stage, Stage::Ended(_)) {
            self.end_msg_conn(&fault, None);
        }
        Ok(())
    }
}

impl Endpoint {
    /// Makes a new endpoint a connected one, whose events are about `subject`.
    pub fn require_connection(&self, subject: Subject) {
        if let Some(engine) = &mut self.state.lock().engine {
            engine.core.require_connection(subject);
        }
    }

    /// Has the queue of a connected endpoint drive it and hear of its connection.
    pub(super) fn report_connection_to(self: &Arc<Self>, queue: &Arc<EventQueue>) -> Result<()> {
        let has_queue =
            |core: &mut Core| core.has_msg_conn().then(|| core.msg_conn().events.is_some());
        match self.with_core(has_queue)? {
            None => return Ok(()),
            Some(true) => return Err(Error::INVAL),
            Some(false) => queue.attach(self.clone())?,
        }
        self.with_core(|core| core.msg_conn().events = Some(queue.clone()))
    }

    fn on_msg_conn<R>(&self, change: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        self.configure(|engine| {
            if engine.core.has_msg_conn() { change(engine) } else { Err(Error::OPNOTSUPP) }
        })
    }

    /// Starts the endpoint's one connection. From here on, a failure is an event.
    fn start_msg_conn(
        &self,
        peer: Address,
        start: impl FnOnce(&mut Engine) -> Outcome<()>,
    ) -> Result<()> {
        self.post(|engine| {
            if !engine.core.has_msg_conn() {
                return Err(Error::OPNOTSUPP);
            }
            let msg_conn = engine.core.msg_conn();
            match msg_conn.stage {
                Stage::Idle => (msg_conn.stage, msg_conn.peer) = (Stage::Calling, Some(peer)),
                Stage::Calling | Stage::Accepted(_) | Stage::Choosing(_) => {
                    return Err(Error::ALREADY);
                }
                Stage::Connected => return Err(Error::ISCONN),
                Stage::Ended(_) => return Err(Error::OPBADSTATE),
            }
            if let Err(fault) = start(engine) {
                engine.end_msg_conn(&fault, None);
            }
            // A thread that is asleep on the links has not asked the new lane to wake it.
            engine.core.disturb();
            Ok(())
        })
    }

    pub fn connect(&self, to: SocketAddr, data: &[u8]) -> Result<()> {
        self.start_msg_conn(Address::Ip(to), |engine| {
            engine.core.msg_conn().call = Some(engine.transport.call(to, data)?);
            Ok(())
        })
    }

    pub fn accept(&self, request: ConnectionRequest, data: &[u8]) -> Result<()> {
        self.start_msg_conn(request.peer_address, |engine| {
            let mut call = request.call;
            let direct = engine.transport.find_direct(&mut call)?;
            match direct {
                Some(lane) if lane.has(LinkFlags::RDMA) => engine.core.adopt_lane(lane),
                None if engine.transport.ask_for_device(&mut call)? => {}
                _ => return engine.accept_on(call, direct, data),
            }
            engine.transport.watch(&mut call)?;
            let msg_conn = engine.core.msg_conn();
            (msg_conn.stage, msg_conn.call) = (Stage::Choosing(data.into()), Some(call));
            Ok(())
        })
    }

    /// Delivers what closing would, and cancels the rest.
    pub fn shut_down(&self) -> Result<()> {
        self.on_msg_conn(Engine::shut_down)
    }

    /// The socket that carries its traffic, or is going to.
    pub fn socket(&self) -> Result<RawFd> {
        self.on_msg_conn(|engine| engine.transport.socket().ok_or(Error::NODATA))
    }

    pub fn peer_address(&self) -> Result<Address> {
        self.on_msg_conn(|engine| match engine.core.msg_conn() {
            MsgConn { stage: Stage::Connected | Stage::Ended(_), peer: Some(peer), .. } => {
                Ok(peer.clone())
            }
            _ => Err(Error::NOTCONN),
        })
    }
}
