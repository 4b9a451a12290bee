//! Where this process's engines are, so that `weft-stat` can find them from outside.
#![expect(unsafe_code, reason = "it follows the addresses of another process")]

use std::fmt::{self, Write};
use std::ptr;

use slab::Slab;

use crate::proto::engine::Engine;
use crate::sys::fork;
use crate::sys::pthread_mutex::PthreadMutex;

/// The address of each, and the fork generation that it belongs to.
static ENGINES: PthreadMutex<Slab<(usize, u32)>> = PthreadMutex::new(Slab::new());

/// What there is to say of each endpoint of another library, and its fork generation.
static EXTERNAL: PthreadMutex<Slab<(String, u32)>> = PthreadMutex::new(Slab::new());

pub struct ExternalListing(usize);

impl ExternalListing {
    /// `facts` are `name=value` pairs with tabs between.
    pub fn of(facts: String) -> Self {
        Self(EXTERNAL.with(|all| all.insert((facts, fork::generation()))))
    }
}

impl Drop for ExternalListing {
    fn drop(&mut self) {
        EXTERNAL.with(|all| all.remove(self.0));
    }
}

/// An engine's place in the list. It must be dropped before the engine moves or ends.
pub struct Listing(usize);

impl Listing {
    pub fn of(engine: &Engine) -> Self {
        let entry = (ptr::from_ref(engine).expose_provenance(), fork::generation());
        Self(ENGINES.with(|engines| engines.insert(entry)))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        ENGINES.with(|engines| engines.remove(self.0));
    }
}

/// Describes the endpoints of another process, which has this library `shift` bytes further on.
///
/// # Safety
/// That process's memory is mapped here, privately and at its own addresses. It may have been
/// copied in the middle of a change, so this process must be one that may crash.
pub unsafe fn describe_other(shift: isize, out: &mut impl Write) -> fmt::Result {
    fn theirs<T>(own: &'static T, shift: isize) -> *const T {
        ptr::with_exposed_provenance(ptr::from_ref(own).addr().wrapping_add_signed(shift))
    }
    // SAFETY: the caller's promise: one library has its statics at the same offsets everywhere.
    let (engines, external, generation) = unsafe {
        (&*theirs(&ENGINES, shift), &*theirs(&EXTERNAL, shift), &*theirs(&fork::GENERATION, shift))
    };
    let generation = generation.load(std::sync::atomic::Ordering::Relaxed);
    external.with(|all| {
        let mut own = all.iter().filter(|(_, entry)| entry.1 == generation);
        own.try_for_each(|(_, (facts, _))| writeln!(out, "endpoint\t{facts}"))
    })?;
    engines.with(|engines| {
        engines.iter().filter(|(_, entry)| entry.1 == generation).try_for_each(|(_, entry)| {
            // SAFETY: a listed engine is alive.
            let engine = unsafe { &*ptr::with_exposed_provenance::<Engine>(entry.0) };
            let (domain, address) = (engine.core.domain(), engine.transport.address());
            let (provider, name) = (domain.provider(), domain.name());
            let shard = engine.transport.shard();
            write!(
                out,
                "endpoint\taddress={address}\tshard={shard}\tprovider={provider}\tdomain={name}"
            )?;
            engine.core.inspect(out)
        })
    })
}
