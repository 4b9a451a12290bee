//! Address vectors.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null;
use std::sync::Arc;

use super::av_input::{AddressReader, range_start, resolve, successor};
use super::handle::{Handle, array, counted, input, or_else, status, table};
use super::object::{check_flags, copy_out, copy_text_out, ensure_unused, invalid, object, open};
use super::text::text;
use super::unsupported::{fid_ops, takes4, takes5};
use crate::abi::*;
use crate::address::{Address, IpName};
use crate::config::log::log;
use crate::error::{Error, Failure, Result};
use crate::object::Holdable;
use crate::object::av::AddressVector;
use crate::object::domain::Domain;
use crate::object::event_queue::{Event, EventQueue, Subject};

type Vector = Handle<Arc<AddressVector>>;

const OPEN_FLAGS: u64 = FI_EVENT | FI_SYMMETRIC;
const INSERT_FLAGS: u64 = FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID | FI_FIREWALL_ADDR;
/// What an `fi_addr_t` has left beside its index.
const MAX_RX_CTX_BITS: c_int = 32;

object!(Arc<AddressVector>, fid_av, fi_ops { bind: Some(bind), ..fid_ops(close) });

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insert_service),
    insertsym: Some(insert_symmetric),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(to_text),
    av_set: Some(super::av_set::fi_av_set),
    insert_auth_key: Some(takes5),
    lookup_auth_key: Some(takes4),
    set_user_id: Some(set_user_id),
};

pub unsafe extern "C" fn fi_av_open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    vector: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(vector, || {
            let (domain, wanted) = (Handle::<Arc<Domain>>::get(domain)?, *input(attr)?);
            let provider = domain.provider();
            let name = text(wanted.name);
            let allowed = OPEN_FLAGS | if name.is_some() { FI_READ } else { FI_AV_USER_ID };
            check_flags(provider, "opening such a vector", wanted.flags, allowed)?;
            if wanted.r#type > FI_AV_TABLE {
                return Err(invalid!(provider, Av, "there is no vector type {}", wanted.r#type));
            }
            if !(0..=MAX_RX_CTX_BITS).contains(&wanted.rx_ctx_bits) {
                return Err(invalid!(provider, Av, "rx_ctx_bits is at most {MAX_RX_CTX_BITS}"));
            }
            let context_bits = wanted.rx_ctx_bits as u32;
            let vector = AddressVector::open(domain, name.as_deref(), context_bits, wanted.flags)?;
            if let Some(shared) = vector.shared() {
                (*attr).map_addr = shared.fi_addrs().as_ptr().cast_mut().cast();
            }
            if wanted.r#type == FI_AV_UNSPEC {
                (*attr).r#type = FI_AV_TABLE;
            }
            let fid = Vector::fid(FI_CLASS_AV, context);
            Ok(Handle::publish(fid_av { fid, ops: table(&OPS) }, Arc::new(vector)))
        })
    }
}

/// The arguments that the three ways to insert have in common.
struct Insertion {
    vector: *mut fid_av,
    results: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
}

impl Insertion {
    /// Inserts `count` addresses from `next`. One that fails does not stop the others.
    unsafe fn run(
        &self,
        count: usize,
        mut next: impl FnMut(&Domain, usize) -> Result<Address>,
    ) -> Result<usize> {
        // SAFETY: the caller passes the program's handle.
        let vector = unsafe { Vector::get(self.vector) }?;
        let queue = self.check(vector, count)?;
        let subject = |data: usize| Subject {
            fid: self.vector as usize,
            context: self.context as usize,
            data: data as u64,
        };
        let mut inserted = 0;
        for place in 0..count {
            // SAFETY: `check` found the arrays that the flags need, and they have `count` items.
            let outcome = unsafe { self.insert(vector, place, next(vector.domain(), place)) };
            match (outcome, queue) {
                (Ok(()), _) => inserted += 1,
                (Err(error), Some(queue)) => {
                    let text = format!("address {place} was not inserted: {error}");
                    queue.push_failure(subject(place), Failure::new(error, text));
                }
                (Err(_), None) => {}
            }
        }
        let Some(queue) = queue else { return Ok(inserted) };
        queue.push(Event::control(FI_AV_COMPLETE, subject(inserted)));
        Ok(0)
    }

    fn check<'a>(&self, vector: &'a AddressVector, count: usize) -> Result<Option<&'a EventQueue>> {
        let provider = vector.domain().provider();
        vector.ensure_writable()?;
        let queue = vector.insertion_queue()?;
        let mut allowed = INSERT_FLAGS;
        if queue.is_some() {
            allowed &= !FI_SYNC_ERR;
        }
        if vector.has_user_ids() || vector.shared().is_some() {
            allowed &= !FI_AV_USER_ID;
        }
        check_flags(provider, "inserting into this vector", self.flags, allowed)?;
        let lacks_ids = self.flags & FI_AV_USER_ID != 0 && self.results.is_null();
        let lacks_errors = self.flags & FI_SYNC_ERR != 0 && self.context.is_null();
        if count > 0 && (lacks_ids || lacks_errors) {
            return Err(invalid!(provider, Av, "the flags need an array that is NULL"));
        }
        if c_int::try_from(count).is_err() {
            return Err(invalid!(provider, Av, "{count} addresses are too many for one call"));
        }
        Ok(queue)
    }

    unsafe fn insert(
        &self,
        vector: &AddressVector,
        place: usize,
        address: Result<Address>,
    ) -> Result<()> {
        // SAFETY: the caller's promise that `place` is inside each array in use.
        unsafe {
            let result = (!self.results.is_null()).then(|| self.results.add(place));
            let id =
                result.filter(|_| self.flags & FI_AV_USER_ID != 0).map(|id| id.read_unaligned());
            let outcome = address.and_then(|address| vector.insert(address, id));
            if let Some(result) = result {
                result.write_unaligned(outcome.unwrap_or(FI_ADDR_NOTAVAIL));
            }
            if self.flags & FI_SYNC_ERR != 0 {
                let code = outcome.map_or_else(Error::code, |_| 0);
                self.context.cast::<c_int>().add(place).write(code);
            }
            outcome.map(drop)
        }
    }
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    addresses: *const c_void,
    count: usize,
    results: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes an open handle, and arrays of `count` items or NULL.
    counted(|| unsafe {
        if addresses.is_null() && count > 0 {
            return Err(Error::INVAL);
        }
        let mut reader = AddressReader::new(addresses);
        Insertion { vector, results, flags, context }
            .run(count, |domain, _| reader.next_entry(domain))
    }) as c_int
}

