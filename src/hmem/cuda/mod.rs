//! CUDA, through the driver's interface. Nothing is loaded until `open`.

mod call;
mod gdrcopy;

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{NonNull, from_mut, null_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{self, CUcontext, CUctx_flags, CUmemorytype, CUresult};

use self::call::{Current, Relaxed, attempt, call, check};
use self::gdrcopy::GdrCopy;
use super::driver::{
    Allocation, Caps, Context, Copying, Direction, Driver, Found, IpcHandle, Mapping, Marker,
    Stream,
};
use super::failure::{Failure, Outcome};
use super::library;
use super::scope::Pass;
use super::vendor::Vendor;
use crate::error::Error;

struct Cuda {
    caps: Caps,
    gdrcopy: &'static Outcome<GdrCopy>,
    /// Retained for good, by device, when first needed.
    primaries: Vec<OnceLock<usize>>,
}

pub fn open() -> Outcome<&'static dyn Driver> {
    Ok(Box::leak(Box::new(Cuda::discover()?)))
}

impl Cuda {
    fn discover() -> Outcome<Self> {
        let (library, mut devices) = (library::of(Vendor::Cuda), 0);
        let has_symbol = |name| library.find(name).is_some();
        library.load()?;
        // SAFETY: the output is valid.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDeviceGetCount(&mut devices))?;
        }
        let all_have = |attribute| {
            (0..devices).all(|device| {
                let mut value = 0;
                // SAFETY: the output is valid. An older driver refuses a newer attribute.
                unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.is_ok()
                    && value != 0
            })
        };
        if devices < 1 || !all_have(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) {
            let cause = "there is no CUDA device with unified addresses";
            return Err(Failure::new(Error::NODEV, cause));
        }
        let gdrcopy = Box::leak(Box::new(GdrCopy::open()));
        let caps = Caps {
            devices,
            p2p: all_have(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
            ipc: has_symbol("cuIpcOpenMemHandle_v2"),
            dmabuf: has_symbol("cuMemGetHandleForAddressRange")
                && all_have(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
            peer_memory: true,
            mapped_copy: gdrcopy.is_ok(),
            async_copy: all_have(CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT),
            virtual_memory: all_have(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED),
            managed_memory: all_have(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY),
        };
        Ok(Self { caps, gdrcopy, primaries: (0..devices).map(|_| OnceLock::new()).collect() })
    }
}

fn identify(handle: CUcontext) -> Outcome<Context> {
    let mut id = handle as u64;
    // SAFETY: the output is valid. A driver before 12.0 has no ids, so the handle serves.
    if let Ok(result) = unsafe { attempt!(cuCtxGetId(handle, &mut id)) } {
        check("cuCtxGetId", result)?;
    }
    Ok(Context { handle: handle as usize, id })
}

fn output<T>(value: &mut T) -> *mut c_void {
    from_mut(value).cast()
}

const SYNC_MEMOPS: c_uint = CUctx_flags::CU_CTX_SYNC_MEMOPS as c_uint;

/// A context's flags with `SYNC_MEMOPS` added, or `None` if they have it.
fn with_order(flags: c_uint) -> Option<c_uint> {
    // The getters report MAP_HOST, which is always on and is not among the setters' flags.
    let wanted = flags & !(CUctx_flags::CU_CTX_MAP_HOST as c_uint) | SYNC_MEMOPS;
    (flags & SYNC_MEMOPS == 0).then_some(wanted)
}

fn current_flags() -> Outcome<c_uint> {
    let mut flags = 0;
    // SAFETY: the output is valid.
    unsafe { call!(cuCtxGetFlags(&mut flags)) }.map(|()| flags)
}

fn current_context() -> Option<Context> {
    let mut handle = null_mut();
    // SAFETY: the output is valid.
    unsafe { call!(cuCtxGetCurrent(&mut handle)) }.ok().filter(|()| !handle.is_null())?;
    identify(handle).ok()
}

impl Driver for Cuda {
    fn vendor(&self) -> Vendor {
        Vendor::Cuda
    }

    fn caps(&self) -> Caps {
        self.caps
    }

