//! Host memory that a device's kernels can write, and that the host watches with no driver call.

use std::sync::atomic::AtomicU64;

use super::driver::{Context, Driver};
use super::{Failure, Outcome, Scope, check_interface, driver_of};
use crate::abi::fi_hmem_iface;

/// A device's context. What is allocated in it is gone once it has been destroyed.
pub struct Reach {
    driver: &'static dyn Driver,
    context: Context,
}

impl Reach {
    pub fn of(scope: &Scope, iface: fi_hmem_iface, device: i32) -> Outcome<Self> {
        let vendor = check_interface(iface)?;
        let driver = driver_of(vendor).map_err(Failure::clone)?;
        Ok(Self { driver, context: driver.context_of(scope.pass(vendor).as_ref(), device)? })
    }

    /// No other context ever has it.
    pub fn id(&self) -> u64 {
        self.context.id
    }

    /// Zeroed words, at the same address for the host and the device. They are never freed.
    pub fn words(&self, scope: &Scope, count: usize) -> Outcome<&'static [AtomicU64]> {
        let len = count * size_of::<u64>();
        let memory =
            self.driver.pinned_memory(&scope.enter(self.driver.vendor())?, self.context, len)?;
        // SAFETY: the memory is new, page-aligned and `len` bytes long.
        unsafe {
            memory.write_bytes(0, len);
            Ok(std::slice::from_raw_parts(memory.cast().as_ptr(), count))
        }
    }
}
