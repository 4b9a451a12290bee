//! Reading another process with no help from it, so that it may be stuck or stopped.
//!
//! Its private mappings are reserved here at their own addresses, and each page is copied when it is
//! first touched. The library can then walk its own structures as if they were ours. A copy made in
//! the middle of a change may crash or loop, so this runs in a child, which is simply run again.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;

use libloading::Library;
use nix::errno::Errno;
use nix::libc::{self, siginfo_t};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::prctl;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{SysconfVar, alarm, geteuid, setgid, setgroups, setuid, sysconf};

pub const OPTION: &str = "--read-once";
/// The exit status for a try that came to nothing, as a signal also means.
pub const TRY_AGAIN: i32 = 75;
const PATIENCE_SECONDS: u32 = 2;
const API_VERSION: u32 = 2 << 16 | 6;

/// `Calls` in `src/capi/inspector.rs`.
#[repr(C)]
struct Inspector {
    fid: [usize; 3],
    protocols: usize,
    describe_other: unsafe extern "C" fn(shift: isize) -> *const c_char,
}

type Open = unsafe extern "C" fn(
    u32,
    *const c_char,
    *mut c_void,
    usize,
    u64,
    *mut *const Inspector,
    *mut c_void,
) -> c_int;

struct Mapping {
    range: Range<usize>,
    is_private_data: bool,
    starts_file: bool,
    name: String,
}

struct Source {
    memory: File,
    reserved: Vec<Range<usize>>,
    page: usize,
}

static SOURCE: OnceLock<Source> = OnceLock::new();

fn mappings(process: &str) -> Vec<Mapping> {
    let parse = |line: &str| {
        let [range, rights, offset, _, _, name] = *line.splitn(6, ' ').collect::<Vec<_>>() else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        let name = name.trim().to_owned();
        let is_kernels = name.starts_with("[v");
        let is_private_data = rights.starts_with('r') && rights.ends_with("-p") && !is_kernels;
        let starts_file = offset.bytes().all(|digit| digit == b'0') && name.starts_with('/');
        Some(Mapping { range: start?..end?, is_private_data, starts_file, name })
    };
    let text = fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().filter_map(parse).collect()
}

fn open_memory(process: &str) -> Result<File, String> {
    File::open(format!("/proc/{process}/mem")).map_err(|error| match error.kind() {
        ErrorKind::NotFound => format!("there is no process {process}"),
        ErrorKind::PermissionDenied => format!(
            "may not read process {process}: it is another user's, or kernel.yama.ptrace_scope is not 0; \
             root may"
        ),
        _ => format!("cannot read process {process}: {error}"),
    })
}

/// The address and the first segment of each libfabric. That holds a build's constants and symbols.
fn libraries(all: &[Mapping], memory: &File) -> Vec<(usize, Vec<u8>)> {
    let is_library = |it: &&Mapping| {
        it.starts_file && it.name.rsplit('/').next().is_some_and(|it| it.starts_with("libfabric"))
    };
    let read = |it: &Mapping| {
        let mut bytes = vec![0; it.range.len()];
        memory.read_exact_at(&mut bytes, it.range.start as u64).ok()?;
        Some((it.range.start, bytes))
    };
    all.iter().filter(is_library).filter_map(read).collect()
}

fn load_inspector() -> Result<&'static Inspector, String> {
    let own_path = env::current_exe().map_err(|error| format!("cannot find itself: {error}"))?;
    let path = own_path.with_file_name("../lib/libfabric.so.1");
    let failed = |why: String| format!("cannot use {}: {why}", path.display());
    let mut inspector = std::ptr::null();
    // SAFETY: it is the library that was installed with this program, and it is never unloaded.
    unsafe {
        let library = Library::new(&path).map_err(|error| failed(error.to_string()))?;
        let library = Box::leak(Box::new(library));
        let open = library.get::<Open>(c"fi_open").map_err(|error| failed(error.to_string()))?;
        open(API_VERSION, c"weft-inspector".as_ptr(), null_mut(), 0, 0, &mut inspector, null_mut());
        inspector.as_ref().ok_or_else(|| failed("it is of another release".into()))
    }
}

