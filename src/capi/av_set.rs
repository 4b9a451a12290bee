//! `fi_av_set`: ordered subsets of an address vector, which name the members of a group.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;

use super::handle::{Handle, input, output, status, table};
use super::object::{check_flags, close_freely, invalid, object, open};
use super::unsupported::fid_ops;
use crate::abi::*;
use crate::error::{Error, Result};
use crate::object::Held;
use crate::object::av::AddressVector;
use crate::proto::collective::AddressSet;

/// `FI_BARRIER_SET` to `FI_GATHER_SET`, which are in the order of `fi_collective_op`.
pub const EVERY_COLLECTIVE: u64 = 2 * FI_GATHER_SET - FI_BARRIER_SET;

pub struct Set {
    pub vector: Held<AddressVector>,
    pub addresses: Mutex<AddressSet>,
    /// Those of `EVERY_COLLECTIVE` that its groups may use.
    pub collectives: u64,
}

object!(Set, fid_av_set, fid_ops(close_freely::<Set>));

static OPS: fi_ops_av_set = fi_ops_av_set {
    size: size_of::<fi_ops_av_set>(),
    set_union: Some(unite),
    intersect: Some(intersect),
    diff: Some(subtract),
    insert: Some(insert),
    remove: Some(remove),
    addr: Some(address),
};

/// Naming none means all.
pub fn collectives_in(flags: u64) -> u64 {
    if flags & EVERY_COLLECTIVE == 0 { EVERY_COLLECTIVE } else { flags & EVERY_COLLECTIVE }
}

pub unsafe extern "C" fn fi_av_set(
    vector: *mut fid_av,
    attr: *mut fi_av_set_attr,
    set: *mut *mut fid_av_set,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(set, || {
            let (vector, attr) = (Handle::<Arc<AddressVector>>::get(vector)?, input(attr)?);
            let allowed = FI_UNIVERSE | EVERY_COLLECTIVE;
            check_flags(vector.domain().provider(), "fi_av_set", attr.flags, allowed)?;
            let set = Set {
                vector: Held::new(vector),
                addresses: Mutex::new(first_members(vector, attr)?),
                collectives: collectives_in(attr.flags),
            };
            let fid = Handle::<Set>::fid(FI_CLASS_AV_SET, context);
            Ok(Handle::publish(fid_av_set { fid, ops: table(&OPS) }, set))
        })
    }
}

fn first_members(vector: &AddressVector, attr: &fi_av_set_attr) -> Result<AddressSet> {
    let provider = vector.domain().provider();
    let (start, end, stride) = match (attr.start_addr, attr.end_addr) {
        _ if attr.flags & FI_UNIVERSE != 0 => (0, u64::MAX, 1),
        (FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL) => return Ok(AddressSet::default()),
        (start, end) if start <= end && end != FI_ADDR_NOTAVAIL && attr.stride > 0 => {
            (start, end, attr.stride as usize)
        }
        _ => return Err(invalid!(provider, Av, "a set's range needs both ends, and a stride")),
    };
    let range = (start..vector.extent().min(end.saturating_add(1))).step_by(stride);
    Ok(range.filter(|&fi_addr| vector.address(fi_addr).is_some()).collect())
}

macro_rules! combinations {
    ($($name:ident)*) => {$(
        unsafe extern "C" fn $name(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
            // SAFETY: the program passes open handles or NULL.
            status(|| unsafe { combine(set, other, AddressSet::$name) })
        }
    )*};
}

combinations!(unite intersect subtract);

/// # Safety
/// Both are NULL or open handles.
unsafe fn combine(
    set: *mut fid_av_set,
    other: *const fid_av_set,
    change: fn(&mut AddressSet, &AddressSet),
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (set, other) = unsafe { (Handle::<Set>::get(set)?, Handle::<Set>::get(other)?) };
    if !Arc::ptr_eq(set.vector.arc(), other.vector.arc()) {
        return Err(invalid!(set.vector.domain().provider(), Av, "the sets are of two vectors"));
    }
    // A copy, as the two may be one set.
    let other = other.addresses.lock().clone();
    change(&mut set.addresses.lock(), &other);
    Ok(())
}

unsafe extern "C" fn insert(set: *mut fid_av_set, fi_addr: fi_addr_t) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle.
        let set = unsafe { Handle::<Set>::get(set) }?;
        let is_known = fi_addr < set.vector.extent() && set.vector.address(fi_addr).is_some();
        if is_known && set.addresses.lock().insert(fi_addr) {
            return Ok(());
        }
        let why = if is_known { "in the set already" } else { "not in the vector" };
        Err(invalid!(set.vector.domain().provider(), Av, "the address {fi_addr} is {why}"))
    })
}

unsafe extern "C" fn remove(set: *mut fid_av_set, fi_addr: fi_addr_t) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle.
        let set = unsafe { Handle::<Set>::get(set) }?;
        set.addresses.lock().remove(fi_addr).then_some(()).ok_or(Error::INVAL)
    })
}

/// A join needs only its set, so this serves just to be passed to one.
unsafe extern "C" fn address(set: *mut fid_av_set, result: *mut fi_addr_t) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        Handle::<Set>::get(set)?;
        output(result)?.write(set.addr() as u64);
        Ok(())
    })
}
