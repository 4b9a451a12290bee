//! Calls into the HSA runtime, as ROCm 6.3's `hsa.h` and `hsa_ext_amd.h` declare them. The tests'
//! stand-in is compiled with those headers, and so checks every value and layout here.

use std::ffi::{c_int, c_void};

use crate::error::Error;
use crate::hmem::failure::{Failure, Outcome};
use crate::hmem::{Vendor, library};
use crate::sys::once::Once;

/// An agent, a memory pool or a signal.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Handle(pub u64);

#[repr(C)]
#[derive(Default)]
pub struct PointerInfo {
    pub size: u32,
    pub kind: u32,
    pub agent_base: usize,
    pub host_base: usize,
    pub len: usize,
    pub user_data: usize,
    pub owner: Handle,
}

pub type IpcMemory = [u32; 8];
pub type Visitor = unsafe extern "C" fn(Handle, *mut c_void) -> u32;

pub const SUCCESS: u32 = 0;
const ERROR_INVALID_ARGUMENT: u32 = 0x1001;
const ERROR_OUT_OF_RESOURCES: u32 = 0x1008;
pub const SYSTEM_INFO_DMABUF_SUPPORTED: u32 = 0x204;
pub const AGENT_INFO_DEVICE: u32 = 17;
pub const DEVICE_TYPE_CPU: u32 = 0;
pub const DEVICE_TYPE_GPU: u32 = 1;
pub const POOL_INFO_SEGMENT: u32 = 0;
pub const POOL_INFO_GLOBAL_FLAGS: u32 = 1;
pub const POOL_INFO_RUNTIME_ALLOC_ALLOWED: u32 = 5;
pub const SEGMENT_GLOBAL: u32 = 0;
pub const POOL_FLAG_FINE_GRAINED: u32 = 2;
pub const POINTER_TYPE_UNKNOWN: u32 = 0;
pub const POINTER_TYPE_HSA: u32 = 1;
pub const POINTER_TYPE_LOCKED: u32 = 2;

/// What a function returns, as its caller gets it.
trait Returned {
    type Value;

    fn check(self, name: &str) -> Outcome<Self::Value>;
}

/// An `hsa_status_t`.
impl Returned for u32 {
    type Value = ();

    fn check(self, name: &str) -> Outcome<()> {
        let error = match self {
            SUCCESS => return Ok(()),
            ERROR_OUT_OF_RESOURCES => Error::NOMEM,
            ERROR_INVALID_ARGUMENT => Error::INVAL,
            _ => Error::IO,
        };
        Err(Failure::new(error, format!("{name} failed with HSA status {self:#x}")))
    }
}

/// A signal's value.
impl Returned for i64 {
    type Value = Self;

    fn check(self, _: &str) -> Outcome<Self> {
        Ok(self)
    }
}

impl Returned for () {
    type Value = Self;

    fn check(self, _: &str) -> Outcome<()> {
        Ok(())
    }
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $returned:ty => $value:ty;)*) => {$(
        /// # Safety
        /// As the vendor's header says of this function.
        #[allow(clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> Outcome<$value> {
            type InC = unsafe extern "C" fn($($type),*) -> $returned;
            static FOUND: Once<Option<usize>> = Once::new();
            let (address, _shield) = library::of(Vendor::Rocr).begin(stringify!($name), &FOUND)?;
            let function = std::ptr::with_exposed_provenance::<()>(address);
            // SAFETY: the symbol has this type, and the caller's promise covers the arguments.
            unsafe { std::mem::transmute::<*const (), InC>(function)($($argument),*) }
                .check(stringify!($name))
        }
    )*};
}

functions! {
    fn hsa_init() -> u32 => ();
    fn hsa_system_get_info(attribute: u32, value: *mut c_void) -> u32 => ();
    fn hsa_iterate_agents(visit: Visitor, data: *mut c_void) -> u32 => ();
    fn hsa_agent_get_info(agent: Handle, attribute: u32, value: *mut c_void) -> u32 => ();
    fn hsa_signal_create(value: i64, count: u32, consumers: *const Handle, made: *mut Handle)
        -> u32 => ();
    fn hsa_signal_store_screlease(signal: Handle, value: i64) -> () => ();
    fn hsa_signal_load_scacquire(signal: Handle) -> i64 => i64;
    fn hsa_amd_agent_iterate_memory_pools(agent: Handle, visit: Visitor, data: *mut c_void)
        -> u32 => ();
    fn hsa_amd_memory_pool_get_info(pool: Handle, attribute: u32, value: *mut c_void) -> u32 => ();
    fn hsa_amd_memory_pool_allocate(pool: Handle, len: usize, flags: u32, made: *mut *mut u8)
        -> u32 => ();
    fn hsa_amd_agents_allow_access(
        count: u32, agents: *const Handle, flags: *const u32, memory: *const u8
    ) -> u32 => ();
    fn hsa_amd_memory_async_copy(
        to: usize, to_agent: Handle, from: usize, from_agent: Handle, len: usize,
        count: u32, after: *const Handle, completion: Handle
    ) -> u32 => ();
    fn hsa_amd_pointer_info(
        address: usize, info: *mut PointerInfo, allocate: *const c_void,
        count: *mut u32, agents: *mut *mut Handle
    ) -> u32 => ();
    fn hsa_amd_register_deallocation_callback(
        address: usize, callback: extern "C" fn(usize, *mut c_void), data: *mut c_void
    ) -> u32 => ();
    fn hsa_amd_ipc_memory_create(address: usize, len: usize, made: *mut IpcMemory) -> u32 => ();
    fn hsa_amd_ipc_memory_attach(
        handle: *const IpcMemory, len: usize, count: u32, agents: *const Handle, address: *mut usize
    ) -> u32 => ();
    fn hsa_amd_ipc_memory_detach(address: usize) -> u32 => ();
    fn hsa_amd_portable_export_dmabuf(address: usize, len: usize, fd: *mut c_int, offset: *mut u64)
        -> u32 => ();
    fn hsa_amd_portable_close_dmabuf(fd: c_int) -> u32 => ();
}
