//! Contexts that several endpoints share.
//!
//! A shared receive context keeps its buffers in an engine of its own, which has no links. Each
//! member keeps its own unexpected messages. Locks are taken in this order: a member's, the
//! roster's, that engine's.
#![forbid(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Endpoint;
use super::binding::Bound;
use crate::abi::FI_PEEK;
use crate::address::Address;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::link::LinkChoice;
use crate::object::av::AddressVector;
use crate::object::buffer::BuffersMut;
use crate::object::cq::CompletionQueue;
use crate::object::domain::Domain;
use crate::object::held::{Held, Users, holdable};
use crate::object::progress::Side;
use crate::proto::engine::{Core, Settings};
use crate::proto::request::RecvRequest;
use crate::proto::rx::shared::{Pool, SharedRx};
use crate::proto::rx::{Envelope, Receive};

/// Transmit queues take memory only for operations under way, so there is nothing to pool.
pub struct SharedTransmit {
    /// It does not keep the program from closing the domain, which MPICH does first.
    domain: Arc<Domain>,
    users: Users,
}

holdable!(SharedTransmit);

impl SharedTransmit {
    pub fn new(domain: &Arc<Domain>) -> Self {
        Self { domain: domain.clone(), users: Users::default() }
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }
}

struct Member {
    endpoint: Arc<Endpoint>,
    queue: Option<Held<CompletionQueue>>,
    vector: Option<Held<AddressVector>>,
}

#[derive(Default)]
struct Roster {
    /// Those that are enabled. The first one's queue hears of buffers that no message fills.
    members: Vec<Member>,
    /// Those that may have unexpected messages. They take turns.
    waiting: VecDeque<Weak<Endpoint>>,
    /// A receive that is posted, and that the waiting members have not all been shown. A member
    /// looks at it before it matches a new message, which could otherwise overtake an older one.
    newest: Option<RecvRequest>,
}

pub struct SharedReceive {
    pool: Arc<Endpoint>,
    roster: Mutex<Roster>,
    posting: Mutex<()>,
    users: Users,
}

holdable!(SharedReceive);

/// An endpoint's side of its shared receive context.
struct Membership {
    context: Held<SharedReceive>,
    own: Weak<Endpoint>,
    /// Changed only under the endpoint's lock.
    is_waiting: AtomicBool,
}

impl SharedReceive {
    pub fn open(domain: &Arc<Domain>, settings: Settings) -> Result<Self> {
        Ok(Self {
            pool: Endpoint::open_on(domain, settings, &Address::Token(0), LinkChoice::default())?,
            roster: Mutex::default(),
            posting: Mutex::default(),
            users: Users::default(),
        })
    }

    /// It is never enabled, so only its control operations work.
    pub fn pool(&self) -> &Arc<Endpoint> {
        &self.pool
    }

    fn in_pool<R: Default>(&self, work: impl FnOnce(&mut Core) -> R) -> R {
        self.pool.with_core(work).unwrap_or_default()
    }

    pub fn receive(&self, recv: &RecvRequest, buffers: BuffersMut) -> Result<()> {
        let _one_at_a_time = self.posting.lock();
        let mut roster = self.roster.lock();
        self.pool.configure(|engine| engine.receive(recv, buffers))?;
        roster.newest = Some(*recv);
        for _ in 0..roster.waiting.len() {
            if roster.newest.is_none() {
                break;
            }
            let next = roster.waiting.pop_front().and_then(|member| member.upgrade());
            drop(roster);
            // A member that is closing has no messages to give.
            let _ = next.map(|member| {
                member.post(|engine| {
                    engine.core.take_turn(self);
                    Ok(engine.progress_scheduled())
                })
            });
            roster = self.roster.lock();
        }
        roster.newest = None;
        Ok(())
    }

    /// The member that can answer a peek, or has the message that one claimed.
    pub fn holder(&self, recv: &RecvRequest) -> Result<Arc<Endpoint>> {
        let members: Vec<_> =
            self.roster.lock().members.iter().map(|member| member.endpoint.clone()).collect();
        let holds = |core: &mut Core| match recv.flags & FI_PEEK {
            0 => core.has_claimed(recv.context),
            _ => core.oldest_for(recv).is_some(),
        };
        let holder = members.iter().find(|member| member.with_core(holds) == Ok(true));
        holder.or(members.first()).cloned().ok_or(Error::OPBADSTATE)
    }