unsafe extern "C" fn insert_service(
    vector: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    results: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { insert_symmetric(vector, node, 1, service, 1, results, flags, context) }
}

unsafe extern "C" fn insert_symmetric(
    vector: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    results: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes an open handle, strings or NULL, and arrays for every address.
    counted(|| unsafe {
        let (node, service) = (text(node), text(service));
        let start = range_start(Vector::get(vector)?.domain(), node.as_deref(), service.as_deref());
        let (node, service) = (start.node, start.service);
        let step = |name: Option<&str>, steps| name.map(|name| successor(name, steps)).transpose();
        // Both ranges must exist from end to end, and a range needs a start.
        for (name, count) in [(node, nodes), (service, services)] {
            if count > 1 {
                step(name, count - 1)?.ok_or(Error::INVAL)?;
            }
        }
        node.or(service).ok_or(Error::INVAL)?;
        let count = nodes.checked_mul(services).ok_or(Error::INVAL)?;
        Insertion { vector, results, flags, context }.run(count, |domain, place| {
            let (node, service) = (step(node, place / services)?, step(service, place % services)?);
            resolve(domain, IpName { node: node.as_deref(), service: service.as_deref(), ..start })
        })
    }) as c_int
}

/// Removes all that it can, and reports the first that it cannot.
unsafe extern "C" fn remove(
    vector: *mut fid_av,
    fi_addrs: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle, and `count` values or NULL.
        let (vector, fi_addrs) = unsafe { (Vector::get(vector)?, array(fi_addrs, count)?) };
        let provider = vector.domain().provider();
        check_flags(provider, "fi_av_remove", flags, 0)?;
        vector.ensure_writable()?;
        let mut outcome = Ok(());
        for &fi_addr in fi_addrs {
            outcome = outcome.and(vector.remove(fi_addr).inspect_err(|error| {
                log!(Warn, provider, Av, "cannot remove fi_addr {fi_addr}: {error}");
            }));
        }
        outcome
    })
}

unsafe extern "C" fn lookup(
    vector: *mut fid_av,
    fi_addr: fi_addr_t,
    buffer: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the program passes an open handle, and room for `*len` bytes or NULL.
    status(|| unsafe {
        let vector = Vector::get(vector)?;
        let len = len.as_mut().filter(|len| **len == 0 || !buffer.is_null()).ok_or(Error::INVAL)?;
        let bytes = vector.domain().address_bytes(&vector.address(fi_addr).ok_or(Error::INVAL)?);
        copy_out(&bytes, buffer, std::mem::replace(len, bytes.len()));
        Ok(())
    })
}

unsafe extern "C" fn to_text(
    vector: *mut fid_av,
    address: *const c_void,
    buffer: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the program passes an open handle, an address, and room for `*len` bytes or NULL.
    or_else(null(), || unsafe {
        let (vector, len) = (Vector::get(vector)?, len.as_mut().ok_or(Error::INVAL)?);
        input(address.cast::<u8>())?;
        let text = AddressReader::new(address).next_text(vector.domain())?;
        copy_text_out(text.as_bytes(), buffer, std::mem::replace(len, text.len() + 1));
        Ok(buffer.cast_const())
    })
}

unsafe extern "C" fn set_user_id(
    vector: *mut fid_av,
    fi_addr: fi_addr_t,
    id: fi_addr_t,
    flags: u64,
) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle.
        let vector = unsafe { Vector::get(vector) }?;
        let provider = vector.domain().provider();
        check_flags(provider, "fi_av_set_user_id", flags, 0)?;
        if !vector.has_user_ids() {
            return Err(invalid!(provider, Av, "the vector was opened without FI_AV_USER_ID"));
        }
        vector.set_user_id(fi_addr, id)
    })
}

unsafe extern "C" fn bind(fid: *mut fid, queue: *mut fid, flags: u64) -> c_int {
    status(|| {
        // SAFETY: the program passes open handles or NULL.
        let (vector, queue) =
            unsafe { (Vector::get(fid)?, Handle::<Arc<EventQueue>>::get(queue)?) };
        check_flags(vector.domain().provider(), "fi_av_bind", flags, 0)?;
        vector.bind(queue)
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let release = |vector: &Arc<AddressVector>| {
        ensure_unused(vector.domain().provider(), "address vector", vector.users().count())?;
        if let Ok(Some(queue)) = vector.insertion_queue() {
            queue.withdraw(fid.addr());
        }
        Ok(())
    };
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::close(fid, release) })
}
