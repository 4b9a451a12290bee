//! `struct fid_nic`. Whoever made one copies it through `FI_DUP` and frees it through `close`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use super::heap::{Heap, free};
use crate::abi::*;
use crate::capi::handle::{input, output, status, table};
use crate::capi::text::c_string;
use crate::capi::unsupported::fid_ops;
use crate::error::Error;
use crate::sys::nic::Nic;

static OPS: fi_ops = fi_ops { control: Some(control), ..fid_ops(close) };

/// Calls `body` with a short-lived C form of `nic`, or with NULL.
pub(super) fn with_view<R>(nic: Option<&Nic>, body: impl FnOnce(*mut fid_nic) -> R) -> R {
    let Some(nic) = nic else { return body(null_mut()) };
    let mut kept = Vec::new();
    let mut text = |text: Option<&str>| -> *mut c_char {
        kept.extend(text.map(c_string));
        text.and(kept.last()).map_or(null_mut(), |text| text.as_ptr().cast_mut())
    };
    let mut device = fi_device_attr {
        name: text(Some(&nic.name)),
        device_id: text(nic.device_id.as_deref()),
        vendor_id: text(nic.vendor_id.as_deref()),
        driver: text(nic.driver.as_deref()),
        ..Default::default()
    };
    let mut bus = fi_bus_attr { bus_type: FI_BUS_PCI, attr: fi_bus_attr_attr { pci: nic.pci } };
    let mut link = fi_link_attr {
        address: text(nic.link_address.as_deref()),
        mtu: nic.mtu,
        speed: nic.speed,
        state: if nic.is_up { FI_LINK_UP } else { FI_LINK_DOWN },
        network_type: text(Some(nic.network_type)),
    };
    body(&mut fid_nic {
        fid: fid { fclass: FI_CLASS_NIC as usize, context: null_mut(), ops: table(&OPS) },
        device_attr: &mut device,
        bus_attr: &mut bus,
        link_attr: &mut link,
        prov_attr: null_mut(),
    })
}

/// NULL if there is nothing to copy, or no way to.
///
/// # Safety
/// `nic` is NULL or valid.
pub(super) unsafe fn copy(heap: &mut Heap, nic: *mut fid_nic) -> *mut fid_nic {
    let mut copy: *mut fid_nic = null_mut();
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(control) = ops(nic).and_then(|ops| ops.control) {
            let code = control(nic.cast(), FI_DUP, (&raw mut copy).cast());
            heap.has_failed |= code == -Error::NOMEM.code();
        }
    }
    copy
}

/// # Safety
/// `nic` is NULL or valid, and is not used again.
pub(super) unsafe fn release(nic: *mut fid_nic) {
    // SAFETY: the caller's promise.
    unsafe { ops(nic).and_then(|ops| ops.close).map(|close| close(nic.cast())) };
}

/// # Safety
/// `nic` is NULL or valid.
unsafe fn ops<'a>(nic: *const fid_nic) -> Option<&'a fi_ops> {
    // SAFETY: the caller's promise.
    unsafe { nic.as_ref()?.fid.ops.as_ref() }
}

fn device_texts(device: &mut fi_device_attr) -> [&mut *mut c_char; 6] {
    let fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } = device;
    [name, device_id, device_version, vendor_id, driver, firmware]
}

unsafe extern "C" fn control(handle: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the C contract; this table belongs only to a `fid_nic`.
    status(|| unsafe {
        if command != FI_DUP {
            return Err(Error::NOSYS);
        }
        let place = output(argument.cast::<*mut fid_nic>())?;
        let mut heap = Heap::default();
        let copy = heap.structure(Some(*input(handle.cast::<fid_nic>())?), |heap, nic| {
            nic.device_attr = heap.structure(nic.device_attr.as_ref().copied(), |heap, device| {
                device_texts(device).into_iter().for_each(|text| *text = heap.string(*text));
            });
            nic.bus_attr = heap.structure(nic.bus_attr.as_ref().copied(), |_, _| ());
            nic.link_attr = heap.structure(nic.link_attr.as_ref().copied(), |heap, link| {
                link.address = heap.string(link.address);
                link.network_type = heap.string(link.network_type);
            });
        });
        if heap.has_failed {
            release(copy);
            return Err(Error::NOMEM);
        }
        place.write(copy);
        Ok(())
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    // SAFETY: the C contract; `control` allocated every part.
    status(|| unsafe {
        let nic = *input(handle.cast::<fid_nic>())?;
        nic.device_attr.as_mut().into_iter().flat_map(device_texts).for_each(|text| free(*text));
        if let Some(link) = nic.link_attr.as_ref() {
            free(link.address);
            free(link.network_type);
        }
        free(nic.device_attr);
        free(nic.bus_attr);
        free(nic.link_attr);
        free(handle);
        Ok(())
    })
}
