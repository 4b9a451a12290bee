//! A reliable endpoint: its life from opening to closing, and the lock around its `Engine`.
#![deny(unsafe_code)]

mod binding;
pub mod datagram;
mod exiting;
mod msg;
mod passive;
pub mod registry;
mod scalable;
mod shared;
mod trigger;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

pub use self::passive::{ConnectionRequest, Passive};
pub use self::shared::{SharedReceive, SharedTransmit};
use crate::abi::FI_HMEM;
use crate::address::Address;
use crate::config::launcher::{self, Milestone};
use crate::config::log::{self, log};
use crate::config::settings;
use crate::error::{Error, Result};
use crate::hmem::{self, Scope};
use crate::link::api::Spun;
use crate::link::{self, LinkChoice, LinkSet, Listens, Secret, offers_shm, pace};
use crate::object::av::RemovalWatcher;
use crate::object::domain::Domain;
use crate::object::held::Held;
use crate::object::lockless::Lockless;
use crate::object::progress::Progress;
use crate::proto::engine::{Core, Engine, Settings};
use crate::provider::Provider;
use crate::sys::lock::Lock;
use crate::sys::poll::EventFd;
use crate::sys::watchlist::Watchlist;
use crate::sys::{fork, random};

struct State {
    /// `None` once the endpoint is closed. It is too large to move about on a small stack.
    engine: Option<Box<Engine>>,
    /// Of the threads that may be asleep on the links.
    wakers: Vec<Arc<EventFd>>,
    /// Queues that this endpoint holds, and whatever else it must leave when it closes.
    bound: Vec<binding::Bound>,
    listing: Option<registry::Listing>,
}

pub struct Endpoint {
    /// The fork generation that enabled it, so that a child can never touch its parent's rings.
    enabled_in: AtomicU32,
    state: Lock<State>,
    opened_in: u32,
    watchlist: Arc<Watchlist>,
    /// Outside the lock, which a call that a ban is meant for may be holding.
    scope: Arc<Scope>,
    domain: Held<Domain>,
}

impl Endpoint {
    /// Starts listening, at `address` or for `None` under a new shm name.
    pub fn open(
        domain: &Arc<Domain>,
        settings: Settings,
        address: Option<Address>,
        auth_key: &[u8],
    ) -> Result<Arc<Self>> {
        let address = address
            .map_or_else(|| random::bytes().map(u64::from_ne_bytes).map(Address::Token), Ok)?;
        Self::open_on(domain, settings, &address, link_choice(domain, auth_key)?)
    }

    /// For one connection, which it is going to ask for or to accept.
    pub fn open_connected(
        domain: &Arc<Domain>,
        settings: Settings,
        (address, listens): (&Address, Listens),
        auth_key: &[u8],
    ) -> Result<Arc<Self>> {
        let choice = LinkChoice { listens, ..link_choice(domain, auth_key)? };
        Self::open_on(domain, settings, address, choice)
    }

    fn open_on(
        domain: &Arc<Domain>,
        settings: Settings,
        address: &Address,
        choice: LinkChoice,
    ) -> Result<Arc<Self>> {
        let provider = domain.provider();
        let links = LinkSet::open(address, choice).inspect_err(|error| {
            log!(Warn, provider, EpCtrl, "cannot listen at {address}: {error}")
        })?;
        Ok(Self::around(domain, Engine::new(Held::new(domain), settings, links)))
    }

    fn around(domain: &Arc<Domain>, engine: Box<Engine>) -> Arc<Self> {
        let watchlist = engine.transport.watchlist().clone();
        let (scope, engine) = (engine.core.scope().clone(), Some(engine));
        let state = State { engine, wakers: Vec::new(), bound: Vec::new(), listing: None };
        domain.enrol(Arc::new(Self {
            enabled_in: AtomicU32::new(0),
            state: Lock::new(state, domain.sharing()),
            opened_in: fork::generation(),
            watchlist,
            scope,
            domain: Held::new(domain),
        }))
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// Its GPU settings.
    pub fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }

