//! Allocating, copying and freeing `struct fi_info`.

use std::ffi::CString;
use std::ptr::{self, null_mut};

use super::heap::{Heap, free};
use super::layout::{self, Abi, Grown, bytes, xpu_fields};
use super::nic;
use crate::abi::*;
use crate::capi::text::{c_string, text};
use crate::error::{Error, Result};
use crate::info::Info;

/// One `struct fi_info` that the library allocated, in today's sizes. Dropping frees it.
pub struct OwnedInfo(*mut fi_info);

// SAFETY: it owns all its parts, which are on C's heap.
unsafe impl Send for OwnedInfo {}

impl OwnedInfo {
    /// A copy of what was given to a call on a fabric with this API version.
    ///
    /// # Safety
    /// `source` is valid.
    pub unsafe fn for_api(source: *const fi_info, api_version: u32) -> Result<Self> {
        // SAFETY: the caller's promise. Headers are never older than the API version used with them.
        unsafe { Self::copy(source, Abi::of_api(api_version)) }
    }

    pub fn read(&self) -> Info {
        // SAFETY: it is whole.
        unsafe { layout::read(self.0, Abi::NEWEST) }.unwrap_or_default()
    }

    pub fn prov_name(&self) -> String {
        // SAFETY: it is whole.
        let name = unsafe { (*self.0).fabric_attr.as_ref().and_then(|it| text(it.prov_name)) };
        name.unwrap_or_default().into()
    }

    /// Leaves out what `abi` lacks, as that ABI's `fi_freeinfo` could not free it.
    ///
    /// # Safety
    /// `source` is valid, with the sizes of `abi`.
    pub(super) unsafe fn copy(source: *const fi_info, abi: Abi) -> Result<Self> {
        let mut heap = Heap::default();
        // SAFETY: the caller's promise.
        let copy = Self(unsafe {
            heap.structure(fi_info::widen(source, abi), |heap, info| {
                info.next = null_mut();
                info.src_addr = heap.bytes(bytes(info.src_addr, info.src_addrlen));
                info.dest_addr = heap.bytes(bytes(info.dest_addr, info.dest_addrlen));
                info.tx_attr = heap.structure(Grown::widen(info.tx_attr, abi), |_, _| ());
                info.rx_attr = heap.structure(Grown::widen(info.rx_attr, abi), |_, _| ());
                info.ep_attr = heap.structure(Grown::widen(info.ep_attr, abi), |heap, ep| {
                    ep.auth_key = heap.bytes(bytes(ep.auth_key, ep.auth_key_size));
                });
                info.domain_attr =
                    heap.structure(Grown::widen(info.domain_attr, abi), |heap, it| {
                        it.name = heap.string(it.name);
                        it.auth_key = heap.bytes(bytes(it.auth_key, it.auth_key_size));
                    });
                info.fabric_attr =
                    heap.structure(Grown::widen(info.fabric_attr, abi), |heap, it| {
                        it.name = heap.string(it.name);
                        it.prov_name = heap.string(it.prov_name);
                    });
                info.nic = nic::copy(heap, info.nic);
            })
        });
        if heap.has_failed { Err(Error::NOMEM) } else { Ok(copy) }
    }

    /// `copy`, for what a program has made, with the fields that only it knows.
    ///
    /// # Safety
    /// As for `copy`.
    pub(super) unsafe fn duplicate(source: *const fi_info, abi: Abi) -> Result<Self> {
        // SAFETY: the caller's promise, and `Heap::structure` leaves room for the fields.
        unsafe {
            let copy = Self::copy(source, abi)?;
            for (from, to) in xpu_fields(source, abi).into_iter().zip(xpu_fields(copy.0, abi)) {
                from.zip(to).into_iter().for_each(|(from, to)| to.write(from.read()));
            }
            Ok(copy)
        }
    }

    /// The C form of `info`, for a program that uses this ABI.
    #[inline(never)]
    pub fn new(info: &Info, abi: Abi) -> Result<Self> {
        let names = [&info.domain_name, &info.fabric_name, &info.prov_name];
        let names = names.map(|name| name.as_deref().map(c_string));
        let name =
            |name: &Option<CString>| name.as_ref().map_or(ptr::null(), |it| it.as_ptr()).cast_mut();
        let data =
            |bytes: &[u8]| if bytes.is_empty() { null_mut() } else { bytes.as_ptr().cast_mut() };
        let (mut tx, mut rx) = (info.tx, info.rx);
        let mut ep = fi_ep_attr { auth_key: data(&info.ep_auth_key), ..info.ep };
        let auth_key = data(&info.domain_auth_key);
        let mut domain = fi_domain_attr { name: name(&names[0]), auth_key, ..info.domain };
        let mut fabric =
            fi_fabric_attr { name: name(&names[1]), prov_name: name(&names[2]), ..info.fabric };
        let mut view = fi_info {
            next: null_mut(),
            caps: info.caps,
            mode: info.mode,
            addr_format: info.addr_format,
            src_addrlen: info.src_addr.len(),
            dest_addrlen: info.dest_addr.len(),
            src_addr: data(&info.src_addr).cast(),
            dest_addr: data(&info.dest_addr).cast(),
            handle: info.handle,
            tx_attr: &mut tx,
            rx_attr: &mut rx,
            ep_attr: &mut ep,
            domain_attr: &mut domain,
            fabric_attr: &mut fabric,
            nic: null_mut(),
        };
        nic::with_view(info.nic.as_ref(), |nic| {
            view.nic = nic;
            // SAFETY: everything in `view` is whole and outlives the call.
            unsafe { Self::copy(&view, abi) }
        })
    }

    /// # Safety
    /// `info` came from `into_raw`, and nobody else will free it.
    pub unsafe fn from_raw(info: *mut fi_info) -> Self {
        Self(info)
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.0
    }

    /// Hands it to the program, which calls `fi_freeinfo`.
    pub fn into_raw(self) -> *mut fi_info {
        std::mem::ManuallyDrop::new(self).0
    }

    /// Hands them all to the program as one list.
    pub(super) fn into_list(entries: Vec<Self>) -> *mut fi_info {
        entries.into_iter().rfold(null_mut(), |next, entry| {
            // SAFETY: the entry is ours and whole.
            unsafe { (*entry.0).next = next };
            entry.into_raw()
        })
    }
}

impl Drop for OwnedInfo {
    fn drop(&mut self) {
        // SAFETY: `copy` allocated it, and nobody else has been given it to free.
        unsafe { free_list(self.0, Abi::NEWEST) }
    }
}

/// # Safety
/// `list` is NULL or a list with the sizes of `abi`, all of whose parts came from `malloc`.
pub(super) unsafe fn free_list(mut list: *mut fi_info, abi: Abi) {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(info) = fi_info::widen(list, abi) {
            let ep = fi_ep_attr::widen(info.ep_attr, abi).unwrap_or_default();
            let domain = fi_domain_attr::widen(info.domain_attr, abi).unwrap_or_default();
            let fabric = fi_fabric_attr::widen(info.fabric_attr, abi).unwrap_or_default();
            [info.src_addr, info.dest_addr].into_iter().for_each(|address| free(address));
            [ep.auth_key, domain.auth_key].into_iter().for_each(|key| free(key));
            [domain.name, fabric.name, fabric.prov_name].into_iter().for_each(|name| free(name));
            free(info.tx_attr);
            free(info.rx_attr);
            free(info.ep_attr);
            free(info.domain_attr);
            free(info.fabric_attr);
            nic::release(info.nic);
            free(list);
            list = info.next;
        }
    }
}
