//! What the rest of the library needs from one kind of device.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use super::failure::Outcome;
use super::scope::Pass;
use super::vendor::Vendor;
use crate::abi::fi_hmem_iface;
pub use crate::mem::nic_copy::Mapping;
use crate::sys::bytes::SharedBytes;

/// Facts about the machine, whatever the settings allow. Each holds for all its devices.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caps {
    pub devices: i32,
    pub p2p: bool,
    pub ipc: bool,
    pub dmabuf: bool,
    /// A kernel module may let a card register the memory by its address.
    pub peer_memory: bool,
    pub mapped_copy: bool,
    pub async_copy: bool,
    pub virtual_memory: bool,
    pub managed_memory: bool,
}

/// Where copies of an allocation run. The id is never used again, though the handle may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    pub handle: usize,
    pub id: u64,
}

#[derive(Clone, Debug)]
pub struct Allocation {
    pub context: Context,
    pub device: i32,
    pub range: Range<usize>,
    /// Tells it from an earlier allocation at the same address.
    pub id: u64,
    /// It migrates, so only the driver may copy it.
    pub managed: bool,
    /// `export` works on it.
    pub shareable: bool,
    /// It has no need of `order_copies`.
    pub is_ordered: bool,
}

/// What a driver knows of an address.
pub enum Found {
    Device(Allocation),
    /// Its own page-locked host memory.
    Pinned,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToDevice,
    ToHost,
    BetweenDevices,
}

#[derive(Clone, Copy)]
pub struct Copying {
    pub direction: Direction,
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

/// A queue of copies, which wait for none of the program's work.
#[derive(Clone, Copy)]
pub struct Stream(pub usize);

/// Tells when a copy has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Marker(pub usize);

pub type IpcHandle = [u8; 64];

/// A method that takes a `Pass` may wait on a kernel. The others must not.
pub trait Driver: Sync {
    fn vendor(&self) -> Vendor;
    fn caps(&self) -> Caps;

    fn inspect(&self, pass: &Pass, address: usize) -> Outcome<Found>;
    /// Makes the program's own synchronous copies of this memory land before they return.
    fn order_copies(&self, pass: &Pass, allocation: &Allocation) -> Outcome<()>;
    /// The same for memory that has no setting of its own. It takes locks that a launch holds.
    fn order_contexts(&self, pass: &Pass) -> Outcome<()>;

    /// Those in which the program is likely to have memory. None is created.
    fn contexts_in_use(&self) -> Vec<Context>;
    /// The context in which a device's kernels run. Only a `Pass` allows one to be created.
    fn context_of(&self, pass: Option<&Pass>, device: i32) -> Outcome<Context>;

    /// Whether copies in a context can use device memory of this process that may be another's.
    fn reaches(&self, _pass: &Pass, _context: Context, _address: usize) -> bool {
        true
    }

    /// These three last as long as the context.
    fn pinned_memory(&self, pass: &Pass, context: Context, len: usize) -> Outcome<NonNull<u8>>;
    fn stream(&self, pass: &Pass, context: Context) -> Outcome<Stream>;
    fn marker(&self, pass: &Pass, context: Context) -> Outcome<Marker>;

    /// # Safety
    /// Both ranges stay valid until the marker, which no other copy has, is reached; a host range
    /// is `pinned_memory`.
    unsafe fn start(
        &self,
        pass: &Pass,
        context: Context,
        copying: Copying,
        stream: Stream,
        marker: Marker,
    ) -> Outcome<()>;
    fn has_reached(&self, marker: Marker) -> Outcome<bool>;

    fn export(&self, pass: &Pass, allocation: &Allocation) -> Outcome<IpcHandle>;
    /// Maps another process's allocation, and gives its address here.
    fn import(
        &self,
        pass: &Pass,
        context: Context,
        handle: &IpcHandle,
        len: usize,
    ) -> Outcome<usize>;
    fn close_import(&self, context: Context, address: usize);

    /// Lets the processor copy to and from a range without the driver.
    fn map(&self, range: Range<usize>) -> Outcome<Box<dyn Mapping>>;
    /// A descriptor, and where in it the range starts.
    fn dmabuf(&self, context: Context, range: Range<usize>) -> Outcome<(OwnedFd, usize)>;
}

/// A place in device memory, as the program described it.
#[derive(Clone, Copy)]
pub struct Place {
    pub iface: fi_hmem_iface,
    pub device: u64,
    pub address: usize,
}

/// The program's own copy functions.
pub trait OwnCopies: Send + Sync {
    fn read(&self, from: Place, out: &mut [u8]) -> Outcome<()>;
    fn write(&self, to: Place, data: SharedBytes<'_>) -> Outcome<()>;
}