extern "C" fn copy_page(_signal: c_int, info: *mut siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes the fault, the calls are safe in a handler, and a reserved page
    // is nobody else's.
    unsafe {
        let address = (*info).si_addr().addr();
        if let Some(Source { memory, reserved, page }) = SOURCE.get()
            && reserved.iter().any(|range| range.contains(&address))
            && let start = with_exposed_provenance_mut(address - address % page)
            && libc::mprotect(start, *page, libc::PROT_READ | libc::PROT_WRITE) == 0
            && libc::pread(memory.as_raw_fd(), start, *page, start.addr() as _) == *page as isize
        {
            return;
        }
        libc::_exit(TRY_AGAIN);
    }
}

fn reserve(range: &Range<usize>) -> nix::Result<()> {
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED_NOREPLACE | MapFlags::MAP_NORESERVE;
    let (start, len) =
        (NonZeroUsize::new(range.start), range.len().try_into().or(Err(Errno::EINVAL))?);
    // SAFETY: it replaces nothing.
    let placed = unsafe { mmap_anonymous(start, len, ProtFlags::PROT_NONE, flags) }?;
    // Before Linux 4.17 the address is only a hint.
    if placed.addr().get() == range.start { Ok(()) } else { Err(Errno::EEXIST) }
}

/// Code is about to follow that user's pointers, so it must have no more rights than they have.
fn become_owner(process: &str) -> Result<(), String> {
    let owner = fs::metadata(format!("/proc/{process}")).map_err(|error| error.to_string())?;
    if geteuid() == owner.uid().into() {
        return Ok(());
    }
    let changed = setgroups(&[]).and_then(|()| setgid(owner.gid().into()));
    let changed = changed.and_then(|()| setuid(owner.uid().into()));
    changed.map_err(|error| format!("cannot act as the owner of process {process}: {error}"))
}

/// The library's description of that process's endpoints: see `src/proto/inspect.rs`.
pub fn describe(pid: u32) -> Result<String, String> {
    let (inspector, process) = (load_inspector()?, pid.to_string());
    let (memory, theirs) = (open_memory(&process)?, mappings(&process));
    let (own, found) =
        (libraries(&mappings("self"), &open_memory("self")?), libraries(&theirs, &memory));
    let is_ours = |(start, _): &&(usize, _)| *start <= inspector.protocols;
    let (own_start, build) = own.iter().rfind(is_ours).ok_or("cannot find its own library")?;
    let Some((start, _)) = found.iter().find(|(_, other)| other == build) else {
        return Err(match found.len() {
            0 => {
                format!("process {pid} has not loaded libfabric; is it a launcher, and not a rank?")
            }
            _ => {
                format!("process {pid} has stock libfabric, or a Weft that needs its own weft-stat")
            }
        });
    };
    become_owner(&process)?;

    let reserved: Vec<_> =
        theirs.into_iter().filter(|it| it.is_private_data).map(|it| it.range).collect();
    match reserved.iter().try_for_each(reserve) {
        // The next try has other addresses.
        Err(Errno::EEXIST) => std::process::exit(TRY_AGAIN),
        other => {
            other.map_err(|error| format!("no room for the memory of process {pid}: {error}"))?
        }
    }
    let page =
        sysconf(SysconfVar::PAGE_SIZE).ok().flatten().ok_or("the page size is unknown")? as usize;
    SOURCE.get_or_init(|| Source { memory, reserved, page });
    // A crash is no fault here, and must leave no core.
    let _ = prctl::set_dumpable(false);
    alarm::set(PATIENCE_SECONDS);
    let action =
        SigAction::new(SigHandler::SigAction(copy_page), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler makes only system calls. The mirror is what `describe_other` asks for,
    // and it returns a string or NULL.
    unsafe {
        sigaction(Signal::SIGSEGV, &action).map_err(|error| error.to_string())?;
        let text = (inspector.describe_other)(start.wrapping_sub(*own_start) as isize);
        alarm::cancel();
        if text.is_null() {
            std::process::exit(TRY_AGAIN);
        }
        Ok(CStr::from_ptr(text).to_string_lossy().into())
    }
}