    fn use_first_members_objects(&self, roster: &Roster) {
        let queue = roster.members.iter().find_map(|member| member.queue.clone());
        let vector = roster.members.iter().find_map(|member| member.vector.clone());
        self.in_pool(|core| {
            core.completer(Side::Receive(0)).bind_queue(queue, true);
            if let (Some(vector), None) = (&vector, core.vector()) {
                vector.watch(Arc::downgrade(&self.pool) as _);
            }
            core.set_vector(vector);
        });
    }
}

impl SharedRx for Membership {
    fn take_receive(&self, core: &mut Core, envelope: &Envelope) -> Option<Receive> {
        let mut roster = self.context.roster.lock();
        core.serve_newest(&*self.context, &mut roster.newest);
        let receive = core.take_from_pool(&*self.context, envelope);
        if receive.is_none() {
            self.wait_for_turn(&mut roster);
        }
        receive
    }

    fn pool(&self) -> &dyn Pool {
        &*self.context
    }
}

impl Pool for SharedReceive {
    fn enter(&self, work: &mut dyn FnMut(&mut Core)) {
        self.in_pool(work);
    }
}

impl Membership {
    fn of(core: &Core) -> Option<&Self> {
        (core.membership()? as &dyn Any).downcast_ref()
    }

    fn wait_for_turn(&self, roster: &mut Roster) {
        if !self.is_waiting.swap(true, Relaxed) {
            roster.waiting.push_back(self.own.clone());
        }
    }
}

impl Core {
    fn shared_context(&self) -> Option<Arc<SharedReceive>> {
        Membership::of(self).map(|membership| membership.context.arc().clone())
    }

    fn take_turn(&mut self, shared: &SharedReceive) {
        let Some(membership) = Membership::of(self) else { return };
        membership.is_waiting.store(false, Relaxed);
        let mut roster = shared.roster.lock();
        self.serve_newest(shared, &mut roster.newest);
        self.offer_to_held();
        if self.has_unexpected() {
            Membership::of(self).inspect(|own| own.wait_for_turn(&mut roster));
        }
    }
}

impl Endpoint {
    fn refuse_sharing(&self, why: &str) -> Error {
        log!(Warn, self.domain.provider(), EpCtrl, "cannot share the context: {why}");
        Error::INVAL
    }

    pub fn bind_shared_transmit(&self, context: &Arc<SharedTransmit>) -> Result<()> {
        self.check_domain(context.domain())?;
        self.configure(|_| Ok(()))?;
        let bound = &mut self.state.lock().bound;
        if bound.iter().any(|object| matches!(object, Bound::SharedTransmit(_))) {
            return Err(self.refuse_sharing("the endpoint already has one"));
        }
        bound.push(Bound::SharedTransmit(Held::new(context)));
        Ok(())
    }

    pub fn bind_shared_receive(self: &Arc<Self>, context: &Arc<SharedReceive>) -> Result<()> {
        self.check_domain(context.pool.domain())?;
        self.configure(|engine| {
            if engine.core.membership().is_some() {
                return Err(self.refuse_sharing("the endpoint already has one"));
            }
            let (context, own) = (Held::new(context), Arc::downgrade(self));
            let membership = Membership { context, own, is_waiting: false.into() };
            engine.core.set_membership(Some(Arc::new(membership)));
            Ok(())
        })
    }

    /// Called on enabling, when the endpoint's queue and vector are known.
    pub(super) fn join_shared_receive(self: &Arc<Self>, core: &mut Core) -> Result<()> {
        let Some(shared) = core.shared_context() else { return Ok(()) };
        let (mut roster, vector) = (shared.roster.lock(), core.vector().cloned());
        let theirs = roster.members.iter().find_map(|member| member.vector.as_ref());
        if vector.as_ref().zip(theirs).is_some_and(|(own, it)| !Arc::ptr_eq(own.arc(), it.arc())) {
            return Err(self.refuse_sharing("its endpoints have different address vectors"));
        }
        let queue = core.completer(Side::Receive(0)).queue().cloned();
        roster.members.push(Member { endpoint: self.clone(), queue, vector });
        shared.use_first_members_objects(&roster);
        Ok(())
    }

    /// The shared buffers that it was filling are given back with an error.
    pub(super) fn leave_shared_receive(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let Some(engine) = &mut state.engine else { return };
        let Some(shared) = engine.core.shared_context() else { return };
        engine.abandon_landings(0);
        engine.core.set_membership(None);
        let mut roster = shared.roster.lock();
        roster.members.retain(|member| !Arc::ptr_eq(&member.endpoint, self));
        shared.use_first_members_objects(&roster);
    }
}
