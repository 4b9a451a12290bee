//! Actions that wait for a device, or a thread, to write a variable in host memory.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use parking_lot::Mutex;

use super::action::Action;
use crate::abi::{FI_HMEM_SYSTEM, fi_hmem_iface};
use crate::error::{Error, Result};
use crate::hmem::{self, Outcome, Scope};
use crate::limits::XPU_TRIGGERS;
use crate::sys::fork::PerProcess;

/// The variables that one device can write. They are never freed: that could wait for a kernel,
/// and a kernel may still write one after its trigger was cancelled.
pub struct Pool {
    variables: &'static [AtomicU64],
    spare: Mutex<Spare>,
}

struct Spare {
    /// Longest unused first, so that a late write is unlikely to meet the variable's next user.
    indices: VecDeque<u32>,
    /// No two triggers have the same value, so nothing need be reset.
    last_value: u64,
}

/// By the device's context; `None` is the host.
type Pools = Mutex<Vec<(Option<u64>, &'static Pool)>>;
static POOLS: PerProcess<Pools> = PerProcess::new();

impl Pool {
    /// The first call for a device allocates, which needs leave to call its driver.
    pub fn of(scope: &Scope, iface: fi_hmem_iface, device: i32) -> Outcome<&'static Self> {
        let reach = (iface != FI_HMEM_SYSTEM).then(|| hmem::Reach::of(scope, iface, device));
        let reach = reach.transpose()?;
        let key = reach.as_ref().map(hmem::Reach::id);
        let find = || POOLS.get().lock().iter().find(|(known, _)| *known == key).map(|it| it.1);
        if let Some(pool) = find() {
            return Ok(pool);
        }
        // Allocating may wait for a kernel, so other devices' triggers must not wait for it.
        let variables = match reach {
            Some(reach) => reach.words(scope, XPU_TRIGGERS)?,
            None => Box::leak((0..XPU_TRIGGERS).map(|_| AtomicU64::new(0)).collect()),
        };
        let spare = Spare { indices: (0..XPU_TRIGGERS as u32).collect(), last_value: 0 };
        let pool = Box::leak(Box::new(Self { variables, spare: Mutex::new(spare) }));
        POOLS.get().lock().push((key, pool));
        Ok(find().unwrap_or(pool))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Signal {
    variable: &'static AtomicU64,
    value: u64,
}

impl Signal {
    /// What the writer stored before the variable is visible once this is true.
    #[inline]
    pub fn is_given(&self) -> bool {
        self.variable.load(Acquire) == self.value
    }
}

/// Gives its variable back when dropped.
struct Lease {
    pool: &'static Pool,
    index: u32,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.spare.lock().indices.push_back(self.index);
    }
}

/// In posting order.
#[derive(Default)]
pub(super) struct Signals(VecDeque<(Signal, Lease, Action)>);

impl Signals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn awaited(&self) -> impl Iterator<Item = Signal> {
        self.0.iter().map(|&(signal, ..)| signal)
    }

    /// Returns the variable's address and value; `FI_EAGAIN` if all of the pool's are in use.
    pub fn add(&mut self, pool: &'static Pool, action: Action) -> Result<(usize, u64)> {
        let mut spare = pool.spare.lock();
        let index = spare.indices.pop_front().ok_or(Error::AGAIN)?;
        spare.last_value += 1;
        let (variable, value) = (&pool.variables[index as usize], spare.last_value);
        self.0.push_back((Signal { variable, value }, Lease { pool, index }, action));
        Ok((variable.as_ptr().expose_provenance(), value))
    }

    /// Looks at the newest first, so that signals that are given in order are taken in order,
    /// however the looks and the writes interleave.
    pub fn take_due(&mut self, ready: &mut VecDeque<Action>) {
        let first = ready.len();
        for index in (0..self.0.len()).rev() {
            if self.0[index].0.is_given() {
                ready.extend(self.0.remove(index).map(|(.., action)| action));
            }
        }
        ready.make_contiguous()[first..].reverse();
    }

    pub fn withdraw(&mut self, mut choose: impl FnMut(&Action) -> bool, taken: &mut Vec<Action>) {
        let (chosen, kept): (VecDeque<_>, _) = self.0.drain(..).partition(|(.., it)| choose(it));
        self.0 = kept;
        taken.extend(chosen.into_iter().map(|(.., action)| action));
    }
}
