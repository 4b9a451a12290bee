//! AMD's GPUs, through the HSA runtime. Nothing is loaded until `open`.

mod call;
mod ids;

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, from_mut, null, null_mut};

use zerocopy::transmute;

use self::call::*;
use super::driver::{
    Allocation, Caps, Context, Copying, Direction, Driver, Found, IpcHandle, Mapping, Marker,
    Stream,
};
use super::failure::{Failure, Outcome};
use super::library;
use super::scope::Pass;
use super::vendor::Vendor;
use crate::error::Error;

struct Rocr {
    caps: Caps,
    gpus: Vec<Handle>,
    cpus: Vec<Handle>,
    /// The one that has `host_pool`.
    cpu: Handle,
    /// Page-locked host memory that stays coherent with the devices.
    host_pool: Handle,
}

pub fn open() -> Outcome<&'static dyn Driver> {
    Ok(Box::leak(Box::new(Rocr::discover()?)))
}

/// Every handle that one of the runtime's iterators visits.
fn list(iterate: impl FnOnce(Visitor, *mut c_void) -> Outcome<()>) -> Outcome<Vec<Handle>> {
    unsafe extern "C" fn add(handle: Handle, list: *mut c_void) -> u32 {
        // SAFETY: the runtime passes back the pointer below, during that call.
        unsafe { &mut *list.cast::<Vec<Handle>>() }.push(handle);
        SUCCESS
    }
    let mut handles = Vec::<Handle>::new();
    iterate(add, from_mut(&mut handles).cast()).map(|()| handles)
}

/// An attribute of at most 32 bits.
fn word(get: impl FnOnce(*mut c_void) -> Outcome<()>) -> Option<u32> {
    let mut value = 0u32;
    get(from_mut(&mut value).cast()).ok().map(|()| value)
}

fn is_coherent_pool(pool: Handle) -> bool {
    // SAFETY: none of these attributes is wider than a word.
    let get = |name| word(|out| unsafe { hsa_amd_memory_pool_get_info(pool, name, out) });
    get(POOL_INFO_SEGMENT) == Some(SEGMENT_GLOBAL)
        && get(POOL_INFO_GLOBAL_FLAGS).is_some_and(|flags| flags & POOL_FLAG_FINE_GRAINED != 0)
        && get(POOL_INFO_RUNTIME_ALLOC_ALLOWED).is_some_and(|allowed| allowed != 0)
}

impl Rocr {
    fn discover() -> Outcome<Self> {
        let library = library::of(Vendor::Rocr);
        library.load()?;
        // SAFETY: it takes nothing. It is counted, so the program's own shutdown leaves ours.
        unsafe { hsa_init()? };
        // SAFETY: the visitor goes with its data.
        let agents = list(|visit, data| unsafe { hsa_iterate_agents(visit, data) })?;
        let of_kind = |kind| {
            // SAFETY: the attribute is a word.
            let get =
                |agent| word(|out| unsafe { hsa_agent_get_info(agent, AGENT_INFO_DEVICE, out) });
            agents.iter().copied().filter(move |&agent| get(agent) == Some(kind))
        };
        let gpus: Vec<_> = of_kind(DEVICE_TYPE_GPU).collect();
        let with_pool = |cpu| {
            // SAFETY: the visitor goes with its data.
            let pools =
                list(|it, data| unsafe { hsa_amd_agent_iterate_memory_pools(cpu, it, data) });
            Some((cpu, pools.ok()?.into_iter().find(|&pool| is_coherent_pool(pool))?))
        };
        let host = of_kind(DEVICE_TYPE_CPU).find_map(with_pool).filter(|_| !gpus.is_empty());
        let (cpu, host_pool) =
            host.ok_or_else(|| Failure::new(Error::NODEV, "there is no ROCR device"))?;
        // SAFETY: the attribute is a `bool`.
        let has_dmabuf =
            word(|out| unsafe { hsa_system_get_info(SYSTEM_INFO_DMABUF_SUPPORTED, out) });
        let dmabuf = has_dmabuf.is_some_and(|it| it != 0)
            && library.find("hsa_amd_portable_export_dmabuf").is_some();
        let devices = gpus.len() as i32;
        let caps =
            Caps { devices, p2p: dmabuf, ipc: true, dmabuf, async_copy: true, ..Caps::default() };
        Ok(Self { caps, gpus, cpus: of_kind(DEVICE_TYPE_CPU).collect(), cpu, host_pool })
    }
}

/// An agent lasts as long as the process.
fn context_from(agent: Handle) -> Context {
    Context { handle: agent.0 as usize, id: agent.0 }
}

fn agent_of(context: Context) -> Handle {
    Handle(context.id)
}

impl Driver for Rocr {
    fn vendor(&self) -> Vendor {
        Vendor::Rocr
    }

    fn caps(&self) -> Caps {
        self.caps
    }

