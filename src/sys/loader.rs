//! The dynamic loader: opening libraries, and what it knows of those that are open.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, slice};

/// Libraries are never unloaded: one may have left threads or handlers behind.
#[derive(Clone, Copy)]
pub struct Library(NonNull<c_void>);

/// `Dl_serinfo` and `Dl_serpath` of `dlinfo(3)`.
#[repr(C)]
struct SearchList {
    size: usize,
    count: c_uint,
    paths: [SearchPath; 0],
}

#[repr(C)]
struct SearchPath {
    name: *const c_char,
    flags: c_uint,
}

/// # Safety
/// `name` is a C string.
unsafe fn path_of(name: *const c_char) -> PathBuf {
    // SAFETY: the caller's promise.
    OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into()
}

impl Library {
    /// Runs the file's constructors.
    pub fn open(path: &Path) -> Result<Self, String> {
        Self::open_with(path, libc::RTLD_NOW)
    }

    /// `None` unless it is loaded already. An empty path stands for the program.
    pub fn loaded(path: &Path) -> Option<Self> {
        Self::open_with(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()
    }

    fn open_with(path: &Path, flags: c_int) -> Result<Self, String> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the user asked for this library to run. A failure may leave a text in `dlerror`.
        unsafe {
            let handle = libc::dlopen(if path.is_empty() { null() } else { path.as_ptr() }, flags);
            NonNull::new(handle).map(Self).ok_or_else(|| {
                let text = NonNull::new(libc::dlerror()).map(|text| CStr::from_ptr(text.as_ptr()));
                text.unwrap_or_default().to_string_lossy().into()
            })
        }
    }

    /// The same for every path that leads to one file.
    pub fn identity(self) -> usize {
        self.0.addr().get()
    }

    /// What the loader has added to the addresses in the file.
    pub fn base(self) -> Option<usize> {
        let mut map: *const usize = null();
        // SAFETY: the handle is open, and a `struct link_map` starts with that number.
        unsafe {
            libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            map.as_ref().copied()
        }
    }

    /// A function of this library or of one that it needs: in that version or the default.
    ///
    /// # Safety
    /// `F` is a pointer of the function's type.
    pub unsafe fn function<F>(self, name: &CStr, version: Option<&CStr>) -> Option<F> {
        let (handle, name) = (self.0.as_ptr(), name.as_ptr());
        // SAFETY: the handle is open, and the caller's promise.
        unsafe {
            let found = NonNull::new(match version {
                Some(version) => libc::dlvsym(handle, name, version.as_ptr()),
                None => libc::dlsym(handle, name),
            })?;
            Some(std::mem::transmute_copy(&found))
        }
    }

    /// Where the loader looks for what this library needs, in order. Its cache is left out.
    pub fn search_path(self) -> Vec<PathBuf> {
        let mut sizes = SearchList { size: 0, count: 0, paths: [] };
        // SAFETY: the calls that `dlinfo(3)` prescribes, on an aligned buffer of the size it asks for.
        unsafe {
            let ask = |request, list: *mut SearchList| {
                libc::dlinfo(self.0.as_ptr(), request, list.cast()) == 0
            };
            if !ask(libc::RTLD_DI_SERINFOSIZE, &raw mut sizes) || sizes.count == 0 {
                return Vec::new();
            }
            let mut buffer = vec![0_usize; sizes.size.div_ceil(size_of::<usize>())];
            let list = buffer.as_mut_ptr().cast::<SearchList>();
            list.write(sizes);
            if !ask(libc::RTLD_DI_SERINFO, list) {
                return Vec::new();
            }
            let first = (&raw const (*list).paths).cast::<SearchPath>();
            let paths = slice::from_raw_parts(first, (*list).count as usize);
            paths.iter().map(|path| path_of(path.name)).collect()
        }
    }
}

/// The program or a library, as it is mapped.
pub struct Object {
    /// Empty for the program.
    pub path: PathBuf,
    /// The pages that the loader made read-only once it had filled in their addresses.
    sealed: Range<usize>,
}

/// In the order of loading.
pub fn objects() -> Vec<Object> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes a whole description, and our own vector.
        unsafe {
            let (info, page) = (&*info, rustix::param::page_size());
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let sealed = headers.iter().find(|it| it.p_type == libc::PT_GNU_RELRO).map(|it| {
                let start = info.dlpi_addr.wrapping_add(it.p_vaddr) as usize;
                start / page * page..(start + it.p_memsz as usize) / page * page
            });
            let object = Object { path: path_of(info.dlpi_name), sealed: sealed.unwrap_or(0..0) };
            (*all.cast::<Vec<Object>>()).push(object);
        }
        0
    }
    let mut all = Vec::new();
    // SAFETY: `add` takes this vector.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

/// The file that holds this code or data.
pub fn file_at(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, and the loader's name for an open library is lasting.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(address, &mut found) != 0;
        (is_known && !found.dli_fname.is_null()).then(|| path_of(found.dli_fname))
    }
}

/// The file that this library was loaded from.
pub fn own_path() -> Option<PathBuf> {
    file_at(own_path as *const c_void)
}

/// Replaces a function pointer in another library's data, even where the loader has sealed it.
///
/// # Safety
/// `place` holds a pointer to a function that `function` can stand in for.
pub unsafe fn redirect(place: *mut usize, function: usize) -> io::Result<()> {
    // Two writes to one page must not seal it under each other.
    static WRITING: super::pthread_mutex::PthreadMutex<()> =
        super::pthread_mutex::PthreadMutex::new(());
    let is_sealed = objects().iter().any(|object| object.sealed.contains(&place.addr()));
    let page = rustix::param::page_size();
    let protect = |rights| {
        let start = place.map_addr(|address| address / page * page).cast();
        // SAFETY: the page holds only data, and stays readable.
        let is_done = !is_sealed || unsafe { libc::mprotect(start, page, rights) } == 0;
        if is_done { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    WRITING.with(|()| {
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the caller's promise. Other threads may be calling through it.
        unsafe { AtomicUsize::from_ptr(place) }.store(function, Ordering::Release);
        protect(libc::PROT_READ)
    })
}
