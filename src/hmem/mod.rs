//! Device memory: who may do what with it, and the ways to move it. `docs/gpu.md` is the manual.

mod access;
mod cuda;
mod driver;
mod failure;
mod ipc;
mod memory;
mod policy;
pub mod process;
mod reach;
mod scope;
mod segments;
mod staging;

use std::sync::atomic::Ordering;

pub use self::access::{Piece, Way};
use self::driver::Driver;
pub use self::driver::{Caps, OwnCopies, Place};
pub use self::failure::{Failure, Outcome};
pub use self::ipc::{Description, forget_imports};
pub use self::memory::NicAccess;
pub use self::policy::{Means, Origin, Setting};
pub use self::reach::Reach;
pub use self::scope::Scope;
pub use self::segments::{Registered, Segments, Visit};
use crate::abi::{FI_HMEM_CUDA, FI_HMEM_SYSTEM, fi_hmem_iface};
use crate::config::settings;
use crate::error::Error;
use crate::mem::nic_copy::{self, GpuAccess};
use crate::sys::once::Once;

/// In the order of `enum fi_hmem_iface`, as `FI_HMEM` spells them.
const INTERFACES: [&str; 6] = ["system", "cuda", "rocr", "ze", "neuron", "synapseai"];

/// Refuses, by name, every interface that has no driver here.
pub fn check_interface(iface: fi_hmem_iface) -> Outcome<()> {
    match INTERFACES.get(iface as usize) {
        Some(_) if iface == FI_HMEM_CUDA => Ok(()),
        Some(name) if iface != FI_HMEM_SYSTEM => {
            let cause = format!("FI_HMEM_{} is not supported", name.to_uppercase());
            Err(Failure::new(Error::NOSYS, cause))
        }
        _ => Err(Failure::new(Error::INVAL, format!("{iface} is not a device interface"))),
    }
}

fn names(list: &str, iface: fi_hmem_iface) -> bool {
    list.split([';', ',']).any(|name| name.trim().eq_ignore_ascii_case(INTERFACES[iface as usize]))
}

/// Whether `FI_HMEM` is set, and names an interface that has a driver here.
pub fn is_asked_for_by_name() -> bool {
    settings::HMEM.get().is_some_and(|list| names(&list, FI_HMEM_CUDA))
}

/// Loads the driver if this is its first use.
fn driver_of(iface: fi_hmem_iface) -> Outcome<&'static dyn Driver> {
    // Every registration comes here, and must not wait for the store's lock.
    static LIST: Once<Option<String>> = Once::new();
    check_interface(iface)?;
    match LIST.get_or_init(|| settings::HMEM.settle()) {
        Some(list) if !names(list, iface) => {
            let name = INTERFACES[iface as usize];
            Err(Failure::new(Error::NODEV, format!("FI_HMEM={list} leaves out {name}")))
        }
        _ => cuda::open(),
    }
}

/// All false, with no devices, where the driver is missing or left out.
pub fn caps(iface: fi_hmem_iface) -> Caps {
    driver_of(iface).map(Driver::caps).unwrap_or_default()
}

/// What an object with `FI_HMEM` has to work with.
pub fn means(has_local_link: bool) -> Means {
    let caps = caps(FI_HMEM_CUDA);
    let peer_copy = caps.ipc && has_local_link;
    Means { mapped_copy: caps.mapped_copy, peer_copy, own_copies: false }
}

/// The ways to register device memory that both its driver and an RDMA device have.
fn card_access() -> GpuAccess {
    let caps = caps(FI_HMEM_CUDA);
    let card = nic_copy::PROVIDER.get().filter(|_| caps.p2p);
    let card = card.map(|card| card.gpu_access()).unwrap_or_default();
    GpuAccess { dmabuf: card.dmabuf && caps.dmabuf, ..card }
}

/// Whether a provider may offer `FI_HMEM`, or else why not. It loads the driver.
pub fn check_offer(has_local_link: bool) -> Outcome<()> {
    driver_of(FI_HMEM_CUDA)?;
    let value_of = |setting| process::get(setting).0;
    if policy::has_way(value_of, means(has_local_link), card_access) {
        return Ok(());
    }
    let restricting = Setting::ALL.into_iter().filter(|it| it.restricts(value_of(*it)));
    let causes = restricting.map(process::explain).collect::<Vec<_>>().join("; ");
    Err(Failure::new(Error::PERM, format!("no way to move device memory is left by {causes}")))
}

/// The calls into device drivers that the library has made in this process.
pub fn driver_calls() -> u64 {
    cuda::CALLS.load(Ordering::Relaxed)
}
