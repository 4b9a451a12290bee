//! GDRCopy: device memory mapped for the processor, so that a copy needs no CUDA call.

use std::ffi::{c_int, c_ulong, c_void};
use std::ops::Range;

use libloading::Library;
use parking_lot::Mutex;

use crate::error::Error;
use crate::hmem::driver::Mapping;
use crate::hmem::failure::{Failure, Outcome};
use crate::sys::bytes::SharedBytes;

const LIBRARY: &str = "libgdrapi.so.2";
const GPU_PAGE: usize = 64 << 10;

#[repr(transparent)]
#[derive(Clone, Copy)]
struct Session(usize);

#[repr(C)]
#[derive(Clone, Copy)]
struct Pin(c_ulong);

type CopyFunction = unsafe extern "C" fn(Pin, *mut c_void, *const c_void, usize) -> c_int;

pub struct GdrCopy {
    /// The library keeps an unguarded list of its pins.
    session: Mutex<Session>,
    pin: unsafe extern "C" fn(Session, c_ulong, usize, u64, u32, *mut Pin) -> c_int,
    unpin: unsafe extern "C" fn(Session, Pin) -> c_int,
    map: unsafe extern "C" fn(Session, Pin, *mut usize, usize) -> c_int,
    unmap: unsafe extern "C" fn(Session, Pin, usize, usize) -> c_int,
    copy_to: CopyFunction,
    copy_from: CopyFunction,
    _library: Library,
}

fn absent(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Error::NOSYS, format!("GDRCopy is not available ({cause})"))
}

fn check(name: &str, code: c_int) -> Outcome<()> {
    match code {
        0 => Ok(()),
        _ => Err(Failure::new(Error::IO, format!("{name} failed: {}", Error::from_code(code)))),
    }
}

/// # Safety
/// `F` is the type of the function.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Outcome<F> {
    // SAFETY: the caller's promise.
    let symbol = unsafe { library.get::<F>(name.as_bytes()) };
    symbol.map(|symbol| *symbol).map_err(|_| absent(format_args!("{LIBRARY} has no {name}")))
}

impl GdrCopy {
    pub fn open() -> Outcome<Self> {
        // SAFETY: these are the signatures of version 2 of the library, which stays loaded.
        unsafe {
            let library =
                Library::new(LIBRARY).map_err(|_| absent(format_args!("no {LIBRARY}")))?;
            let open: unsafe extern "C" fn() -> Session = symbol(&library, "gdr_open")?;
            Ok(Self {
                pin: symbol(&library, "gdr_pin_buffer")?,
                unpin: symbol(&library, "gdr_unpin_buffer")?,
                map: symbol(&library, "gdr_map")?,
                unmap: symbol(&library, "gdr_unmap")?,
                copy_to: symbol(&library, "gdr_copy_to_mapping")?,
                copy_from: symbol(&library, "gdr_copy_from_mapping")?,
                session: match open() {
                    Session(0) => return Err(absent("gdr_open failed: is gdrdrv loaded?")),
                    session => Mutex::new(session),
                },
                _library: library,
            })
        }
    }

    pub fn map(&'static self, range: Range<usize>) -> Outcome<Window> {
        let end = range.end.checked_next_multiple_of(GPU_PAGE).unwrap_or(usize::MAX);
        let pages = range.start / GPU_PAGE * GPU_PAGE..end;
        let (session, mut pin, mut host) = (self.session.lock(), Pin(0), 0);
        // SAFETY: the kernel module checks the range, and the outputs are valid.
        unsafe {
            let code = (self.pin)(*session, pages.start as c_ulong, pages.len(), 0, 0, &mut pin);
            check("gdr_pin_buffer", code)?;
            check("gdr_map", (self.map)(*session, pin, &mut host, pages.len()))
                .inspect_err(|_| _ = (self.unpin)(*session, pin))?;
        }
        Ok(Window { gdr: self, pin, pages, host })
    }
}

pub struct Window {
    gdr: &'static GdrCopy,
    pin: Pin,
    pages: Range<usize>,
    host: usize,
}

impl Window {
    fn at(&self, address: usize, len: usize) -> *mut c_void {
        assert!(address >= self.pages.start && address + len <= self.pages.end);
        (self.host + (address - self.pages.start)) as *mut c_void
    }
}

impl Mapping for Window {
    fn read(&self, address: usize, out: &mut [u8]) -> Outcome<()> {
        let from = self.at(address, out.len());
        // SAFETY: `at` checked that the range is mapped.
        let code =
            unsafe { (self.gdr.copy_from)(self.pin, out.as_mut_ptr().cast(), from, out.len()) };
        check("gdr_copy_from_mapping", code)
    }

    fn write(&self, address: usize, data: SharedBytes<'_>) -> Outcome<()> {
        let to = self.at(address, data.len());
        // SAFETY: `at` checked that the range is mapped.
        let code = unsafe { (self.gdr.copy_to)(self.pin, to, data.as_ptr().cast(), data.len()) };
        check("gdr_copy_to_mapping", code)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let session = self.gdr.session.lock();
        // SAFETY: `map` made both, and nobody else has them.
        unsafe {
            (self.gdr.unmap)(*session, self.pin, self.host, self.pages.len());
            (self.gdr.unpin)(*session, self.pin);
        }
    }
}
