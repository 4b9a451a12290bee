//! Device memory: who may do what with it, and the ways to move it. `docs/gpu.md` is the manual.

mod access;
mod card;
mod cuda;
mod direct;
mod driver;
mod failure;
mod ipc;
mod library;
mod lines;
mod mappings;
mod memory;
mod pipeline;
mod policy;
pub mod process;
mod reach;
mod registry;
mod rocr;
mod scope;
mod segments;
mod staging;
mod vendor;

use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use self::access::{Piece, Way};
pub use self::card::{Dmabuf, NicAccess};
use self::driver::Driver;
pub use self::driver::{Caps, OwnCopies, Place};
pub use self::failure::{Failure, Outcome};
pub use self::ipc::Description;
pub use self::pipeline::FETCH_UNIT;
use self::policy::Means;
pub use self::policy::{Origin, Setting};
pub use self::reach::Reach;
pub use self::scope::Scope;
pub use self::segments::{Registered, Segments, Visit};
use self::staging::Staging;
pub use self::staging::await_peer_copies;
pub use self::vendor::Vendor;
use crate::abi::{FI_HMEM_SYSTEM, fi_hmem_iface};
use crate::config::log::{Core, log};
use crate::config::settings;
use crate::error::Error;
use crate::sys::once::Once;

/// In the order of `enum fi_hmem_iface`, as `FI_HMEM` spells them.
const INTERFACES: [&str; 6] = ["system", "cuda", "rocr", "ze", "neuron", "synapseai"];

/// Refuses, by name, every interface that has no driver here.
pub fn check_interface(iface: fi_hmem_iface) -> Outcome<Vendor> {
    let vendor = Vendor::ALL.into_iter().find(|vendor| vendor.iface() == iface);
    vendor.ok_or_else(|| match INTERFACES.get(iface as usize) {
        Some(name) if iface != FI_HMEM_SYSTEM => {
            Failure::new(Error::NOSYS, format!("FI_HMEM_{} is not supported", name.to_uppercase()))
        }
        _ => Failure::new(Error::INVAL, format!("{iface} is not a device interface")),
    })
}

fn names(list: &str, vendor: Vendor) -> bool {
    let own = INTERFACES[vendor.iface() as usize];
    list.split([';', ',']).any(|name| name.trim().eq_ignore_ascii_case(own))
}

/// Whether a program that has not asked for device memory may have some: `FI_HMEM` names an
/// interface, or is unset and the process has a driver loaded already.
pub fn is_in_use() -> bool {
    let list = settings::HMEM.get();
    Vendor::ALL.into_iter().any(|vendor| match &list {
        Some(list) => names(list, vendor),
        None => library::of(vendor).is_in_process(),
    })
}

/// Loads the driver if this is its first use.
fn driver_of(vendor: Vendor) -> Result<&'static dyn Driver, &'static Failure> {
    // Every registration comes here, and must not wait for the store's lock.
    static DRIVERS: [Once<Outcome<&dyn Driver>>; Vendor::ALL.len()] = [const { Once::new() }; _];
    let open = || match settings::HMEM.settle() {
        Some(list) if !names(&list, vendor) => {
            let name = INTERFACES[vendor.iface() as usize];
            Err(Failure::new(Error::NODEV, format!("FI_HMEM={list} leaves out {name}")))
        }
        _ => match vendor {
            Vendor::Cuda => cuda::open(),
            Vendor::Rocr => rocr::open(),
        }
        .map_err(|failure| Failure::new(Error::NODEV, failure.cause)),
    };
    DRIVERS[vendor as usize].get_or_init(open).as_ref().copied()
}

/// Those that have devices.
fn drivers() -> impl Iterator<Item = &'static dyn Driver> {
    Vendor::ALL.into_iter().filter_map(|vendor| driver_of(vendor).ok())
}

/// All false, with no devices, where the driver is missing or left out.
pub fn caps(vendor: Vendor) -> Caps {
    driver_of(vendor).map(Driver::caps).unwrap_or_default()
}

/// What an object with `FI_HMEM` has to work with.
fn means(driver: &dyn Driver, has_local_link: bool) -> Means {
    let (vendor, caps) = (driver.vendor(), driver.caps());
    let peer_copy = caps.ipc && has_local_link;
    Means { vendor, mapped_copy: caps.mapped_copy, peer_copy, own_copies: false }
}

/// Whether a provider may offer `FI_HMEM`, or else why not. It loads the drivers.
pub fn check_offer(has_local_link: bool) -> Outcome<()> {
    if drivers().next().is_none() {
        let causes = Vendor::ALL.map(|it| driver_of(it).err().map_or("", |why| &why.cause));
        return Err(Failure::new(Error::NODEV, causes.join("; ")));
    }
    let value_of = |setting| process::get(setting).0;
    let has_way =
        |it| policy::has_way(value_of, means(it, has_local_link), || card::access(it, None));
    if drivers().any(has_way) {
        return Ok(());
    }
    let restricting = Setting::ALL.into_iter().filter(|it| it.restricts(value_of(*it)));
    let causes = restricting.map(process::explain).collect::<Vec<_>>().join("; ");
    Err(Failure::new(Error::PERM, format!("no way to move device memory is left by {causes}")))
}

/// For a domain with `FI_HMEM`: makes now the calls that could meet a kernel's launch in mid-run.
pub fn prepare(domain: &Arc<Scope>) {
    domain.enlist();
    for driver in drivers() {
        let Some(pass) = domain.pass(driver.vendor()) else { continue };
        let note = |why: Failure| log!(Info, Core, Domain, "preparing a device: {}", why.cause);
        if domain.get(Setting::SyncMemops) != 0 {
            driver.order_contexts(&pass).unwrap_or_else(note);
        }
        for context in driver.contexts_in_use() {
            Staging::of(driver, &pass, context).map(drop).unwrap_or_else(note);
        }
    }
}

/// Lets go of what is only cached, so that memory which has been freed returns to its device.
pub fn forget_cached() {
    ipc::forget_imports();
    mappings::forget(|_, _| true);
}

/// The calls into each vendor's driver that the library has made in this process.
pub fn driver_calls() -> impl Iterator<Item = (&'static str, u64)> {
    let calls = |vendor| library::of(vendor).calls.load(Ordering::Relaxed);
    drivers().map(move |it| (it.vendor().name(), calls(it.vendor())))
}