    #[inline(always)]
    pub fn is_enabled(&self) -> bool {
        self.enabled_in.load(Acquire) == fork::generation()
    }

    /// Refuses a forked child.
    pub fn check_process(&self) -> Result<()> {
        if self.opened_in == fork::generation() { Ok(()) } else { Err(Error::OPBADSTATE) }
    }

    /// Runs a control operation, whether or not the endpoint is enabled.
    pub fn configure<R>(&self, change: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        self.check_process()?;
        change(self.state.lock().engine.as_mut().ok_or(Error::OPBADSTATE)?)
    }

    /// `configure`, for a change that needs no link and cannot fail.
    fn with_core<R>(&self, change: impl FnOnce(&mut Core) -> R) -> Result<R> {
        self.configure(|engine| Ok(change(&mut engine.core)))
    }

    /// Runs one of the engine's `try_` calls, which leave nothing for a sleeper to do.
    #[inline(always)]
    pub fn try_fast_path(&self, attempt: impl FnOnce(&mut Engine) -> bool) -> bool {
        if !self.is_enabled() {
            return false;
        }
        match &mut self.state.lock().engine {
            Some(engine) => attempt(engine),
            None => false,
        }
    }

    /// `try_fast_path`, unless other threads use the endpoint too.
    #[inline(always)]
    pub fn try_unopposed(&self, attempt: impl FnOnce(&mut Engine) -> bool) -> bool {
        if self.is_enabled()
            && let Some(mut state) = self.state.lock_unopposed()
            && let Some(engine) = &mut state.engine
        {
            return attempt(engine);
        }
        false
    }

    /// Runs any data operation.
    #[inline(always)]
    pub fn post<R>(&self, operation: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        if !self.is_enabled() {
            return Err(Error::OPBADSTATE);
        }
        let mut state = self.state.lock();
        let engine = state.engine.as_mut().ok_or(Error::OPBADSTATE)?;
        let result = operation(engine);
        if engine.transport.is_asleep() {
            state.review_sleep();
        }
        if result.as_ref().is_err_and(|error| *error == Error::AGAIN) {
            self.consider_yielding(state);
        }
        result
    }

    #[inline(always)]
    fn consider_yielding(&self, state: crate::sys::lock::Guard<'_, State>) {
        if state.engine.as_ref().is_some_and(|engine| engine.transport.pace.should_yield()) {
            drop(state);
            self.yield_core();
        }
    }

    #[cold]
    fn yield_core(&self) {
        let crowded = pace::yield_core();
        if let Some(engine) = &mut self.state.lock().engine {
            engine.transport.pace.set_crowded(crowded);
        }
    }

    pub fn address(&self) -> Result<Address> {
        self.configure(|engine| Ok(engine.transport.address().clone()))
    }

    fn before_enabling(&self, change: impl FnOnce(&mut LinkSet) -> Result<()>) -> Result<()> {
        self.configure(|engine| {
            if self.is_enabled() { Err(Error::OPBADSTATE) } else { change(&mut engine.transport) }
        })
    }

    pub fn set_address(&self, address: &Address) -> Result<()> {
        self.before_enabling(|links| {
            links.move_to(address).map(|()| self.scope.set_card(links.card()))
        })
    }

    pub fn uses_shared_memory(&self) -> Result<bool> {
        self.configure(|engine| Ok(engine.transport.has_shm()))
    }

    pub fn permit_shared_memory(&self, permitted: bool) -> Result<()> {
        let needs_ipc = self.domain.caps() & FI_HMEM != 0 && self.scope.requires_p2p();
        if !permitted && (self.domain.provider() == Provider::Shm || needs_ipc) {
            return Err(Error::OPNOTSUPP);
        }
        self.before_enabling(|links| {
            links.choose_shm(permitted && offers_shm(self.domain.provider()))
        })
    }