    fn inspect(&self, pass: &Pass, address: usize) -> Outcome<Found> {
        let mut handle: CUcontext = null_mut();
        // The truth values start as zeroed words, so it does not matter how wide the driver's are.
        let [mut kind, mut managed, mut shareable, mut ordered]: [c_uint; _] = [0; _];
        let (mut device, mut id, mut start, mut len): (c_int, u64, usize, usize) = (0, 0, 0, 0);
        let asked = [
            (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, output(&mut ordered)),
            (CU_POINTER_ATTRIBUTE_CONTEXT, output(&mut handle)),
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, output(&mut kind)),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, output(&mut managed)),
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, output(&mut shareable)),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, output(&mut device)),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, output(&mut id)),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, output(&mut start)),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, output(&mut len)),
        ];
        let (mut names, mut outputs) = (asked.map(|it| it.0), asked.map(|it| it.1));
        let (count, names, outputs) = (names.len() as _, names.as_mut_ptr(), outputs.as_mut_ptr());
        // SAFETY: each output has the type of its attribute.
        unsafe { call!(cuPointerGetAttributes(count, names, outputs, address as _))? };

        let managed = managed != 0;
        if kind == 0 {
            return Ok(Found::Nothing);
        }
        if kind == CUmemorytype::CU_MEMORYTYPE_HOST as c_uint && !managed {
            return Ok(Found::Pinned);
        }
        let context =
            if handle.is_null() { self.context_of(Some(pass), device) } else { identify(handle) }?;
        let shareable = shareable != 0 && !managed && self.caps.ipc;
        let (range, is_ordered) = (start..start + len, ordered != 0);
        Ok(Found::Device(Allocation { context, device, range, id, managed, shareable, is_ordered }))
    }

    fn order_copies(&self, _: &Pass, allocation: &Allocation) -> Outcome<()> {
        let _current = Current::push(allocation.context)?;
        let (mut on, address): (c_uint, _) = (1, allocation.range.start as _);
        let attribute = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: the value is valid.
        match unsafe { call!(cuPointerSetAttribute(output(&mut on), attribute, address)) } {
            // Virtual-memory allocations have no such attribute, but their context does.
            Err(Failure { error: Error::OPNOTSUPP, .. }) if current_flags()? & SYNC_MEMOPS != 0 => {
                Ok(())
            }
            Err(Failure { error: error @ Error::OPNOTSUPP, .. }) => {
                let cause = "a virtual-memory allocation's context lacks CU_CTX_SYNC_MEMOPS";
                Err(Failure::new(error, cause))
            }
            other => other,
        }
    }

    /// A primary context takes its flags even before it is made.
    fn order_contexts(&self, _: &Pass) -> Outcome<()> {
        // SAFETY: the outputs are valid.
        unsafe {
            for device in 0..self.caps.devices {
                let (mut flags, mut active) = (0, 0);
                call!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut active))?;
                if let Some(wanted) = with_order(flags) {
                    call!(cuDevicePrimaryCtxSetFlags_v2(device, wanted))?;
                }
            }
            let wanted = current_flags().ok().and_then(with_order);
            wanted.map_or(Ok(()), |wanted| call!(cuCtxSetFlags(wanted)))
        }
    }

    fn contexts_in_use(&self) -> Vec<Context> {
        let active = |device| self.context_of(None, device).ok();
        let primaries = || (0..self.caps.devices).filter_map(active).collect();
        current_context().map_or_else(primaries, |current| vec![current])
    }

    /// Also the context for memory that has none of its own.
    fn context_of(&self, pass: Option<&Pass>, device: i32) -> Outcome<Context> {
        let missing = || Failure::new(Error::INVAL, format!("CUDA device {device} has no context"));
        let primary = self.primaries.get(device as usize).ok_or_else(missing)?;
        let (mut flags, mut active, mut handle, mut current_device) = (0, 0, null_mut(), -1);
        // SAFETY: every output is valid.
        unsafe {
            call!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut active))?;
            match primary.get() {
                Some(&retained) if active != 0 => return identify(retained as _),
                // A program with a context of its own should not pay for a second one.
                _ if active == 0
                    && call!(cuCtxGetDevice(&mut current_device)).is_ok()
                    && current_device == device =>
                {
                    call!(cuCtxGetCurrent(&mut handle))?;
                }
                _ if active == 0 && pass.is_none() => return Err(missing()),
                _ => {
                    call!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
                    _ = primary.set(handle as usize);
                }
            }
        }
        identify(handle)
    }

    fn pinned_memory(&self, _: &Pass, context: Context, len: usize) -> Outcome<NonNull<u8>> {
        let (_current, mut memory) = (Current::push(context)?, null_mut());
        // SAFETY: the output is valid.
        unsafe { call!(cuMemHostAlloc(&mut memory, len, 0))? };
        NonNull::new(memory.cast()).ok_or_else(|| Failure::new(Error::NOMEM, "no pinned memory"))
    }

    fn stream(&self, _: &Pass, context: Context) -> Outcome<Stream> {
        let (_current, mut stream) = (Current::push(context)?, null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        // SAFETY: the output is valid.
        unsafe { call!(cuStreamCreate(&mut stream, flags))? };
        Ok(Stream(stream as usize))
    }

    fn marker(&self, _: &Pass, context: Context) -> Outcome<Marker> {
        let (_current, mut event) = (Current::push(context)?, null_mut());
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
        // SAFETY: the output is valid.
        unsafe { call!(cuEventCreate(&mut event, flags))? };
        Ok(Marker(event as usize))
    }

    unsafe fn start(
        &self,
        _: &Pass,
        context: Context,
        Copying { direction, to, from, len }: Copying,
        stream: Stream,
        marker: Marker,
    ) -> Outcome<()> {
        let (_current, stream) = (Current::push(context)?, stream.0 as sys::CUstream);
        // SAFETY: the caller keeps both ranges valid; the driver checks the device's.
        unsafe {
            match direction {
                Direction::ToDevice => call!(cuMemcpyHtoDAsync_v2(to as _, from as _, len, stream)),
                Direction::ToHost => call!(cuMemcpyDtoHAsync_v2(to as _, from as _, len, stream)),
                Direction::BetweenDevices => {
                    call!(cuMemcpyDtoDAsync_v2(to as _, from as _, len, stream))
                }
            }?;
            call!(cuEventRecord(marker.0 as _, stream)).inspect_err(|_| {
                // With no marker to wait for, the copy must not outlive this call.
                while let Ok(CUresult::CUDA_ERROR_NOT_READY) = attempt!(cuStreamQuery(stream)) {
                    std::thread::yield_now();
                }
            })
        }
    }

    fn has_reached(&self, marker: Marker) -> Outcome<bool> {
        let _relaxed = Relaxed::new();
        // SAFETY: the event lasts as long as its context.
        match unsafe { attempt!(cuEventQuery(marker.0 as _))? } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    fn export(&self, _: &Pass, allocation: &Allocation) -> Outcome<IpcHandle> {
        let _current = Current::push(allocation.context)?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
        // SAFETY: the output is valid.
        unsafe { call!(cuIpcGetMemHandle(&mut handle, allocation.range.start as _))? };
        Ok(handle.reserved.map(|byte| byte as _))
    }

    fn import(&self, _: &Pass, context: Context, handle: &IpcHandle, _: usize) -> Outcome<usize> {
        let (_current, mut address) = (Current::push(context)?, 0);
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
        // SAFETY: the output is valid, and the driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags))? };
        Ok(address as usize)
    }

    fn close_import(&self, context: Context, address: usize) {
        // A context that the program has destroyed or reset took its imports with it.
        if identify(context.handle as _).is_ok_and(|now| now == context)
            && let Ok(_current) = Current::push(context)
        {
            // SAFETY: `import` gave the address, and no copy uses it.
            _ = unsafe { call!(cuIpcCloseMemHandle(address as _)) };
        }
    }

    fn map(&self, range: Range<usize>) -> Outcome<Box<dyn Mapping>> {
        Ok(Box::new(self.gdrcopy.as_ref().map_err(Failure::clone)?.map(range)?))
    }

    fn dmabuf(&self, context: Context, range: Range<usize>) -> Outcome<(OwnedFd, usize)> {
        let (_current, mut fd) = (Current::push(context)?, -1);
        let page = rustix::param::page_size();
        let offset = range.start % page;
        let (start, len) =
            ((range.start - offset) as _, (offset + range.len()).next_multiple_of(page));
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the output is an `int`, and on success it is a descriptor that nobody else owns.
        unsafe {
            call!(cuMemGetHandleForAddressRange(output(&mut fd), start, len, kind, 0))?;
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            Ok((OwnedFd::from_raw_fd(fd), offset))
        }
    }
}
