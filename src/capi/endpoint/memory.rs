//! Turning a call's pointers and descriptors into the engine's buffers.

use std::ffi::c_void;

use super::context::Context;
use crate::abi::*;
use crate::capi::handle::array;
use crate::capi::hmem_memory;
use crate::error::{Error, Result};
use crate::limits::{IOV_LIMIT, MAX_MESSAGE_SIZE};
use crate::object::buffer::{Buffers, Contiguous};

/// The program's memory as a call describes it.
#[derive(Clone, Copy)]
pub enum Memory {
    Single { start: *const c_void, len: usize, desc: *mut c_void },
    Vector { iov: *const iovec, desc: *mut *mut c_void, count: usize },
}

impl Memory {
    #[inline(always)]
    pub fn single(start: *const c_void, len: usize, desc: *mut c_void) -> Self {
        Self::Single { start, len, desc }
    }

    #[inline(always)]
    pub fn vector(iov: *const iovec, desc: *mut *mut c_void, count: usize) -> Self {
        Self::Vector { iov, desc, count }
    }

    /// As the room of a receive. Programs that expect an empty message give a length and no buffer,
    /// and those that know their buffer to be enough give any length.
    pub fn as_room(self) -> Self {
        match self {
            Self::Single { start, desc, .. } if start.is_null() => Self::single(start, 0, desc),
            Self::Single { start, len, desc } => {
                Self::single(start, len.min(MAX_MESSAGE_SIZE), desc)
            }
            Self::Vector { .. } => self,
        }
    }

    /// # Safety
    /// The pointers are NULL or valid.
    #[inline(always)]
    unsafe fn descriptors(&self) -> &[*mut c_void] {
        match self {
            Self::Single { desc, .. } => std::slice::from_ref(desc),
            Self::Vector { desc, count, .. } => {
                // SAFETY: the caller's promise.
                unsafe { array(*desc, IOV_LIMIT.min(*count)) }.unwrap_or_default()
            }
        }
    }
}

impl Context {
    /// # Safety
    /// The pointers are NULL or valid, and the program lends the memory as `Buffers` requires.
    #[inline(always)]
    pub unsafe fn buffers(&self, memory: Memory) -> Result<Buffers> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.has_hmem {
                return hmem_memory::locate(
                    Self::addresses(memory)?,
                    memory.descriptors(),
                    self.endpoint.scope(),
                );
            }
            Self::addresses(memory)
        }
    }

    /// # Safety
    /// As for `buffers`, and the result is used as it is only if the memory is not on a device.
    #[inline(always)]
    pub unsafe fn addresses(memory: Memory) -> Result<Buffers> {
        let lacks_buffer = |iov: &iovec| iov.iov_base.is_null() && iov.iov_len > 0;
        // SAFETY: the caller's promise.
        unsafe {
            match memory {
                Memory::Single { start, len, desc: _ } => Buffers::single(start, len),
                Memory::Vector { iov, count, desc: _ } => {
                    match array(iov, count.min(IOV_LIMIT + 1))? {
                        [only] => Buffers::single(only.iov_base, only.iov_len),
                        iovecs if iovecs.iter().any(lacks_buffer) => Err(Error::INVAL),
                        iovecs => match Buffers::from_iovecs(iovecs)? {
                            buffers if buffers.len() > MAX_MESSAGE_SIZE => Err(Error::MSGSIZE),
                            buffers => Ok(buffers),
                        },
                    }
                }
            }
        }
    }

    /// # Safety
    /// `list` is NULL or valid, where the domain has `FI_HMEM`.
    #[inline(always)]
    pub unsafe fn first_descriptor(&self, list: *mut *mut c_void) -> *mut c_void {
        // SAFETY: the caller's promise.
        if self.has_hmem && !list.is_null() { unsafe { *list } } else { std::ptr::null_mut() }
    }

    /// The memory, if it is valid, in one piece and known to be on the host.
    ///
    /// # Safety
    /// As for `buffers`.
    #[inline(always)]
    pub unsafe fn contiguous(&self, memory: Memory) -> Option<Contiguous<'_>> {
        // SAFETY: the caller's promise.
        unsafe {
            let (start, len, desc) = match memory {
                Memory::Single { start, len, desc } => (start, len, desc),
                Memory::Vector { iov, count: 1, desc } => (
                    iov.as_ref()?.iov_base.cast_const(),
                    (*iov).iov_len,
                    self.first_descriptor(desc),
                ),
                Memory::Vector { .. } => return None,
            };
            if self.has_hmem && !hmem_memory::is_surely_host(start, desc) {
                return None;
            }
            Contiguous::new(start, len).ok()
        }
    }
}