    pub fn enable(self: &Arc<Self>) -> Result<()> {
        if !self.is_enabled() {
            self.configure(|engine| match engine.core.has_msg_conn() {
                true if engine.core.msg_conn().events.is_none() => Err(Error::NOEQ),
                false if engine.core.vector().is_none() => Err(Error::NOAV),
                _ => self.join_shared_receive(&mut engine.core),
            })?;
            let own = Arc::downgrade(self);
            if let State { engine: Some(engine), listing, .. } = &mut *self.state.lock() {
                engine.core.on_first_queued_inject(Box::new(|size| exiting::register(own, size)));
                *listing = Some(registry::Listing::of(engine));
            }
            self.enabled_in.store(self.opened_in, Release);
            self.domain.attach(self.clone()).inspect_err(|_| self.enabled_in.store(0, Release))?;
            // Whoever fell asleep before now has not asked the links to wake them.
            self.state.lock().bound.iter().for_each(binding::Bound::wake_sleepers);
            launcher::note(Milestone::Opened);
            launcher::introduce(|| {
                let links = self.configure(|engine| Ok(engine.transport.describe()));
                format!("provider {}, {}", self.domain.provider(), links.unwrap_or_default())
            });
        }
        Ok(())
    }

    /// Unfinished operations are dropped with no entry. What was injected or reported complete is
    /// delivered, for as long as `FI_LINGER` allows all of them together.
    pub fn close(shards: &[Arc<Self>]) {
        let deadline = Instant::now() + link::linger_time();
        for (shard, left) in shards.iter().zip((1..=shards.len() as u32).rev()) {
            // One with a stalled peer must leave the others their part.
            let now = Instant::now();
            shard.close_by(now + deadline.saturating_duration_since(now) / left);
        }
    }

    fn close_by(self: &Arc<Self>, deadline: Instant) {
        if self.opened_in != fork::generation() {
            // The parent's endpoint lives on, and another thread may have held its lock at the fork.
            return std::mem::forget(self.clone());
        }
        self.enabled_in.store(0, Release);
        self.domain.triggers().forget(&**self);
        self.unbind_all();
        self.leave_shared_receive();
        let Some(mut engine) = self.state.lock().engine.take() else { return };
        // It is listed for as long as it lingers.
        let _listing = self.state.lock().listing.take();
        engine.core.silence_completers();
        engine.deliver_owed_frames(deadline);
        engine.flush_injects();
        let Engine { core, transport } = &mut *engine;
        let (pid, provider) = (std::process::id(), self.domain.provider().name());
        let shard = Some(transport.shard()).filter(|&it| it > 0).map(|it| format!(" shard {it}"));
        let prefix =
            format!("weft: {pid} {provider} {}{}:", transport.address(), shard.unwrap_or_default());
        let has_hmem = self.domain.caps() & FI_HMEM != 0;
        if has_hmem {
            // A peer that sees the lane end has its memory back.
            hmem::await_peer_copies();
        }
        transport.close(deadline, &core.lanes_with_cts());
        if has_hmem {
            // Until then, another endpoint of this process could start one with our memory.
            hmem::await_peer_copies();
            hmem::forget_cached();
        }
        if settings::STATS.get() {
            let mut summary = core.summary(&prefix);
            for (vendor, calls) in has_hmem.then(hmem::driver_calls).into_iter().flatten() {
                summary += &format!("{prefix} {vendor} calls in this process: {calls}\n");
            }
            let interface = format!("{prefix} domain {}\n", self.domain.name());
            let _ = std::io::stderr().write_all((summary + &interface).as_bytes());
        }
    }
}

fn job_secret(auth_key: &[u8]) -> Result<Secret> {
    if !auth_key.is_empty() {
        return Ok(Some(auth_key.into()));
    }
    let secret = settings::TCP_SECRET.get();
    // Any other bad line is only ignored. That would open a port that was meant to be guarded.
    if let (None, Some(line)) = (&secret, settings::TCP_SECRET.ignored_line()) {
        log!(Warn, log::Core, EpCtrl, "cannot open an endpoint: {line} fails to set FI_TCP_SECRET");
        return Err(Error::INVAL);
    }
    Ok(secret.map(|secret| secret.as_bytes().into()))
}