    fn inspect(&self, _: &Pass, address: usize) -> Outcome<Found> {
        let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..Default::default() };
        // SAFETY: the structure says its size, and no list of agents is asked for.
        unsafe { hsa_amd_pointer_info(address, &mut info, null(), null_mut(), null_mut())? };
        if info.kind == POINTER_TYPE_UNKNOWN {
            return Ok(Found::Nothing);
        }
        if info.kind == POINTER_TYPE_LOCKED || self.cpus.contains(&info.owner) {
            return Ok(Found::Pinned);
        }
        // The owner means nothing if `ROCR_VISIBLE_DEVICES` hides it.
        let device = self.gpus.iter().position(|&gpu| gpu == info.owner).unwrap_or(0);
        // Only IPC needs the id, and is safe only with one.
        let id = (info.kind == POINTER_TYPE_HSA).then(|| ids::of(info.agent_base)).flatten();
        Ok(Found::Device(Allocation {
            context: context_from(self.gpus[device]),
            device: device as i32,
            range: info.agent_base..info.agent_base + info.len,
            id: id.unwrap_or(0),
            managed: false,
            shareable: id.is_some(),
            is_ordered: true,
        }))
    }

    /// HSA's synchronous copies have landed when they return.
    fn order_copies(&self, _: &Pass, _: &Allocation) -> Outcome<()> {
        Ok(())
    }

    fn order_contexts(&self, _: &Pass) -> Outcome<()> {
        Ok(())
    }

    /// With several devices, nothing says which the program has chosen.
    fn contexts_in_use(&self) -> Vec<Context> {
        if let [only] = self.gpus[..] { vec![context_from(only)] } else { Vec::new() }
    }

    fn context_of(&self, _: Option<&Pass>, device: i32) -> Outcome<Context> {
        let missing = || Failure::new(Error::INVAL, format!("there is no ROCR device {device}"));
        self.gpus.get(device as usize).copied().map(context_from).ok_or_else(missing)
    }

    /// Another device's memory is out of reach unless the program has allowed it.
    fn reaches(&self, pass: &Pass, context: Context, address: usize) -> bool {
        matches!(self.inspect(pass, address), Ok(Found::Device(it)) if it.context == context)
    }

    fn pinned_memory(&self, _: &Pass, context: Context, len: usize) -> Outcome<NonNull<u8>> {
        let mut memory = null_mut();
        // SAFETY: the output is valid, and the list has one agent.
        unsafe {
            hsa_amd_memory_pool_allocate(self.host_pool, len, 0, &mut memory)?;
            hsa_amd_agents_allow_access(1, &agent_of(context), null(), memory)?;
        }
        NonNull::new(memory).ok_or_else(|| Failure::new(Error::NOMEM, "no pinned memory"))
    }

    /// The runtime has a queue for each direction.
    fn stream(&self, _: &Pass, _: Context) -> Outcome<Stream> {
        Ok(Stream(0))
    }

    fn marker(&self, _: &Pass, _: Context) -> Outcome<Marker> {
        let mut signal = Handle::default();
        // SAFETY: the output is valid, and with no list any agent may use the signal.
        unsafe { hsa_signal_create(0, 0, null(), &mut signal)? };
        Ok(Marker(signal.0 as usize))
    }

    unsafe fn start(
        &self,
        _: &Pass,
        context: Context,
        Copying { direction, to, from, len }: Copying,
        _: Stream,
        marker: Marker,
    ) -> Outcome<()> {
        let (gpu, signal) = (agent_of(context), Handle(marker.0 as u64));
        let (to_agent, from_agent) = match direction {
            Direction::ToDevice => (gpu, self.cpu),
            Direction::ToHost => (self.cpu, gpu),
            Direction::BetweenDevices => (gpu, gpu),
        };
        // SAFETY: the caller keeps both ranges valid, and no other copy has the signal.
        unsafe {
            hsa_signal_store_screlease(signal, 1)?;
            hsa_amd_memory_async_copy(to, to_agent, from, from_agent, len, 0, null(), signal)
                .inspect_err(|_| _ = hsa_signal_store_screlease(signal, 0))
        }
    }

    fn has_reached(&self, marker: Marker) -> Outcome<bool> {
        // SAFETY: no signal is ever destroyed.
        match unsafe { hsa_signal_load_scacquire(Handle(marker.0 as u64))? } {
            ..0 => Err(Failure::new(Error::IO, "hsa_amd_memory_async_copy signalled an error")),
            left => Ok(left == 0),
        }
    }

    fn export(&self, _: &Pass, Allocation { range, .. }: &Allocation) -> Outcome<IpcHandle> {
        let mut handle = IpcMemory::default();
        // SAFETY: the output is valid.
        unsafe { hsa_amd_ipc_memory_create(range.start, range.len(), &mut handle)? };
        Ok(transmute!([handle, IpcMemory::default()]))
    }

    fn import(&self, _: &Pass, context: Context, handle: &IpcHandle, len: usize) -> Outcome<usize> {
        let ([handle, _], mut address): ([IpcMemory; 2], _) = (transmute!(*handle), 0);
        // SAFETY: the output is valid, the list has one agent, and the runtime checks the handle.
        unsafe { hsa_amd_ipc_memory_attach(&handle, len, 1, &agent_of(context), &mut address)? };
        Ok(address)
    }

    fn close_import(&self, _: Context, address: usize) {
        // SAFETY: `import` gave the address, and no copy uses it.
        _ = unsafe { hsa_amd_ipc_memory_detach(address) };
    }

    fn map(&self, _: Range<usize>) -> Outcome<Box<dyn Mapping>> {
        Err(Failure::new(Error::OPNOTSUPP, "ROCR memory cannot be mapped"))
    }

    fn dmabuf(&self, _: Context, range: Range<usize>) -> Outcome<(OwnedFd, usize)> {
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the outputs are valid, and the descriptor is open until the runtime closes it.
        let own = unsafe {
            hsa_amd_portable_export_dmabuf(range.start, range.len(), &mut fd, &mut offset)?;
            let own = BorrowedFd::borrow_raw(fd).try_clone_to_owned();
            _ = hsa_amd_portable_close_dmabuf(fd);
            own
        };
        Ok((own.map_err(Error::from)?, offset as usize))
    }
}