fn link_choice(domain: &Domain, auth_key: &[u8]) -> Result<LinkChoice> {
    let provider = domain.provider();
    let tcp = matches!(provider, Provider::Hybrid | Provider::Tcp);
    let verbs = matches!(provider, Provider::Hybrid | Provider::Verbs);
    let secret = if tcp || verbs { job_secret(auth_key)? } else { None };
    let (listens, interface) = (Listens::ToAnyone, domain.source().and_then(Address::ip));
    let (shm, fallback, rails) = (offers_shm(provider), domain.fallback(), domain.rails().to_vec());
    let directory = Some(domain.regions().directory().clone());
    let (dscp, domain_id, domain) = (domain.dscp(), domain.id(), domain.name().into());
    Ok(LinkChoice {
        shm,
        tcp,
        verbs,
        secret,
        listens,
        interface,
        fallback,
        rails,
        domain,
        domain_id,
        dscp,
        directory,
    })
}

impl Engine {
    /// True if that has done all of a poll's work. The poll before it has seen to the clock.
    #[inline(never)]
    fn spin_for_reply(&mut self) -> bool {
        self.core.is_idle()
            && match self.transport.spin_for_reply(&mut self.core) {
                Spun::Nothing => false,
                Spun::Run => self.core.is_idle(),
                Spun::Frame => {
                    // An answer must not wait for a look at the next slot.
                    if !self.core.is_idle() {
                        self.progress_scheduled();
                    }
                    self.core.is_idle() && !self.core.domain().triggers().has_work()
                }
            }
    }
}

impl State {
    /// After a call into an endpoint that somebody sleeps on. If the call used up the event that
    /// would have woken them, or left work that no event announces, they must look again.
    #[cold]
    fn review_sleep(&mut self) {
        let Some(engine) = &mut self.engine else { return };
        if engine.transport.was_disturbed() || !engine.core.is_idle() {
            engine.transport.get_up();
            self.wakers.drain(..).for_each(|waker| waker.signal());
        }
    }
}

impl Progress for Endpoint {
    fn progress(&self) {
        if !self.is_enabled() {
            return;
        }
        // Whoever holds the lock may only be posting, so this waits rather than skips its turn.
        let mut state = self.state.lock();
        let is_unopposed = state.is_unopposed();
        let Some(engine) = &mut state.engine else { return };
        if engine.transport.expects_reply() && is_unopposed && engine.spin_for_reply() {
            return;
        }
        let has_worked = engine.progress();
        if engine.core.has_msg_conn() {
            engine.tend_msg_conn();
        }
        if engine.transport.is_asleep() {
            state.review_sleep();
        }
        if has_worked {
            drop(state)
        } else {
            self.consider_yielding(state)
        }
        if self.domain.triggers().has_work() {
            self.domain.triggers().poll();
        }
    }

    fn arm(&self, waker: &Arc<EventFd>) -> bool {
        if !self.is_enabled() {
            return true;
        }
        self.domain.triggers().arm(waker);
        let mut state = self.state.lock();
        let State { engine: Some(engine), wakers, .. } = &mut *state else { return true };
        if !engine.settle() {
            return false;
        }
        if engine.core.has_msg_conn() {
            engine.tend_msg_conn();
        }
        if !wakers.iter().any(|known| Arc::ptr_eq(known, waker)) {
            wakers.push(waker.clone());
        }
        engine.transport.fall_asleep(engine.core.fall_asleep())
    }

    fn is_stalled(&self) -> bool {
        self.is_enabled()
            && self.state.lock().engine.as_deref().is_some_and(|it| it.core.is_stalled())
    }

    fn watchlist(&self) -> &Arc<Watchlist> {
        &self.watchlist
    }
}

impl Lockless for Endpoint {
    fn start_locking(&self) {
        self.state.end_serial_use();
    }
}

impl RemovalWatcher for Endpoint {
    fn removed(&self, fi_addr: u64, address: &Address) {
        // A closed or inherited endpoint has no route to forget.
        let _ = self.with_core(|core| core.forget_address(fi_addr, address));
        // A sleeper has not set the alarm for ending the connection.
        let _ = self.post(|_| Ok(()));
    }
}
